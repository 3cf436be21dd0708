"""Shows an activation strategy the forward passes that it follows: their modules, saved tensors and operators."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from zcore._kernel.activations import ActivationStrategy
from zcore._kernel.placement import Memory, Watcher
from zcore._runtime.divided.tensor import locals_of
from zcore._runtime.tensor.dispatch import pass_on
from zcore._runtime.training.graph import tensors_of
from zcore._runtime.training.stash import EngineStash
from zcore._torch.autocast import call_as_if_undispatched
from zcore._torch.autograd import in_backward, saved_tensor_hooks
from zcore._torch.dynamo import uncompiled
from zcore._torch.modes import EngineMode, are_views_watched
from zcore._torch.operators import COMMON_VIEWS, Operator, can_decompose, decompose
from zcore._torch.patches import let_saved_tensor_hooks_yield
from zcore._torch.saving import EngineHooks, can_hook_saved_tensors, remove_engine_hooks
from zcore._torch.tensors import has_own_dispatch, no_torch_dispatch, version_of, version_tracker

CHANGED_IN_PLACE = "one of the variables needed for gradient computation has been modified by an inplace operation"


class Activations:
    """A pass that the strategy does not follow runs as if there were none."""

    def __init__(self, strategy: ActivationStrategy, stash: EngineStash, shares_batches: bool) -> None:
        self._strategy, self._stash, self._shares_batches = strategy, stash, shares_batches
        self._is_idle = type(strategy).follows is ActivationStrategy.follows
        self._mode = _Operators(strategy)
        self.followed = False
        """Whether `enter` and `leave` need be called in this pass."""

    def setup(self, memory: Memory, watcher: Watcher | None) -> Watcher | None:
        return self._strategy.setup(memory, weakref.proxy(self._stash), watcher)

    def prepared(self, model: torch.nn.Module) -> None:
        self._strategy.prepared(model)

    def begin_forward(self, module: torch.nn.Module, inputs: object) -> None:
        if self._is_idle:
            return
        self.end_forward()  # Ctrl-C may have skipped that
        self.followed = can_hook_saved_tensors() and self._strategy.follows(module, list(tensors_of(inputs, depth=4)))
        self._mode.turn(self.followed and type(self._strategy).run is not ActivationStrategy.run)
        if self.followed and torch.is_grad_enabled():
            let_saved_tensor_hooks_yield()
            _Hooks(self._strategy, saved_tensor_hooks()).push()

    def enter(self, module: torch.nn.Module) -> None:
        self._strategy.enter(module)

    def leave(self, module: torch.nn.Module, output: object) -> None:
        self._strategy.leave(module, locals_of(output) if self._shares_batches else output)

    def end_forward(self) -> None:
        if self.followed:
            self.followed = False
            remove_engine_hooks()

    def before_step(self) -> None:
        if not (self._is_idle or in_backward()):
            if not self._strategy.before_step():
                self._mode.turn(False)
            self._stash.before_step()

    def close(self) -> None:
        self.end_forward()
        self._mode.turn(False)
        self._stash.close()


class _Operators(EngineMode):
    """It lies above the watcher's mode, so that the watcher sees what the strategy runs."""

    height = 1

    def __init__(self, strategy: ActivationStrategy) -> None:
        super().__init__()
        self._strategy, self._is_on = weakref.ref(strategy), False
        self.skipped = {} if strategy.sees_views else COMMON_VIEWS

    @uncompiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (view := self.skipped.get(id(op))) is not None:
            if type(args[0]) is not torch.Tensor or are_views_watched():
                return pass_on(op, args, kwargs)
            with no_torch_dispatch():
                return view(*args, **kwargs)
        strategy = self._strategy()
        if strategy is None or not self._is_on:
            return pass_on(op, args, kwargs)
        if _has_skipped_autograd(types, args) and isinstance(op, Operator) and can_decompose(op, args):
            with self:  # which would have taken it apart
                return decompose(op, args, kwargs)
        result = call_as_if_undispatched(op, strategy.run, op, args, kwargs)
        return pass_on(op, args, kwargs) if result is NotImplemented else result

    @property
    def wanted(self) -> bool:
        return self._is_on and self._strategy() is not None

    def turn(self, on: bool) -> None:
        if on or self._is_on:
            self._is_on = on
            self.update()


def _has_skipped_autograd(types: Any, args: Any) -> bool:
    """As in inference mode, and for a subclass's tensor that was made there."""
    is_from_there = bool(types and args) and isinstance(args[0], torch.Tensor) and args[0].is_inference()
    return is_from_there or torch.is_inference_mode_enabled()


class _Saved(NamedTuple):
    """What autograd keeps in the place of a tensor. It checks no version once hooks have packed one."""

    restore: Callable[[], Any]
    tracker: torch.Tensor
    version: int


class _Hooks(EngineHooks):
    """Hooks that the user has put around the pass come first. If they give a tensor, the strategy keeps that."""

    def __init__(self, strategy: ActivationStrategy, outer: tuple[Callable[..., Any], Callable[..., Any]] | None):
        self._strategy, self._outer = strategy, outer

    @uncompiled
    def pack(self, tensor: torch.Tensor) -> Any:
        packed = tensor if self._outer is None else self._outer[0](tensor)
        if not isinstance(packed, torch.Tensor) or packed.is_inference():
            return packed
        is_plain = packed.layout == torch.strided and not (has_own_dispatch(type(packed)) or packed.is_nested)
        if is_plain and not packed.is_quantized:
            tracker = version_tracker(packed)
        else:
            tracker = packed = packed.detach()  # once, since a subclass takes long over it
        return _Saved(self._strategy.pack(packed), tracker, version_of(packed))

    @uncompiled
    def unpack(self, saved: Any) -> torch.Tensor:
        if isinstance(saved, _Saved):
            if self._outer is None and (version := version_of(saved.tracker)) != saved.version:
                raise RuntimeError(f"{CHANGED_IN_PLACE}: it is at version {version}; expected {saved.version} instead.")
            saved = saved.restore()
        return saved if self._outer is None else self._outer[1](saved)
