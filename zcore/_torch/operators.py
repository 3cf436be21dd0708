"""What an operator says of itself."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

_C: Any = torch._C

Operator = torch._ops.OpOverload
flatten_rnn_weights = torch.ops.aten._cudnn_rnn_flatten_weight

# By `operator_name`.
COPIES = {"clone", "_to_copy"}
UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
RUN_RNN, FLATTEN_RNN = "_cudnn_rnn", "_cudnn_rnn_flatten_weight"
_FOREACH = "_foreach_"

# What torch's own clipping and GradScaler are made of.
NORM_OF_EACH = torch.ops.aten._foreach_norm.Scalar
MULTIPLY_EACH = torch.ops.aten._foreach_mul_.Tensor, torch.ops.aten._foreach_mul_.Scalar
UNSCALE_EACH = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default

_aten, _Tensor = torch.ops.aten, torch.Tensor
_VIEWS_WITH_A_METHOD: dict[Operator, Callable[..., torch.Tensor]] = {
    _aten.detach.default: _Tensor.detach,
    _aten.t.default: _Tensor.t,
    _aten.transpose.int: _Tensor.transpose,
    _aten.view.default: _Tensor.view,
    _aten.expand.default: _Tensor.expand,
    _aten.unsqueeze.default: _Tensor.unsqueeze,
    _aten.squeeze.dim: _Tensor.squeeze,
    _aten.select.int: _Tensor.select,
    _aten.permute.default: _Tensor.permute,
    _aten.as_strided.default: _Tensor.as_strided,
}
_OTHER_VIEWS = _aten._unsafe_view.default, _aten.slice.Tensor, _aten.alias.default
COMMON_VIEWS: dict[int, Callable[..., torch.Tensor]] = {
    id(op): _VIEWS_WITH_A_METHOD.get(op, op) for op in (*_VIEWS_WITH_A_METHOD, *_OTHER_VIEWS)
}
"""Half of all operators are these. Each takes one tensor and never copies it.

The key is the operator's `id`, since its hash runs Python. The value is the quickest way to call it.
"""


def arguments_of(op: Operator) -> list[tuple[str, bool]]:
    """Each argument's name, and whether the schema says that it is written."""
    return [(a.name, a.alias_info is not None and a.alias_info.is_write) for a in op._schema.arguments]


def returns_nothing(op: Operator) -> bool:
    return not op._schema.returns


@functools.cache
def is_composite(op: Operator) -> bool:
    """Whether an operator is only ever a sequence of others."""
    if not _C._dispatch_has_kernel(op.name()):  # a subclass is asked for its sizes by one that the dispatcher lacks
        return False
    keys = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU", "CUDA")
    composite, *direct = (_C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
    return composite and not any(direct)


def can_decompose(op: Operator, args: Sequence[Any]) -> bool:
    """A nested tensor has kernels of its own, and no sizes for the general one to read."""
    return is_composite(op) and not any(isinstance(each, torch.Tensor) and each.is_nested for each in args)


def decompose(op: Operator, args: Any, kwargs: Any) -> Any:
    """Run torch's own composite, not the Python one that torch.compile may have registered."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def operator_name(op: Operator) -> str:
    return op._opname


def is_foreach(op: Operator) -> bool:
    """Whether it does the same to each tensor of a list."""
    return op._opname.startswith(_FOREACH)


def single_name(op: Operator) -> str:
    """Its name, or for a foreach operator that of what it does to each tensor."""
    return op._opname.removeprefix(_FOREACH)


def wait_for_collective(result: Any) -> None:
    """Wait for the work that a c10d operator returned."""
    work = result[-1] if isinstance(result, tuple) else result
    if work is not None and (work := dist.Work.unbox(work)) is not None:
        work.wait()


def without_overrides(function: Any) -> Callable[..., Any]:
    """A function of `torch.nn.functional` that does not hand itself to `__torch_function__`. What it calls does."""
    names = function.__globals__ | {"has_torch_function": lambda tensors: False}
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
