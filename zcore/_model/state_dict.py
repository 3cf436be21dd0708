"""Makes `state_dict()` give plain, whole host tensors. One rank alone may ask."""

import warnings
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import attrs
import torch

from zcore import _torch_private as private
from zcore._errors import ZcoreError
from zcore._runtime.runtime import Runtime
from zcore._sizes import format_size
from zcore._strategies.tiers import HOST
from zcore._tensors.paged import PagedTensor, plain, whole_store
from zcore._tensors.store import Store


def hook(module: torch.nn.Module, is_root: bool) -> None:
    """Every module converts its own entries, since the user may ask any module, or a container around some."""
    module.register_state_dict_pre_hook(_check_size)
    module.register_state_dict_post_hook(_convert_all if is_root else _convert_own)
    module.register_load_state_dict_pre_hook(_before_load)


def require_room(tensors: Iterable[object]) -> None:
    stores = {store.exact for store in map(whole_store, tensors) if store is not None}
    if stores:
        runtime = next(iter(stores)).runtime
        host, size = runtime.tiers["host"], sum(store.numel * store.dtype.itemsize for store in stores)
        if size > host.capacity:
            raise ZcoreError(
                f"state_dict() needs {format_size(size)} on this rank, which is beyond "
                f"{runtime.mover.setting('host')}. "
                "Use engine.save, which writes each rank's shards, and then `zcore export`."
            )


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    store = whole_store(tensor)
    if store is None:
        return (plain(tensor) if isinstance(tensor, PagedTensor) else tensor).to(HOST)
    return store.layout.view(store.runtime.pager.exact_copy(store.exact, HOST)).detach()


@attrs.frozen
class _Handed:
    """A weight's copy in a state dict."""

    destination: "weakref.ref[Any]"
    tensor: "weakref.ref[torch.Tensor]"
    probe: torch.Tensor
    """Shares the copy's version counter but not its memory."""
    version: int


def check_copies(runtime: Runtime) -> None:
    """In plain PyTorch a write to a state dict's tensor changes the model. Here it cannot, so say so."""
    for store, handed in list(runtime.handed_out.items()):
        _check_copy(store, handed)
        if handed.tensor() is None:
            runtime.handed_out.pop(store, None)


def _check_copy(store: Store, handed: _Handed) -> None:
    if private.version(handed.probe) != handed.version:
        store.runtime.handed_out.pop(store, None)
        warnings.warn(
            "A tensor from state_dict() was written to. It is a copy, so the sharded model has not changed. "
            "To change the model, call load_state_dict() or write to its parameters.",
            stacklevel=2,
        )


def _check_size(module: torch.nn.Module, prefix: str, keep_vars: bool) -> None:
    if not prefix and not keep_vars:
        require_room(module.parameters())


def _convert(state: dict[str, Any], keys: Iterable[str]) -> None:
    for key in keys:
        value = state.get(key)
        if not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter):  # as with keep_vars=True
            continue
        store = whole_store(value)
        if store is None or not isinstance(state, OrderedDict):
            state[key] = to_host(value)
            continue
        handed = store.runtime.handed_out.get(store)
        if handed is not None and handed.destination() is state and (tied := handed.tensor()) is not None:
            state[key] = tied.detach()
            continue
        if handed is not None:
            _check_copy(store, handed)
        with private.unobserved():
            copy = state[key] = to_host(value)
            probe = copy.detach()
            probe.data = copy.new_empty(0)
        store.runtime.handed_out[store] = _Handed(weakref.ref(state), weakref.ref(copy), probe, private.version(probe))


def _is_sharded(module: torch.nn.Module) -> bool:
    """A copy of a prepared model keeps these hooks, and is plain."""
    return any(isinstance(parameter, PagedTensor) for parameter in module.parameters())


def _convert_own(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    if _is_sharded(module):
        own = [*private.parameters_of(module), *dict(module.named_buffers(recurse=False))]
        _convert(state, [prefix + name for name in own])


def _convert_all(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    if _is_sharded(module):
        _convert(state, [key for key in state if key.startswith(prefix)])


def _before_load(module: torch.nn.Module, state: object, prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
    if metadata.get("assign_to_params_buffers") and _is_sharded(module):
        raise ZcoreError("load_state_dict(assign=True) would replace the sharded parameters. Leave assign out.")
    for store in filter(None, map(whole_store, module.parameters(recurse=False))):
        store.runtime.handed_out.pop(store, None)  # any edits to the copies are about to count
