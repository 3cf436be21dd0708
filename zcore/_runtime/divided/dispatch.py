"""Runs a function of torch that has met a divided tensor: by its rule, or else on the whole tensors."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.divided import attention, indexing, losses, products, reductions, shapes  # noqa: F401
from zcore._runtime.divided.call import RULES, Call, NeedsWhole, named
from zcore._runtime.divided.cuts import lengths_of
from zcore._runtime.divided.divider import first_team
from zcore._runtime.divided.elementwise import elementwise, is_tagged_pointwise, writes
from zcore._runtime.divided.lending import require_no_lost_write
from zcore._runtime.divided.on_whole import on_whole_tensors, require_writable
from zcore._runtime.divided.shares import ONLY_A_SHARE, gradient_of, hook_without_gradient
from zcore._runtime.divided.tensor import DividedTensor, cuts_of, local_of
from zcore._runtime.divided.views import VIEW_FUNCTIONS, as_plain_pytorch_aliases
from zcore._torch.tensors import no_subclass_functions

_OF_THE_WHOLE = set(
    named("""
        shape ndim dtype device layout size dim ndimension numel nelement __len__ stride is_contiguous storage_offset
        itemsize element_size nbytes is_floating_point is_complex is_signed get_device result_type __hash__ __dir__
        is_cuda is_cpu is_xpu is_mps is_meta is_sparse is_nested is_quantized is_mkldnn is_conj is_neg
    """)
)
_OF_THE_PIECE = set(named("requires_grad grad_fn is_leaf output_nr is_inference is_pinned _version"))
_GRAD = vars(torch.Tensor.__base__)["grad"]
_OF_GRADIENTS: dict[object, Callable[..., Any]] = {
    _GRAD.__get__: gradient_of,
    torch.Tensor.register_hook: hook_without_gradient,
}
_REFUSED = {*named("retain_grad data_ptr untyped_storage storage __cuda_array_interface__"), torch.autograd.grad}
_AS_IN_NUMPY = {"axis": "dim", "keepdims": "keepdim"}


def run_function(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function in _OF_THE_WHOLE:
        with no_subclass_functions():
            return function(*args, **kwargs)
    if function in _OF_THE_PIECE:
        return function(local_of(args[0]))
    if function in _OF_GRADIENTS:
        return _OF_GRADIENTS[function](*args, **kwargs)
    name = getattr(function, "__name__", str(function))
    if name in ("requires_grad_", "detach_"):
        function(local_of(args[0]), *args[1:], **kwargs)
        return args[0]
    if function == _GRAD.__set__ and args[1] is None:
        return function(local_of(args[0]), None)
    if function in _REFUSED or name == "__set__":
        raise ZcoreError(f"{'An assignment to an attribute' if name == '__set__' else name} {ONLY_A_SHARE}")
    divided = list(_divided_in((*args, *kwargs.values())))
    written = args[0] if args and writes(name, kwargs) else None
    require_writable(name, written)
    require_no_lost_write(divided, written)
    try:
        result = _by_its_rule(function, name, divided, args, kwargs)
    except NeedsWhole:
        return on_whole_tensors(function, name, args, kwargs)
    return as_plain_pytorch_aliases(result, function, args, kwargs) if function in VIEW_FUNCTIONS else result


def _by_its_rule(function: Any, name: str, divided: list[DividedTensor], args: Any, kwargs: dict[str, Any]) -> Any:
    rule = RULES.get(function) or (elementwise if is_tagged_pointwise(function) else None)
    if rule is None or not divided or kwargs.get("out") is not None:
        raise NeedsWhole
    team = first_team(divided[0])
    # A slice may leave a rank with nothing. Its graph might then differ from the others'.
    has_empty = any(0 in lengths_of(cut) for tensor in divided if (cut := team.cut_of(tensor)))
    own = {_AS_IN_NUMPY.get(key, key): value for key, value in kwargs.items() if key != "out"}
    if has_empty or not _takes(rule, len(args), tuple(own)):
        raise NeedsWhole
    return rule(Call(function, name, team, divided[0], cuts_of(divided[0])[team]), *args, **own)


def _divided_in(values: Iterable[Any]) -> Iterator[DividedTensor]:
    for value in values:
        if isinstance(value, DividedTensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _divided_in(value)


@functools.cache
def _takes(rule: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    """A function has more ways to be called than its rule knows."""
    try:
        inspect.signature(rule).bind(None, *range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True
