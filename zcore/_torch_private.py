"""The private names of torch's that the kernel depends on, so that a new torch is checked in one place."""

import collections
import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
import torch._dynamo
import torch.distributed as dist
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch.optim import optimizer as optimizer_module
from torch.utils import _foreach_utils, _python_dispatch, _pytree

_C: Any = torch._C
_T = TypeVar("_T", bound=torch.Tensor)
_F = TypeVar("_F", bound=Callable[..., Any])
_AS_IT_IS = contextlib.nullcontext()

Operator = torch._ops.OpOverload
DispatchMode = _python_dispatch.TorchDispatchMode
_overrides = torch.library.Library("aten", "IMPL")

# Tensors

no_torch_function = _C._disabled_torch_function_impl
no_torch_dispatch = _C._DisableTorchDispatch
PARAMETER_MARK = "_is_param"  # makes a tensor subclass an instance of Parameter
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only


def as_subclass(cls: type[_T], tensor: torch.Tensor) -> _T:
    return torch.Tensor._make_subclass(cls, tensor)


def has_own_dispatch(cls: type[torch.Tensor]) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def wrapper(cls: type[_T], shape: Sequence[int], strides: Sequence[int], **options: Any) -> _T:
    return torch.Tensor._make_wrapper_subclass(cls, shape, strides, **options)


def hollow_tensor(cls: type[torch.Tensor], numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A plain flat tensor with no memory behind it. Native code that asks for its pointer gets an error."""
    wrapper = cls._make_wrapper_subclass(cls, (numel,), dtype=dtype, device=device)
    with no_torch_dispatch():
        hollow = wrapper.as_strided((numel,), (1,))
    if numel:
        _C._set_throw_on_mutable_data_ptr(hollow)
    return hollow


def become(parameter: torch.Tensor, new: torch.Tensor, stale: Callable[[Any], None]) -> None:
    """Give a parameter another's contents and class. It keeps its identity, attributes, weak references and hooks.

    `stale` is called if a graph from before reaches its old self.
    """
    hooks, late_hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    new.requires_grad_(parameter.requires_grad)
    _C._swap_tensor_impl(parameter, new)
    parameter.__class__, new.__class__ = new.__class__, parameter.__class__
    if hooks is not None:
        parameter._backward_hooks = hooks
    if late_hooks is not None:
        parameter._post_accumulate_grad_hooks = late_hooks
    if new.requires_grad:
        new._backward_hooks = collections.OrderedDict({0: stale})


def with_flags_of(tensor: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """Carry over lazy conjugation and negation."""
    if tensor.is_conj():
        view = view.conj()
    return view._neg_view() if tensor.is_neg() else view


def memory_is_shared(tensor: torch.Tensor) -> bool:
    """Whether any other tensor is a view of the same storage."""
    return _C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2  # the tensor, and the storage object itself


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def make_copy_on_write(tensor: torch.Tensor) -> None:
    """Mark its storage. The clone is dropped, so the first write only takes the mark off."""
    tensor._lazy_clone()


is_copy_on_write: Callable[[torch.Tensor], bool] = _C._is_cow_tensor


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def before_data_assignment(accepts: Callable[[torch.Tensor, torch.Tensor], bool]) -> None:
    """Call `accepts(a, b)` before `a.data = b`, if either is of a subclass with its own dispatch.

    That assignment reaches no subclass's code, but it first asks an operator whether the two are compatible.
    So does `Module.to`, which replaces a parameter if they are not. Where `accepts` returns False, torch decides.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: torch.Tensor, source: torch.Tensor) -> bool:
        return accepts(tensor, source) or decompose(op, (tensor, source), {})

    _overrides.impl(op, kernel, "PythonTLSSnapshot")


def allow_foreach(cls: Any) -> None:
    """Let `foreach=True` accept a tensor subclass."""
    for types in (_foreach_utils._foreach_supported_types, optimizer_module._foreach_supported_types):
        types.append(cls)


