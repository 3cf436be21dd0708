"""Shards parameters while a model is being built."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from zcore import _torch_private as private
from zcore._strategies.topology import Mesh
from zcore._tensors.layout import Layout
from zcore._tensors.paged import PagedTensor, page
from zcore._tensors.sharded import ShardedParam
from zcore._tensors.store import Store

if TYPE_CHECKING:
    from zcore._runtime.runtime import Runtime

_ADVICE = "Every rank must build the same model."


def obstacle(parameter: torch.Tensor) -> str | None:
    """Why a parameter cannot be sharded, if it cannot."""
    cls = type(parameter)
    if isinstance(parameter, PagedTensor):
        return None
    if torch.nn.parameter.is_lazy(parameter):
        return "is lazy and has no shape yet. Run one forward pass before prepare"
    if parameter.layout != torch.strided or parameter.is_quantized or parameter.is_nested:
        return "is not a dense tensor. Make it dense, or register it as a buffer"
    if not issubclass(cls, torch.nn.Parameter) or cls.__torch_function__ is not private.no_torch_function:
        return f"is a {cls.__name__}, which has operators of its own. Use a plain Parameter, or a buffer"
    return None


class Initializer:
    """A parameter is sharded when the next one appears, so that the lines that fill it still find plain memory."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self._thread: int | None = None
        self._waiting: list[weakref.ref[torch.nn.Parameter]] = []
        self._count = 0

    @property
    def active(self) -> bool:
        return self._thread == threading.get_ident()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        if self.active:
            yield
            return
        self._runtime.party.check()
        self._thread = threading.get_ident()
        hook = torch.nn.modules.module.register_module_parameter_registration_hook(lambda m, n, p: self.note(p))
        try:
            yield
            self._shard_waiting()
            self._runtime.writer.commit_draft()
            self._runtime.party.agree("the end of engine.init()")
        finally:
            hook.remove()
            self._thread = None
            self._waiting.clear()
            self._runtime.writer.discard_draft()

    def note(self, parameter: torch.nn.Parameter) -> None:
        if self.active and not isinstance(parameter, PagedTensor):
            self._shard_waiting()
            self._waiting.append(weakref.ref(parameter))

    def _shard_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        for reference in waiting:
            parameter = reference()
            if parameter is None or isinstance(parameter, PagedTensor) or obstacle(parameter) or parameter.is_meta:
                continue
            if private.memory_is_shared(parameter):  # it may yet be filled through the other tensor
                self._waiting.append(reference)
            else:
                self._shard(parameter)

    def _shard(self, parameter: torch.nn.Parameter) -> None:
        runtime = self._runtime
        runtime.writer.commit_draft()
        self._count += 1
        name = f"parameter {self._count} of engine.init()"
        with runtime.together("a new parameter", {name: f"{list(parameter.shape)} {parameter.dtype}"}, _ADVICE):
            sharded = ShardedParam(parameter)
            store = self.new_store(name, sharded.data.payload)
            sharded.release()
            page(parameter, store)

    def new_store(self, name: str, values: torch.Tensor) -> Store:
        """Shard rank 0's values over all ranks, on the device where they are. Collective."""
        runtime, layout = self._runtime, Layout.of(values)
        holders = runtime.holders(Mesh([range(runtime.party.size)]))
        shard = runtime.shard_of(runtime.from_rank_zero(layout.flatten(values)), holders)
        store = Store(runtime, name, layout, values.dtype, values.device, holders, runtime.mover.put_early(shard))
        store.prepared = False
        return runtime.shelf.add(store)
