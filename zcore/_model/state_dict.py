"""Makes `state_dict()` give plain, whole host tensors. One rank alone may ask."""

from collections.abc import Iterable
from typing import Any

import torch

from zcore._errors import ZcoreError
from zcore._model.budget import budget_name
from zcore._sizes import format_size
from zcore._tensors.paged import PagedTensor, plain, whole_store
from zcore._tensors.store import Store

_HOST = torch.device("cpu")


def hook(module: torch.nn.Module, is_root: bool) -> None:
    module.register_state_dict_post_hook(_convert if is_root else _convert_if_outermost)
    module.register_load_state_dict_pre_hook(_refuse_assign)


class HostCopies:
    """Copies tensors to the host, each once, so that tied weights stay tied."""

    def __init__(self, tensors: Iterable[object]) -> None:
        self._copies: dict[Store, torch.Tensor] = {}
        stores = {store.exact for store in map(whole_store, tensors) if store is not None}
        if stores:
            runtime = next(iter(stores)).runtime
            host, size = runtime.tiers["host"], sum(store.numel * store.dtype.itemsize for store in stores)
            if size > host.capacity:
                raise ZcoreError(
                    f"state_dict() needs {format_size(size)} on this rank, which is beyond "
                    f"{budget_name(runtime, host)}={format_size(host.capacity)}. "
                    "Raise it, or ask each submodule for its state_dict() in turn."
                )

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        store = whole_store(tensor)
        if store is None:
            return (plain(tensor) if isinstance(tensor, PagedTensor) else tensor).to(_HOST)
        if store not in self._copies:
            self._copies[store] = store.runtime.pager.exact_copy(store.exact, _HOST)
        return store.layout.view(self._copies[store]).detach()


def _convert(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    # With keep_vars=True the entries are the parameters themselves, and stay so.
    entries = {
        key: value
        for key, value in state.items()
        if key.startswith(prefix) and isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)
    }
    if any(isinstance(value, PagedTensor) for value in entries.values()):
        to_host = HostCopies(entries.values())
        state.update({key: to_host(value) for key, value in entries.items()})


def _convert_if_outermost(module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    if not prefix:
        _convert(module, state, prefix, metadata)


def _refuse_assign(module: torch.nn.Module, state: object, prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
    if metadata.get("assign_to_params_buffers") and any(isinstance(p, PagedTensor) for p in module.parameters()):
        raise ZcoreError("load_state_dict(assign=True) would replace the sharded parameters. Leave assign out.")
