"""Every private name of torch that the tracer and the planner use."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensorMode", "TorchDispatchMode", "tree_map_only"]

NEEDS_VALUES: tuple[Any, ...] = (DataDependentOutputException, DynamicOutputShapeException)
LAZY_VIEWS = {torch.ops.aten._conj.default, torch.ops.aten._neg_view.default}
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters and buffers. Writing here runs none of the module's code."""
    return module._parameters, module._buffers


def wrapper(cls: Any, like: torch.Tensor, device: torch.device) -> Any:
    """A tensor of that class with a layout and no memory."""
    layout = like.shape, like.stride(), like.storage_offset()
    return torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)


def standing_for(parameter: torch.Tensor, wrapped: torch.Tensor) -> torch.Tensor:
    """A wrapper as a parameter, with the attributes of the real one and the methods of its class."""
    stand_in: Any = torch.nn.Parameter(wrapped, parameter.requires_grad)
    vars(stand_in).update(vars(parameter) | vars(stand_in))
    if type(parameter) is not torch.nn.Parameter:
        stand_in.__class__ = type(type(parameter).__name__, (type(wrapped), type(parameter)), {})
    return stand_in


def restride(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Change a wrapper's own layout."""
    with torch._C._DisableTorchDispatch():
        tensor.as_strided_(like.shape, like.stride(), like.storage_offset())


def written_by(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if not op._schema.is_mutable:
        return []
    formal = op._schema.arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
    return tensors_in([given.get(a.name) for a in formal if a.alias_info is not None and a.alias_info.is_write])


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def backward_number() -> int:
    """-1 outside backward."""
    return torch._C._current_graph_task_id()


def saved_by(node: Any) -> Iterator[torch.Tensor]:
    """What an autograd node keeps, without running the hooks that would recompute it."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            saved = getattr(node, name)
            yield from tensors_in([each.data for each in (saved if isinstance(saved, tuple) else [saved]) if each])


def backward_under_modes(loss: torch.Tensor) -> None:
    """`loss.backward()` turns function modes off, so checkpointing would recompute with other kernels."""
    run = torch.autograd.graph._engine_run_backward
    run((loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True)
