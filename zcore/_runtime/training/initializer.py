"""`engine.init()`: shards parameters while a model is being built."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.sharded import ShardedParam
from zcore._runtime.control.gate import Gate, access
from zcore._runtime.control.health import Health
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.libraries import may_quantize, missing_plugin, weight_format
from zcore._runtime.messages import SAME_MODEL
from zcore._runtime.storage.factory import StoreFactory
from zcore._runtime.storage.stores import EarlyStore
from zcore._runtime.tensor.backing import Backing
from zcore._runtime.tensor.formats import inner_tensors, tensors_behind
from zcore._runtime.tensor.paged import PagedTensor, page, unpage, whole_store
from zcore._runtime.training.writer import Writer
from zcore._torch.instances import wraps_tensors
from zcore._torch.tensors import memory_is_shared, no_torch_function

_QUANTIZED_BUT_TRAINED = (
    "is quantized, so it cannot be trained. Freeze it with requires_grad_(False), and add an adapter"
)


def obstacle_to_sharding(parameter: torch.Tensor) -> str | None:
    """Why a parameter cannot be sharded, if it cannot."""
    cls = type(parameter)
    if inner_tensors(parameter) is not None:
        return _QUANTIZED_BUT_TRAINED if parameter.requires_grad else None
    if isinstance(parameter, PagedTensor):
        return None
    if torch.nn.parameter.is_lazy(parameter):
        return "is lazy and has no shape yet. Run one forward pass before prepare"
    if parameter.layout != torch.strided or parameter.is_quantized or parameter.is_nested:
        return "is not a dense tensor. Make it dense, or register it as a buffer"
    if home := missing_plugin("weights", parameter):
        return f"is a {cls.__name__}, which no installed plugin knows. Install {home}"
    is_ordinary = issubclass(cls, torch.nn.Parameter) and cls.__torch_function__ is no_torch_function
    if not is_ordinary or weight_format(parameter) is not None:
        return (
            f"is a {cls.__name__}, which has operators of its own. Use a plain Parameter, or a buffer. If it is frozen "
            "and made of plain tensors, name those in a zcore.WeightFormat, for the hook zcore_weights"
        )
    return None


def is_early(parameter: torch.Tensor) -> bool:
    """Whether `engine.init()` has sharded it, and no prepare has taken it."""
    return isinstance(whole_store(parameter), EarlyStore)


def make_whole(parameter: torch.Tensor) -> None:
    """Turn an early parameter back into a plain one, in place. One rank alone may do so."""
    if isinstance(parameter, PagedTensor) and is_early(parameter):
        unpage(parameter)


class _Waiting(NamedTuple):
    """A parameter that has been made, and the module that it was given to."""

    parameter: Callable[[], torch.nn.Parameter | None]
    module: weakref.ref[torch.nn.Module] | None


class Initializer:
    """A parameter is sharded when the next one appears, so that the lines that fill it still find plain memory."""

    def __init__(self, gate: Gate, health: Health, sync: Sync, writer: Writer, stores: StoreFactory) -> None:
        self._gate, self._health, self._sync, self._writer, self._stores = gate, health, sync, writer, stores
        self._waiting: list[_Waiting] = []
        self._count = 0

    @contextlib.contextmanager
    def building(self, backing: Backing) -> Iterator[None]:
        if self._is_building():
            yield
            return
        self._health.check()
        register = torch.nn.modules.module.register_module_parameter_registration_hook
        try:  # with no `finally`, whose own lines an interrupt could skip
            self._writer.building_thread = threading.get_ident()
            with register(lambda module, name, parameter: self.note(parameter, backing, module)):
                yield
                self._shard_waiting(backing)
                self._commit_and_meet()
            self._stop_building()
        except BaseException as error:
            if self._health.survives(error):  # a finished model's last write may still be a draft
                with contextlib.suppress(ZcoreError):  # the engine has stopped
                    self._writer.commit_draft()
            self._stop_building()
            raise

    def note(self, parameter: torch.nn.Parameter, backing: Backing, module: torch.nn.Module | None = None) -> None:
        """A parameter has been made."""
        if self._is_building() and not isinstance(parameter, PagedTensor):
            self._shard_waiting(backing, sparing=module if module is not None and may_quantize(module) else None)
            # `Module.to` swaps a wrapper's contents, which torch refuses if it has a weak reference.
            reference = (lambda: parameter) if wraps_tensors(parameter) else weakref.ref(parameter)
            self._waiting.append(_Waiting(reference, None if module is None else weakref.ref(module)))

    @access("engine.init()")
    def _commit_and_meet(self) -> None:
        self._writer.commit_draft()
        self._sync.agree("the end of engine.init()")

    def _stop_building(self) -> None:
        self._writer.building_thread = None
        self._waiting.clear()
        self._writer.discard_draft()

    def _is_building(self) -> bool:
        return self._writer.building_thread == threading.get_ident()

    def _shard_waiting(self, backing: Backing, sparing: torch.nn.Module | None = None) -> None:
        """`sparing` is a layer that may yet make a quantized weight out of the memory of its ordinary one."""
        waiting, self._waiting = self._waiting, []
        for each in waiting:
            parameter = each.parameter()
            if parameter is None or isinstance(parameter, PagedTensor):
                continue
            # A loader may freeze a quantized weight only later.
            if obstacle_to_sharding(parameter) not in (None, _QUANTIZED_BUT_TRAINED) or parameter.is_meta:
                continue
            module = None if each.module is None else each.module()
            if (form := weight_format(parameter)) is not None:
                if module is not None:
                    form.adapt(module, parameter, parameter.device)
                # A loader quantizes on the device, which may not hold even its shards.
                for tensor in tensors_behind(parameter).values():
                    self._shard(tensor, backing, on_the_host=True)
            elif (sparing is not None and module is sparing) or memory_is_shared(parameter):
                self._waiting.append(each)  # shared memory may yet be filled through the other tensor
            else:
                self._shard(parameter, backing)

    @access("engine.init()")
    def _shard(self, parameter: Any, backing: Backing, on_the_host: bool = False) -> None:
        if isinstance(parameter, PagedTensor):  # it is tied
            return
        self._writer.commit_draft()
        self._count += 1
        name = f"parameter {self._count} of engine.init()"
        with self._sync.change("a new parameter", {name: f"{list(parameter.shape)} {parameter.dtype}"}, SAME_MODEL):
            sharded = ShardedParam(parameter)
            store = self._stores.early(name, sharded.data.payload, on_the_host)
            sharded.release()
            page(parameter, store, backing)
