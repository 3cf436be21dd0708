"""Every change that zcore makes to torch or Python for the rest of the process. None is made before the first launch.

Each leaves the results of other models as they were.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.builder import VariableBuilder
from torch.optim import optimizer as optimizer_module
from torch.utils import _foreach_utils
from torch.utils.data._utils import signal_handling

from zcore._torch.inductor import SHORTCUTS, dispatching, generated_namespaces
from zcore._torch.interrupts import UnraisableHook
from zcore._torch.modes import letting_modes_rest
from zcore._torch.operators import decompose
from zcore._torch.saving import after_removing_engine_hooks
from zcore._torch.tensors import has_own_dispatch, is_a_wrapper
from zcore._torch.tidying import noting_apply, noting_zero_grad
from zcore._torch.waits import noting_waits

_overrides = torch.library.Library("aten", "IMPL")


@functools.cache
def note_waits() -> None:
    """See waits.py."""
    classes: list[Any] = [dist.Work, torch._C.Future]
    for cls in classes:
        cls.wait = noting_waits(cls.wait)


@functools.cache
def note_tidying() -> None:
    """See tidying.py."""
    module: Any = torch.nn.Module
    optimizer: Any = torch.optim.Optimizer
    module.zero_grad = noting_zero_grad(module.zero_grad)
    optimizer.zero_grad = noting_zero_grad(optimizer.zero_grad)
    module._apply = noting_apply(module._apply)


@functools.cache
def let_saved_tensor_hooks_yield() -> None:
    """See saving.py."""
    autograd: Any = torch._C._autograd
    autograd._saved_tensors_hooks_disable = after_removing_engine_hooks(autograd._saved_tensors_hooks_disable)


@functools.cache
def let_modes_rest_in_backward() -> None:
    """See modes.py."""
    around_backward(letting_modes_rest)


@functools.cache
def show_compiled_allocations() -> None:
    """See inductor.py."""
    guards: Any = torch._C._dynamo.guards
    for device_type, name in SHORTCUTS.items():
        shortcut = getattr(guards, name)
        allocate = dispatching(shortcut, device_type)
        for namespace in (vars(guards), *generated_namespaces()):
            namespace |= {key: allocate for key, value in namespace.items() if value is shortcut}


def keep_interrupts() -> None:
    """See interrupts.py. Test runners and notebooks replace this hook, so each launch looks again."""
    if not isinstance(sys.unraisablehook, UnraisableHook):
        sys.unraisablehook = UnraisableHook(sys.unraisablehook)


@functools.cache
def before_every_step(hook: Callable[..., Any]) -> None:
    """Call a hook before the step of any optimizer."""
    optimizer_module.register_optimizer_step_pre_hook(hook)


def before_threads_end(callback: Callable[[], None]) -> None:
    """Unlike atexit, this also runs in children of multiprocessing, and while threads can still be started."""
    threading._register_atexit(callback)  # type: ignore[attr-defined]


def after_a_worker_sets_its_handlers(callback: Callable[[], None]) -> None:
    """If this process becomes a DataLoader's worker, call back once torch has set its handlers of signals."""
    module: Any = signal_handling
    stock = module._set_worker_signal_handlers

    def set_handlers() -> None:
        stock()
        callback()

    module._set_worker_signal_handlers = set_handlers


def end_at_once(status: int) -> None:
    """From any thread, and also while Python is shutting down, when nothing else can change the exit status."""
    os._exit(status)


def before_data_assignment(accepts: Callable[[torch.Tensor, torch.Tensor], bool]) -> None:
    """Call `accepts(a, b)` before `a.data = b`, if either is of a subclass with its own dispatch.

    That assignment reaches no subclass's code, but it first asks an operator whether the two are compatible.
    So does `Module.to`, which replaces a parameter if they are not. Where `accepts` returns False, torch decides.
    But a plain tensor never takes the place of a wrapper, which has no memory. torch allows that, and crashes later.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(tensor: torch.Tensor, source: torch.Tensor) -> bool:
        if accepts(tensor, source):
            return True
        would_lose_its_values = not has_own_dispatch(type(tensor)) and is_a_wrapper(source)
        return not would_lose_its_values and decompose(op, (tensor, source), {})

    _overrides.impl(op, kernel, "PythonTLSSnapshot")


def around_custom_functions(cls: type[torch.Tensor], around: Callable[..., Any]) -> None:
    """Call `around(function, apply, *args)` where an autograd Function is applied to a tensor of this class.

    That reaches no `__torch_function__`. `Function.apply` hands on to its base class, so this also catches an `apply`
    that a library has bound to a name long ago.
    """
    base: Any = torch.autograd.function._SingleLevelFunction

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        own = super(base, function).apply
        if cls not in map(type, args):
            return own(*args, **kwargs)
        return around(function, functools.partial(own, **kwargs), *args)

    base.apply = classmethod(apply)


def before_checkpoints(cls: type[torch.Tensor], change: Callable[..., tuple[Any, ...]]) -> None:
    """Where a block has an input of this class, have checkpointing that is not reentrant keep `change(block, *rest)`.

    The rest are its options and then the block's inputs. The block's first run is not affected.
    """
    module: Any = torch.utils.checkpoint
    begin = module._checkpoint_without_reentrant_generator

    def begin_changed(*args: Any, **kwargs: Any) -> Any:
        return begin(*(change(*args) if cls in map(type, args) else args), **kwargs)

    module._checkpoint_without_reentrant_generator = begin_changed


def around_backward(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap what `backward` and `torch.autograd.grad` both call. The second has `accumulate_grad=False`."""
    autograd: Any = torch.autograd
    autograd._engine_run_backward = wrap(autograd._engine_run_backward)


def allow_foreach(cls: Any) -> None:
    """Let `foreach=True` accept a tensor subclass."""
    for types in (_foreach_utils._foreach_supported_types, optimizer_module._foreach_supported_types):
        types.append(cls)


def show_to_flex_attention(cls: type[torch.Tensor], attribute: str) -> None:
    """Where a `score_mod` or `mask_mod` captures a tensor of this class, have Dynamo take that attribute of it instead.

    flex_attention is always compiled, as one graph, and Dynamo cannot trace a subclass with its own dispatch.
    """
    wrap = VariableBuilder._wrap

    def wrap_plain_values(builder: Any, value: Any) -> Any:
        if issubclass(type(value), cls) and "flex_attention" in str(builder.tx.output.current_tracer.source_target):
            return VariableBuilder(builder.tx, AttrSource(builder.source, attribute))(getattr(value, attribute))
        return wrap(builder, value)

    VariableBuilder._wrap = wrap_plain_values  # type: ignore[method-assign,assignment]
