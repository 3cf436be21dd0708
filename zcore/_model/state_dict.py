"""Makes `state_dict()` give plain, whole host tensors. One rank alone may ask."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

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


def _check_size(module: torch.nn.Module, prefix: str, keep_vars: bool) -> None:
    if not prefix and not keep_vars:
        require_room(module.parameters())


class _Copied(NamedTuple):
    """Where a weight was last copied to, so that its tied uses in the same dict share that copy."""

    destination: "weakref.ref[Any]"
    tensor: "weakref.ref[torch.Tensor]"


_last_copied: "weakref.WeakKeyDictionary[Store, _Copied]" = weakref.WeakKeyDictionary()


def _convert(module: torch.nn.Module, state: dict[str, Any], prefix: str, keys: Iterable[str]) -> None:
    if (runtime := _runtime_of(module)) is None:
        return
    for key in keys:
        value = state.get(key)
        if not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter):  # as with keep_vars=True
            continue
        store = whole_store(value)
        last = None if store is None else _last_copied.get(store)
        if last is not None and last.destination() is state and (tied := last.tensor()) is not None:
            state[key] = tied.detach()
            continue
        with private.unobserved():
            copy = state[key] = to_host(value)
        if store is not None and isinstance(state, OrderedDict):  # a plain dict cannot be referred to weakly
            _last_copied[store] = _Copied(weakref.ref(state), weakref.ref(copy))
        if copy is not value:
            runtime.handed_out.add(store.exact if store else _owner_of(module, key.removeprefix(prefix)), key, copy)


def _owner_of(module: torch.nn.Module, name: str) -> torch.nn.Module:
    """The module whose loading fills a buffer."""
    with contextlib.suppress(AttributeError):  # a hook may have renamed it
        return module.get_submodule(name.rpartition(".")[0])
    return module


def _runtime_of(module: torch.nn.Module) -> Runtime | None:
    """A copy of a prepared model keeps these hooks, and is plain."""
    return next((each._zcore_source.runtime for each in module.parameters() if isinstance(each, PagedTensor)), None)


def _convert_own(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    own = [*private.parameters_of(module), *dict(module.named_buffers(recurse=False))]
    _convert(module, state, prefix, [prefix + name for name in own])


def _convert_all(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    _convert(module, state, prefix, [key for key in state if key.startswith(prefix)])


def _before_load(module: torch.nn.Module, state: Any, prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
    if (runtime := _runtime_of(module)) is None:
        return
    if metadata.get("assign_to_params_buffers"):
        raise ZcoreError("load_state_dict(assign=True) would replace the sharded parameters. Leave assign out.")
    for name, parameter in module.named_parameters(prefix.removesuffix("."), recurse=False):
        if name in state and (store := whole_store(parameter)) is not None:
            runtime.handed_out.forget(store.exact)
    unhooked = [child for child in module.children() if _runtime_of(child) is None]  # as they have no weights
    for owner in (module, *(each for child in unhooked for each in child.modules())):
        runtime.handed_out.forget(owner)
