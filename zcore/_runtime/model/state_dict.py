"""Makes `state_dict()` give plain, whole host tensors. One rank alone may ask."""

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.sizes import format_size
from zcore._runtime.control.gate import Gate
from zcore._runtime.model.wrappers import Hook, WrappedMethod
from zcore._runtime.storage.capacities import Capacities
from zcore._runtime.storage.stores import Store
from zcore._runtime.tensor.formats import all_behind, copy_of_wrapper, inner_tensors
from zcore._runtime.tensor.paged import PagedTensor, to_host, weight_of, whole_store
from zcore._runtime.training.handed_out import HandedOut
from zcore._torch.instances import wraps_tensors
from zcore._torch.modes import unobserved
from zcore._torch.modules import parameters_of


class _Copied(NamedTuple):
    """Where a weight was last copied to, so that its tied uses in the same dict share that copy."""

    destination: "weakref.ref[Any]"
    tensor: "weakref.ref[torch.Tensor]"


class StateDicts:
    """Every module converts its own entries, since the user may ask any module, or a container around some."""

    def __init__(self, gate: Gate, capacities: Capacities, handed_out: HandedOut) -> None:
        self._gate, self._capacities, self._handed_out = gate, capacities, handed_out
        self._last_copied: weakref.WeakKeyDictionary[Store, _Copied] = weakref.WeakKeyDictionary()
        self._hooked: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()

    def hook(self, module: torch.nn.Module, is_root: bool) -> None:
        self._hooked.add(module)
        module.register_state_dict_pre_hook(Hook(self._check_size))
        # A quantized layer has entries of its own making.
        converts_all = is_root or any(inner_tensors(each) is not None for each in module.parameters(recurse=False))
        module.register_state_dict_post_hook(Hook(self._convert_all if converts_all else self._convert_own))
        module.register_load_state_dict_pre_hook(Hook(self._before_load))
        if is_root:
            vars(module)["load_state_dict"] = WrappedMethod(module.load_state_dict, self._load)

    def require_room(self, tensors: Iterable[object]) -> None:
        stores = {store.exact for store in map(whole_store, tensors) if store is not None}
        size = sum(store.numel * store.dtype.itemsize for store in stores)
        if size > self._capacities.by_tier["host"]:
            raise ZcoreError(
                f"state_dict() needs {format_size(size)} on this rank, which is beyond "
                f"{self._capacities.setting('host')}. "
                "Use engine.save, which writes each rank's shards, and then `zcore export`."
            )

    def require_unwritten(self) -> None:
        """Raise if a tensor of an earlier state dict has been written to, and not loaded."""
        self._handed_out.check_all()

    def _load(self, load: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A save from a signal's handler must not come between two of its writes."""
        return self._gate.run_in_many_calls("load_state_dict()", load, *args, **kwargs)

    def _check_size(self, module: torch.nn.Module, prefix: str, keep_vars: bool) -> None:
        if not prefix and not keep_vars:
            self.require_room(all_behind(module.parameters()))

    def _convert_own(self, module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        own = [*parameters_of(module), *dict(module.named_buffers(recurse=False))]
        for name, child in module.named_children():
            if child not in self._hooked:  # it has taken another's place, and may have that one's bias
                own += dict(child.named_parameters(name, remove_duplicate=False))
        self._convert(module, state, prefix, [prefix + name for name in own])

    def _convert_all(self, module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
        self._convert(module, state, prefix, [key for key in state if key.startswith(prefix)])

    def _convert(self, module: torch.nn.Module, state: dict[str, Any], prefix: str, keys: Iterable[str]) -> None:
        if not _is_sharded(module):
            return
        for key in keys:
            value = state.get(key)
            if not isinstance(value, torch.Tensor):
                continue
            if isinstance(value, torch.nn.Parameter) or weight_of(value) is not None:  # as with keep_vars=True
                continue
            if wraps_tensors(value):
                state[key] = copy_of_wrapper(value, functools.partial(self._copy_inner, key))
                continue
            store = whole_store(value)
            last = None if store is None else self._last_copied.get(store)
            if last is not None and last.destination() is state and (tied := last.tensor()) is not None:
                state[key] = tied.detach()
                continue
            with unobserved():
                copy = state[key] = to_host(value)
            if store is not None and isinstance(state, OrderedDict):  # a plain dict cannot be referred to weakly
                self._last_copied[store] = _Copied(weakref.ref(state), weakref.ref(copy))
            if copy is not value:
                self._handed_out.add(store.exact if store else _owner_of(module, key.removeprefix(prefix)), key, copy)

    def _copy_inner(self, key: str, tensor: torch.Tensor) -> torch.Tensor:
        with unobserved():
            copy = to_host(tensor)
        if (store := whole_store(tensor)) is not None:
            self._handed_out.add(store, key, copy)
        return copy

    def _before_load(
        self, module: torch.nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        if not _is_sharded(module):
            return
        if metadata.get("assign_to_params_buffers"):
            raise ZcoreError("load_state_dict(assign=True) would replace the sharded parameters. Leave assign out.")
        for name, parameter in module.named_parameters(prefix.removesuffix("."), recurse=False):
            for store in filter(None, map(whole_store, all_behind([parameter]))) if name in state else ():
                self._handed_out.accept(store.exact)
        unhooked = [child for child in module.children() if not _is_sharded(child)]  # as they have no weights
        for owner in (module, *(each for child in unhooked for each in child.modules())):
            self._handed_out.accept(owner)


def _owner_of(module: torch.nn.Module, name: str) -> torch.nn.Module:
    """The module whose loading fills a buffer."""
    with contextlib.suppress(AttributeError):  # a hook may have renamed it
        return module.get_submodule(name.rpartition(".")[0])
    return module


def _is_sharded(module: torch.nn.Module) -> bool:
    return any(isinstance(parameter, PagedTensor) for parameter in all_behind(module.parameters()))
