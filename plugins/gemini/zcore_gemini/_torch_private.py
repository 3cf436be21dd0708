"""Every private name of torch that this package uses, but for those of operators.

The kernel checks most of them at launch. The rest are bound at import, so that a torch which lacks one gives the error
of a plugin that cannot be loaded.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.callback import callback_handler
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

import zcore

__all__ = ["FakeTensorMode", "TorchDispatchMode", "tree_map_only"]

NEEDS_VALUES: tuple[Any, ...] = (DataDependentOutputException, DynamicOutputShapeException)
LAZY_VIEWS = {torch.ops.aten._conj.default, torch.ops.aten._neg_view.default}
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
CHANGED_IN_PLACE = "one of the variables needed for gradient computation has been modified by an inplace operation"
SEQUENCES = (list, tuple)  # `list | tuple` would be built at each test
no_dispatch: Any = torch._C._DisableTorchDispatch
no_subclass_functions: Any = torch._C.DisableTorchFunctionSubclass
no_autocast: Any = torch._C._DisableAutocast
unfused_attention: Any = torch._scaled_dot_product_attention_math
_forward_mode_is_on = torch._C._is_fwd_grad_enabled
_select_conv_backend: Any = torch._C._select_conv_backend
_allocator_is_ready = torch._C._accelerator_isAllocatorInitialized
_allocator_stats = torch._C._accelerator_getDeviceStats
_run_backward = torch.autograd.graph._engine_run_backward


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def operands(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """An operator's tensors. This is several times as fast as `tensors_in`."""
    found = []
    for each in (*args, *kwargs.values()):
        if isinstance(each, torch.Tensor):
            found.append(each)
        elif isinstance(each, SEQUENCES):
            found += [member for member in each if isinstance(member, torch.Tensor)]
    return found


@functools.cache
def declares_a_view(op: Any) -> bool:
    """`lift_fresh` does too, but wraps new memory."""
    return getattr(op, "is_view", False) and op is not torch.ops.aten.lift_fresh.default


@functools.cache
def reads_only_the_layout(op: Any) -> bool:
    """As `zeros_like` and `new_ones` do."""
    return name_of(op).startswith("new_") or name_of(op).endswith("_like")


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its own parameters and buffers. Writing here runs none of the module's code."""
    return module._parameters, module._buffers


def wrapper(cls: Any, like: torch.Tensor, device: torch.device) -> Any:
    """A tensor of that class with a layout and no memory."""
    layout = like.shape, like.stride(), like.storage_offset()
    return torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)


def hollow(cls: Any, like: torch.Tensor, device: torch.device) -> Any:
    """Likewise, but native code that asks for its memory gets an error."""
    tensor = wrapper(cls, like, device)
    if like.numel():
        torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def standing_for(parameter: torch.Tensor, wrapped: torch.Tensor) -> torch.Tensor:
    """A wrapper as a parameter, with the attributes of the real one and the methods of its class."""
    stand_in: Any = torch.nn.Parameter(wrapped, parameter.requires_grad)
    vars(stand_in).update(vars(parameter) | vars(stand_in))
    if type(parameter) not in (torch.nn.Parameter, torch.Tensor):
        moves = {"to": torch.Tensor.to} if zcore.weight_format(parameter) else {}  # its own would make a plain one
        stand_in.__class__ = type(type(parameter).__name__, (type(wrapped), type(parameter)), moves)
    return stand_in


def swap(first: torch.Tensor, second: torch.Tensor) -> None:
    """`torch.utils.swap_tensors`, which would refuse one that has a view left or a weak reference."""
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__


