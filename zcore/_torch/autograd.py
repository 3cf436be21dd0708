"""Autograd's graph and engine."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from zcore._torch.modes import unobserved

_C: Any = torch._C

current_node = _C._current_autograd_node
backward_number: Callable[[], int] = _C._current_graph_task_id
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
in_a_function_transform: Callable[[], bool] = _C._are_functorch_transforms_active
AccumulateGrad = _C._functions.AccumulateGrad
EmbeddingBackward, TransposeBackward = _C._functions.EmbeddingBackward0, _C._functions.TBackward0
PRODUCT_NODES = (_C._functions.MmBackward0, _C._functions.AddmmBackward0)


def in_backward() -> bool:
    return backward_number() != -1


def is_custom(kind: type) -> bool:
    """Whether nodes of a class are Functions written in Python or C++, whose backward may read raw memory."""
    return issubclass(kind, torch.autograd.function.BackwardCFunction) or kind.__name__ == "CppFunction"


def only_accumulates(leaf: Any) -> bool:
    """Whether the running backward adds to this leaf's `.grad`, with no hook that expects to see the whole sum."""
    parameter = leaf.variable
    if parameter._backward_hooks or len(parameter._post_accumulate_grad_hooks) > 1 or not parameter.requires_grad:
        return False
    try:
        return _C._will_engine_execute_node(leaf)
    except RuntimeError:  # torch.autograd.grad is collecting it
        return False


def has_accumulator_hooks(parameter: torch.Tensor) -> bool:
    """Whether there are hooks on the node that accumulates a leaf's gradient, as opposed to on the leaf."""
    if not parameter.requires_grad or parameter.is_inference():
        return False
    with unobserved(), torch.enable_grad():
        node: Any = torch.autograd.graph.get_gradient_edge(parameter).node
    return hook_counter(node.register_hook, node.register_prehook)() > 0


def hook_counter(*registers: Callable[..., Any]) -> Callable[[], int]:
    """Counts the hooks that these methods of nodes have registered by the time it is called."""
    handles = [register(lambda *_: None) for register in registers]
    for handle in handles:
        handle.remove()
    return lambda: sum(len(handle.hooks_dict_ref() or ()) for handle in handles)


def looked_up_rows(node: Any) -> tuple[torch.Tensor, int] | None:
    """The indices and the padding index of a plain embedding's node, if no hook minds their being unpacked."""
    if node._saved_sparse or node._saved_scale_grad_by_freq or node._raw_saved_indices.unpack_hook is not None:
        return None
    return node._saved_indices, node._saved_padding_idx


def unpacks_by_a_hook(product: Any) -> bool:
    """Whether a product's node gets its left factor from a hook, which may recompute a whole block."""
    saved = product._raw_saved_self if type(product) is PRODUCT_NODES[0] else product._raw_saved_mat1
    return saved.unpack_hook is not None


def saved_by(node: Any) -> list[Any]:
    """What a Python Function has saved, without unpacking it."""
    return [saved.data for saved in node._raw_saved_tensors]


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> tuple[Callable[[Any], Any], Callable[[Any], Any]] | None:
    return _C._autograd._top_saved_tensors_default_hooks(False)


def hook_first_after_accumulation(parameter: torch.Tensor, hook: Callable[[Any], None]) -> None:
    """Register a hook ahead of the user's, even while the parameter is frozen."""
    wanted = parameter.requires_grad
    handle = parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
    parameter.requires_grad_(wanted)
    hooks = parameter._post_accumulate_grad_hooks
    assert hooks is not None
    for key in [key for key in hooks if key != handle.id]:
        hooks[key] = hooks.pop(key)  # autograd goes by the order of insertion
