"""Dispatch modes, which see every operator that a thread runs."""

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch

_C: Any = torch._C
_AS_IT_IS = contextlib.nullcontext()
DispatchMode = _python_dispatch.TorchDispatchMode


class _OutsideInference(threading.local):
    """What a thread had when it was last outside inference mode."""

    has_modes = False


_outside_inference = _OutsideInference()


def enter_if_alone(mode: Any) -> None:
    """Unless another mode or a transform is watching."""
    if not (_C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active()):
        _python_dispatch._push_mode(mode)


def leave_if_entered(mode: Any) -> None:
    if _python_dispatch._get_current_dispatch_mode() is mode:
        _python_dispatch._pop_mode()


def makes_fake_tensors() -> bool:
    """Whether this thread's operators compute nothing for now, as under `torch.export`."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


class EngineMode(DispatchMode):
    """A dispatch mode that sees the engine's own work too, and does not stop torch.compile."""

    supports_higher_order_operators = True
    height = 0
    """A higher one sees an operator first. One of height 0 leaves those on subclasses to the subclass."""
    skipped: Mapping[int, Callable[..., torch.Tensor]] = {}
    """The views that it need not see, each with the quickest way to make it."""

    @property
    def wanted(self) -> bool:
        return True

    def update(self, briefly: bool = False) -> None:
        """Enter or leave this thread, as it is `wanted`. Those of engines that are gone leave too.

        The end of inference mode puts back whether the thread dispatches to modes at all. It would then find none, so
        the last one stays and passes operators on, unless it leaves only `briefly`. One that entered is woken here.
        """
        present = engine_modes()
        modes = sorted((mode for mode in dict.fromkeys([*present, self]) if mode.wanted), key=lambda mode: mode.height)
        if not _C.is_inference_mode_enabled():
            _outside_inference.has_modes = bool(modes)
        elif _outside_inference.has_modes and not (modes or briefly):
            modes = [self]
        if modes != present or (modes and not _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.Python)):
            set_engine_modes(modes)

    def resting(self) -> contextlib.AbstractContextManager[None]:
        """Around a backward. A mode that need not see it leaves the thread meanwhile."""
        return _AS_IT_IS

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Each marks its handler as `uncompiled`. torch's own wrapper for that costs as much as the handler does."""
        return False


def next_mode() -> Any:
    """The one that the next operator of this thread would reach first, if any."""
    depth = _C._len_torch_dispatch_stack()
    return _C._get_dispatch_stack_at(depth - 1) if depth else None


def are_views_watched() -> bool:
    """From inside a handler, whether a mode beneath may want them. torch's own, such as `make_fx`'s, lie lowest."""
    depth = _C._len_torch_dispatch_stack()
    return depth > 1 or (depth == 1 and not getattr(_C._get_dispatch_stack_at(0), "skipped", None))


def hand_down(mode: EngineMode, op: Any, args: Any, kwargs: Any) -> Any:
    """From inside a handler, give an operator on plain tensors straight to the `next_mode`."""
    _C._pop_torch_dispatch_stack(None)
    try:
        return mode.__torch_dispatch__(op, (), args, kwargs)
    finally:
        _C._push_on_torch_dispatch_stack(mode)


def engine_modes() -> list[Any]:
    return [mode for mode in _python_dispatch._get_current_dispatch_mode_stack() if isinstance(mode, EngineMode)]


def set_engine_modes(modes: Sequence[EngineMode]) -> None:
    """Put these beneath all of this thread's other modes, so that those can still be left in order."""
    stack = [_python_dispatch._pop_mode() for _ in range(_C._len_torch_dispatch_stack())]
    for mode in [*modes, *(mode for mode in reversed(stack) if not isinstance(mode, EngineMode))]:
        _python_dispatch._push_mode(mode)


def letting_modes_rest(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd gives each node the modes that were there at its start, so none can leave later."""

    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as rests:
            for mode in engine_modes():
                rests.enter_context(mode.resting())
            return run_backward(*args, **kwargs)

    return run


@contextlib.contextmanager
def _only(modes: Sequence[EngineMode]) -> Iterator[None]:
    with _python_dispatch._disable_current_modes():
        set_engine_modes(modes)
        try:
            yield
        finally:
            set_engine_modes([])


def unobserved() -> contextlib.AbstractContextManager[None]:
    """For the engine's own tensor work: outside autograd, inference mode, functorch and the user's dispatch modes."""
    if (depth := _C._len_torch_dispatch_stack()) and len(modes := engine_modes()) < depth:
        return _unobserved(_only(modes))
    observed = _C.is_grad_enabled() or _C.is_inference_mode_enabled() or _C._are_functorch_transforms_active()
    # An operator's handler runs beneath autograd, where a mode would be given `to` whole and take it for a view.
    return _unobserved(_AS_IT_IS) if observed or depth else _AS_IT_IS


@contextlib.contextmanager
def _unobserved(modes: contextlib.AbstractContextManager[None]) -> Iterator[None]:
    with modes, _C._InferenceMode(False), _C._DisableFuncTorch():
        _C._set_grad_enabled(False)  # leaving inference mode's guard puts that back too
        yield


atexit.register(set_engine_modes, [])
os.register_at_fork(after_in_child=lambda: set_engine_modes([]))