def enter_if_alone(mode: Any) -> None:
    """Unless another mode or a transform is watching."""
    if not (_C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active()):
        _python_dispatch._push_mode(mode)


def leave_if_entered(mode: Any) -> None:
    if _python_dispatch._get_current_dispatch_mode() is mode:
        _python_dispatch._pop_mode()


class EngineMode(DispatchMode):
    """A dispatch mode that sees the engine's own work too, and does not stop torch.compile."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def engine_modes() -> list[Any]:
    return [mode for mode in _python_dispatch._get_current_dispatch_mode_stack() if isinstance(mode, EngineMode)]


def set_engine_modes(modes: Sequence[EngineMode]) -> None:
    """Put these beneath all of this thread's other modes, so that those can still be left in order."""
    stack = [_python_dispatch._pop_mode() for _ in range(_C._len_torch_dispatch_stack())]
    for mode in [*modes, *(mode for mode in reversed(stack) if not isinstance(mode, EngineMode))]:
        _python_dispatch._push_mode(mode)


@contextlib.contextmanager
def _only_engine_modes() -> Iterator[None]:
    modes = engine_modes()
    if len(modes) == _C._len_torch_dispatch_stack():
        yield
        return
    with _python_dispatch._disable_current_modes():
        set_engine_modes(modes)
        try:
            yield
        finally:
            set_engine_modes([])


def unobserved() -> contextlib.AbstractContextManager[None]:
    """For the engine's own tensor work: outside autograd, inference mode, functorch and the user's dispatch modes."""
    observed = _C.is_grad_enabled() or _C._len_torch_dispatch_stack() or _C.is_inference_mode_enabled()
    return _unobserved() if observed or _C._are_functorch_transforms_active() else _AS_IT_IS


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    modes = _only_engine_modes() if _C._len_torch_dispatch_stack() else _AS_IT_IS
    with modes, _C._InferenceMode(False), _C._DisableFuncTorch(), torch.no_grad():
        yield


# Operators


def arguments(op: Operator) -> list[tuple[str, bool]]:
    """Each argument's name, and whether the schema says that it is written."""
    return [(a.name, a.alias_info is not None and a.alias_info.is_write) for a in op._schema.arguments]


def returns_nothing(op: Operator) -> bool:
    return not op._schema.returns


def is_composite(op: Operator) -> bool:
    """Whether an operator is only ever a sequence of others."""
    keys = ("CompositeImplicitAutograd", "CompositeExplicitAutograd", "CPU", "CUDA")
    composite, *direct = (_C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)
    return composite and not any(direct)


def decompose(op: Operator, args: Any, kwargs: Any) -> Any:
    """Run torch's own composite, not the Python one that torch.compile may have registered."""
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def operator_name(op: Operator) -> str:
    return op._opname


def wait_for(result: Any) -> None:
    """Wait for the work that a c10d operator returned."""
    work = result[-1] if isinstance(result, tuple) else result
    if work is not None and (work := dist.Work.unbox(work)) is not None:
        work.wait()


# Autograd

current_node = _C._current_autograd_node
backward_number: Callable[[], int] = _C._current_graph_task_id
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr


def in_backward() -> bool:
    return backward_number() != -1


def is_custom(kind: type) -> bool:
    """Whether nodes of a class are Functions written in Python or C++, whose backward may read raw memory."""
    return issubclass(kind, torch.autograd.function.BackwardCFunction) or kind.__name__ == "CppFunction"


AccumulateGrad = _C._functions.AccumulateGrad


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


EmbeddingBackward, TransposeBackward = _C._functions.EmbeddingBackward0, _C._functions.TBackward0
PRODUCT_NODES = (_C._functions.MmBackward0, _C._functions.AddmmBackward0)