def restride(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Change a wrapper's own layout."""
    with torch._C._DisableTorchDispatch():
        tensor.as_strided_(like.shape, like.stride(), like.storage_offset())


def written_by(op: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    if not (written := written_arguments(op)):
        return []
    return operands([args[place] if place < len(args) else kwargs.get(name) for place, name in written], {})


@functools.cache
def written_arguments(op: Any) -> list[tuple[int, str]]:
    """The place and the name of each."""
    formal = () if (schema := schema_of(op)) is None else schema.arguments
    return [(place, each.name) for place, each in enumerate(formal) if each.alias_info and each.alias_info.is_write]


def may_write_to(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """`written_by`, and what collectives and batch norms write although their schemas do not say so."""
    if only_reads(op):
        return []
    if getattr(op, "namespace", "") == "c10d":
        return tensors_in(args)
    if name_of(op) in BATCH_NORMS:
        return tensors_in(args[3:5]) if args[5] else []
    return written_by(op, args, kwargs)


@functools.cache
def only_reads(op: Any) -> bool:
    return not (written_arguments(op) or getattr(op, "namespace", "") == "c10d" or name_of(op) in BATCH_NORMS)


def is_in_a_custom_function() -> bool:
    """Its forward runs with forward-mode AD off, as otherwise only inference mode does."""
    return not (_forward_mode_is_on() or torch.is_inference_mode_enabled())


def schema_of(op: Any) -> Any:
    """None for a higher-order operator."""
    return getattr(op, "_schema", None)


def convolution_backend(x: torch.Tensor, weight: torch.Tensor, options: Sequence[Any]) -> str:
    """`options` are the arguments of `convolution` that follow its bias."""
    return _select_conv_backend(x, weight, None, *options).name


def onednn_takes(dtype: torch.dtype) -> bool:
    """Whether torch gives it the matrix products of a narrow dtype, on this processor."""
    return bool(torch.backends.mkldnn.enabled) and dtype in _narrow_dtypes_of_onednn()


@functools.cache
def _narrow_dtypes_of_onednn() -> set[torch.dtype]:
    if not torch.backends.mkldnn.is_available():
        return set()
    ops = torch.ops.mkldnn
    asks = {torch.bfloat16: ops._is_mkldnn_bf16_supported, torch.float16: ops._is_mkldnn_fp16_supported}
    return {dtype for dtype, is_supported in asks.items() if is_supported()}


def has_a_meta_kernel(op: Any) -> bool:
    """Not one that takes an object, which the kernel might change."""
    schema = schema_of(op)
    if schema is None or any(isinstance(each.type, torch.ClassType) for each in schema.arguments):
        return False
    return op.has_kernel_for_dispatch_key(torch.DispatchKey.Meta)


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether an operator is only ever a sequence of others. One that may return a view may then also return a copy."""
    keys = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU", "CUDA")
    composite, *direct = (torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
    return composite and not any(direct)


def decompose(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def name_of(op: Any) -> str:
    """An ATen operator's name without its overload. It is empty for any other operator."""
    schema = schema_of(op)
    return schema.name.removeprefix("aten::") if schema is not None and op.namespace == "aten" else ""


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been changed in place. Nobody counts that for a tensor from inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def version_tracker(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor that shares any tensor's count of changes in place, and holds nothing else of it."""
    with no_dispatch(), no_subclass_functions():
        tracker = tensor.detach()
        tracker.data = tracker.new_empty(0)
    return tracker


def memory_is_shared(tensor: torch.Tensor) -> bool:
    """Whether any other tensor is a view of the same storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor, and the storage object itself


def allocator_stats(device: torch.device) -> Mapping[str, Any]:
    """What `torch.accelerator.memory_stats` gives, in nested tables. Flattening them is most of its time."""
    if not _allocator_is_ready():
        return {}
    return _allocator_stats(torch.accelerator.current_device_index() if device.index is None else device.index)


def packing_hook() -> Callable[..., Any] | None:
    """The one that autograd would give a tensor that it saved now."""
    autograd: Any = torch._C._autograd
    hooks = autograd._top_saved_tensors_default_hooks(True)
    return None if hooks is None else hooks[0]


def is_of_checkpointing(hook_or_mode: object) -> bool:
    return getattr(hook_or_mode, "__module__", "") == "torch.utils.checkpoint"


def checkpoint_of(hook: Callable[..., Any]) -> tuple[Any, bool]:
    """For a packing hook of torch.utils.checkpoint: an object that stands for its call, and whether it recomputes."""
    cells = _closure_of(hook)
    return (cells["frame"], False) if "frame" in cells else (cells["target_frame_ref"](), True)


def saved_so_far(hook: Callable[..., Any]) -> int:
    """How many tensors such a hook has been given."""
    call, recomputes = checkpoint_of(hook)
    return call.recomp_counter[_closure_of(hook)["gid"]] if recomputes else len(call.weak_holders)


def _closure_of(hook: Callable[..., Any]) -> dict[str, Any]:
    function = inspect.unwrap(hook)
    pairs = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return {name: cell.cell_contents for name, cell in pairs}


def checkpoints_selectively() -> bool:
    """Whether a mode of torch.utils.checkpoint keeps some operators' results. Only code above autograd can tell."""
    return any(map(is_of_checkpointing, _get_current_dispatch_mode_stack()))


def nodes_behind(tensors: Sequence[torch.Tensor], first: int, ends: Collection[Any] = ()) -> Iterator[Any]:
    """The autograd nodes that lead to some tensors, back to the one with that number and short of the `ends`."""
    queue: list[Any] = list({tensor.grad_fn for tensor in tensors} - {None})
    seen = {None, *queue, *ends}
    for node in queue:
        if node_number(node) >= first:
            yield node
            earlier = {each for each, _ in node.next_functions} - seen
            seen |= earlier
            queue += earlier


def hooks_of(node: Any) -> list[Mapping[int, Callable[..., Any]]]:
    """The tables in which a node has its Python hooks, for before and after it runs. Later ones go there too."""
    handles = [register(lambda *_: None) for register in (node.register_prehook, node.register_hook)]
    for handle in handles:
        handle.remove()
    return [handle.hooks_dict_ref() for handle in handles]


def is_custom(node: Any) -> bool:
    """Whether a node is that of a custom Function, in Python or in C++."""
    return isinstance(node, torch.autograd.function.BackwardCFunction) or type(node).__name__ == "CppFunction"


def before_compiling(callback: Callable[[Any], None]) -> None:
    """Have it called as torch.compile starts on a forward or a backward graph, unless it is already."""
    if callback not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(callback)


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def numbers_within(node: Any) -> range:
    """Its own. A write to a view has a node inside it and one after it, under which its tensors are saved."""
    reach = type(node).__name__ == "CopySlices"
    return range(node_number(node) - reach, node_number(node) + reach + 1)


def backward_number() -> int:
    """-1 outside backward."""
    return torch._C._current_graph_task_id()


def saved_by(node: Any) -> list[torch.Tensor]:
    """What an autograd node keeps, without running the hooks that would recompute it."""
    return tensors_in([each.data for name in _names_of_saved(node.__class__) for each in _raw_saved(node, name)])


def unhooked_saved_by(node: Any) -> list[torch.Tensor]:
    """What it keeps that no hook has packed. As in backward, it is an error if one has been changed in place."""
    names = _names_of_saved(node.__class__)
    unhooked = [name for name in names if not any(each.unpack_hook for each in _raw_saved(node, name))]
    return tensors_in([getattr(node, f"_saved_{name}") for name in unhooked])


@functools.cache
def _names_of_saved(kind: type) -> list[str]:
    return [name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_")]


def _raw_saved(node: Any, name: str) -> list[Any]:
    saved = getattr(node, f"_raw_saved_{name}")
    return list(filter(None, saved if isinstance(saved, tuple) else [saved]))


def backward_under_modes(loss: torch.Tensor) -> None:
    """`loss.backward()` turns function modes off, so checkpointing would recompute with other kernels."""
    _run_backward((loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True)
