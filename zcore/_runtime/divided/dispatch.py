"""Runs a function of torch that has met a divided tensor: by its rule, or else on the whole tensors."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.divided import attention, indexing, losses, products, reductions, shapes  # noqa: F401
from zcore._runtime.divided.call import RULES, Call, NeedsWhole, named
from zcore._runtime.divided.cuts import lengths_of
from zcore._runtime.divided.divider import first_team
from zcore._runtime.divided.elementwise import elementwise, is_tagged_pointwise, writes
from zcore._runtime.divided.tensor import DividedTensor, cuts_of, local_of
from zcore._torch.tensors import as_subclass, no_subclass_functions, tree_map_only, version_of, version_tracker

_OF_THE_WHOLE = set(
    named("""
        shape ndim dtype device layout size dim ndimension numel nelement __len__ stride is_contiguous storage_offset
        itemsize element_size nbytes is_floating_point is_complex is_signed get_device result_type __hash__ __dir__
        is_cuda is_cpu is_xpu is_mps is_meta is_sparse is_nested is_quantized is_mkldnn is_conj is_neg
    """)
)
_OF_THE_PIECE = set(named("requires_grad grad_fn is_leaf output_nr is_inference is_pinned _version grad"))
_OF_GRADIENTS = {*named("retain_grad"), torch.autograd.grad}


_ONLY_A_SHARE = (
    "cannot work on a tensor that is divided over ranks, since each has only a share of its gradient and a piece of "
    "its memory. Use a parameter, or an input of the model."
)


class _NoGradient(torch.Tensor):
    """What a hook is given. Many only want to know that backward has come, as Lightning's does."""

    @classmethod
    def __torch_function__(cls, *call: Any, **options: Any) -> NoReturn:
        raise ZcoreError(f"A hook that uses its gradient {_ONLY_A_SHARE}")


def _without_the_gradient(hook: Callable[[torch.Tensor], Any], gradient: torch.Tensor) -> None:
    stand_in = as_subclass(_NoGradient, torch.empty(0, device="cpu"))
    if (result := hook(stand_in)) is not None and result is not stand_in:
        raise ZcoreError(f"A hook that replaces its gradient {_ONLY_A_SHARE}")


class _View(NamedTuple):
    """A function has given a view of a whole copy, which later writes cannot keep equal to the pieces."""

    name: str
    whole: "weakref.ref[torch.Tensor]"
    tracker: torch.Tensor
    version: int


def run_function(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function in _OF_THE_WHOLE:
        with no_subclass_functions():
            return function(*args, **kwargs)
    if function in _OF_THE_PIECE:
        return function(local_of(args[0]))
    if function is torch.Tensor.register_hook:
        return local_of(args[0]).register_hook(functools.partial(_without_the_gradient, *args[1:], *kwargs.values()))
    name, divided = getattr(function, "__name__", str(function)), list(_divided_in((*args, *kwargs.values())))
    if name in ("requires_grad_", "detach_"):
        function(local_of(args[0]), *args[1:], **kwargs)
        return args[0]
    _refuse_what_cannot_be(function, name, args, kwargs, divided)
    team = first_team(divided[0])
    call = Call(function, name, team, divided[0], cuts_of(divided[0])[team])
    rule = RULES.get(function) or (elementwise if is_tagged_pointwise(function) else None)
    # A slice may leave a rank with nothing. Its graph might then differ from the others'.
    has_empty = any(0 in lengths_of(cut) for tensor in divided if (cut := team.cut_of(tensor)))
    if rule is not None and not has_empty and kwargs.get("out") is None:
        own = {"dim" if key == "axis" else key: value for key, value in kwargs.items() if key != "out"}
        try:
            if _takes(rule, len(args), tuple(own)):
                return rule(call, *args, **own)
        except NeedsWhole:
            pass
    return _on_whole_tensors(call, args, kwargs)


def _divided_in(values: Iterable[Any]) -> Iterator[DividedTensor]:
    for value in values:
        if isinstance(value, DividedTensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _divided_in(value)
        elif isinstance(value, slice):
            yield from _divided_in((value.start, value.stop))


@functools.cache
def _takes(rule: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    """A function has more ways to be called than its rule knows."""
    try:
        inspect.signature(rule).bind(None, *range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _on_whole_tensors(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    team, wholes = call.team, dict[DividedTensor, torch.Tensor]()

    def whole(tensor: DividedTensor) -> torch.Tensor:
        if team.cut_of(tensor) and tensor not in wholes:
            wholes[tensor] = team.whole(tensor, call.name)
        return wholes.get(tensor, tensor)

    whole_args, whole_kwargs = tree_map_only(DividedTensor, whole, (args, kwargs))
    if not wholes:
        raise ZcoreError(f"{call.name} got a tensor that is divided over ranks, inside an unknown container.")
    result = call.function(*whole_args, **whole_kwargs)
    written = [*args[:1]] * writes(call.name, kwargs) + [kwargs.get("out")]
    for tensor in filter(wholes.__contains__, _divided_in(written)):
        if wholes[tensor].shape != tensor.shape:
            raise ZcoreError(f"{call.name} cannot change the shape of a tensor that is divided over ranks, in place.")
        cut = cuts_of(tensor)[team]
        team.piece(tensor, cut).copy_(team.piece(wholes[tensor], cut))
        result = tensor if result is wholes[tensor] else result
    for tensor, copy in wholes.items():
        _note_views(call.name, tensor, local_of(copy), result)
    return result


def _note_views(name: str, tensor: DividedTensor, copy: torch.Tensor, result: Any) -> None:
    first = next(iter(result), None) if isinstance(result, list | tuple) else result
    if not isinstance(first, torch.Tensor) or copy.is_inference():
        return
    view = local_of(first)
    is_plain = type(view) is type(copy) is torch.Tensor and view.layout is torch.strided
    if is_plain and view.untyped_storage() is copy.untyped_storage():
        tensor._zcore_viewed = _View(name, weakref.ref(view), version_tracker(copy), version_of(copy))


def _refuse_what_cannot_be(
    function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], divided: list[DividedTensor]
) -> None:
    if function in _OF_GRADIENTS or name == "__set__":
        raise ZcoreError(f"{name} {_ONLY_A_SHARE}")
    for tensor in divided:
        if (view := tensor._zcore_viewed) is not None:
            is_overwritten = tensor is args[0] and writes(name, kwargs) and view.whole() is not None
            if is_overwritten or version_of(view.tracker) != view.version:
                raise ZcoreError(
                    f"{view.name} gave a copy of a tensor that is divided over ranks, where plain PyTorch gives a "
                    "view, and one of the two is changed in place. Assign to the tensor's slice, or clone() the view."
                )