def unpacks_by_a_hook(product: Any) -> bool:
    """Whether a product's node gets its left factor from a hook, which may recompute a whole block."""
    saved = product._raw_saved_self if type(product) is PRODUCT_NODES[0] else product._raw_saved_mat1
    return saved.unpack_hook is not None


def node_number(node: Any) -> int:
    return node._sequence_nr()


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


# Modules and optimizers

COMPILED_MODULE = "_orig_mod"  # the attribute, and so the part of a key, under which torch.compile keeps a module
NormWithStatistics = torch.nn.modules.batchnorm._NormBase


def inside_ddp() -> bool:
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module is not None


def show_to_flex_attention(cls: type[torch.Tensor], attribute: str) -> None:
    """Where a `score_mod` or `mask_mod` captures a tensor of this class, have Dynamo take that attribute of it instead.

    flex_attention is always compiled, as one graph, and Dynamo cannot trace a subclass with its own dispatch.
    """
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.builder import VariableBuilder

    wrap = VariableBuilder._wrap

    def wrap_plain_values(builder: Any, value: Any) -> Any:
        if issubclass(type(value), cls) and "flex_attention" in str(builder.tx.output.current_tracer.source_target):
            return VariableBuilder(builder.tx, AttrSource(builder.source, attribute))(getattr(value, attribute))
        return wrap(builder, value)

    VariableBuilder._wrap = wrap_plain_values  # type: ignore[method-assign,assignment]


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def replace_parameters(module: torch.nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def forward_hooks_of(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


def structure_of(module: torch.nn.Module) -> tuple[Any, ...]:
    """Changes when a module is compiled, or its children are."""
    attributes = vars(module)
    return attributes.get("_compiled_call_impl"), attributes.get("forward"), *module._modules.values()


def uncompiled(function: _F, reason: str | None = None) -> _F:
    """`torch.compiler.disable` with no wrapper, which would cost more than many of the calls that it wraps."""
    _C._dynamo.eval_frame.set_code_exec_strategy(
        function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    )
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    return function


def compiled_entry(module: torch.nn.Module) -> str | None:
    """The attribute of a module that holds its compiled code, if it has any."""
    attributes = vars(module)
    if attributes.get("_compiled_call_impl") is not None:
        return "_compiled_call_impl"
    forward = attributes.get("forward")
    if forward is not None and (isinstance(module, torch._dynamo.OptimizedModule) or _is_compiled(forward)):
        return "forward"
    return None


def _is_compiled(function: object) -> bool:
    """Whether a function, or one that it wraps, came from torch.compile."""
    if hasattr(function, "_torchdynamo_orig_callable"):
        return not getattr(function, "_torchdynamo_disable", False)
    return hasattr(function, "__wrapped__") and _is_compiled(function.__wrapped__)


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a step so that the optimizer's hooks run around it and schedulers know that it ran."""

    def marked(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer._opt_called = True
        return step(*args, **kwargs)

    return torch.optim.Optimizer.profile_hook_step(marked)


def bare_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """The step of an optimizer's class, without the hooks around it."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def ensure_hook_tables(optimizer: torch.optim.Optimizer) -> None:
    """Wrappers such as Lookahead often skip Optimizer.__init__."""
    for event, moment in itertools.product(("step", "state_dict", "load_state_dict"), ("pre", "post")):
        vars(optimizer).setdefault(f"_optimizer_{event}_{moment}_hooks", collections.OrderedDict())


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks)


def only_clears(frame: FrameType) -> bool:
    """Whether this is torch's own `zero_grad`, about to set to None every gradient that is not None."""
    code = frame.f_code
    return (code is _ZERO_GRADS[0] or code is _ZERO_GRADS[1]) and frame.f_locals["set_to_none"]


_ZERO_GRADS = [inspect.unwrap(cls.zero_grad).__code__ for cls in (torch.nn.Module, torch.optim.Optimizer)]
SCHEDULER_MARK = "_wrapped_by_lr_sched"
register_step_pre_hook = optimizer_module.register_optimizer_step_pre_hook
