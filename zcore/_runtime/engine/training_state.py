"""The `zcore.TrainingState` that a checkpoint format is given."""

import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import attrs
import torch

from zcore._kernel.checkpoints import BackgroundSaver, DividedOptimizer, LocalShard, StoredTensor
from zcore._kernel.errors import ZcoreError
from zcore._kernel.placement import Stage
from zcore._runtime.control.gate import Gate, Phase
from zcore._runtime.control.peers import Facts
from zcore._runtime.exchange.edits import ShardEditor
from zcore._runtime.exchange.history import History
from zcore._runtime.exchange.publication import Publication
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.messages import RELEASED
from zcore._runtime.model.models import PreparedModels
from zcore._runtime.optimizer.binding import Binding
from zcore._runtime.optimizer.joint import DividedUpdater
from zcore._runtime.optimizer.optimizers import Optimizers
from zcore._runtime.storage.factory import StoreFactory
from zcore._runtime.storage.local_shards import local_shard, read_shard
from zcore._runtime.storage.stores import Contents, EarlyStore
from zcore._runtime.storage.units import Inventory, Weight
from zcore._runtime.tensor.backing import Backing
from zcore._runtime.tensor.formats import inner_tensors
from zcore._runtime.tensor.paged import PagedTensor, to_host, weight_of, whole_store
from zcore._runtime.training.handed_out import HandedOut
from zcore._runtime.training.rescaling import Rescaler

_T = TypeVar("_T")
_SCHEDULES = 1  # changes with the meaning of a learned schedule, which is then learned again


@attrs.define(eq=False)
class OwnState:
    """What the engine itself needs in a checkpoint, for a resumed run to go on bit for bit."""

    _inventory: Inventory
    _history: History
    _rescaler: Rescaler
    _stage: Stage
    _size: int
    _placement: str
    _shared_axes: Mapping[str, int]

    def get(self) -> dict[str, Any]:
        state: dict[str, Any] = {"schedules": {self._arrangement(): self._history.state()}}
        if keeping := [unit.index for unit in self._inventory.units if unit.keeps_gradients]:
            backwards = list(self._history.in_a_step.items())
            state["micro-batches"] = {(self._arrangement(), self._placement): (keeping, backwards)}
        scale = self._rescaler.scale
        return state | ({"loss_scale": scale.state()} if scale.enabled else {})

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._rescaler.scale.enabled and "loss_scale" in state:
            self._rescaler.restore(state["loss_scale"])
        if learned := state["schedules"].get(self._arrangement()):  # they fix the order in which gradients are summed
            self._history.restore(**learned)
        if kept := state.get("micro-batches", {}).get((self._arrangement(), self._placement)):  # and so do these
            keeping, self._history.in_a_step = kept[0], dict(kept[1])
            for index in keeping:
                self._inventory.units[index].keeps_gradients = True

    def _arrangement(self) -> int:
        units = [(unit.info.parameters, unit.info.weights) for unit in self._inventory.units]
        return zlib.crc32(repr([_SCHEDULES, int(self._stage), self._size, units, *self._shared_axes.items()]).encode())


@attrs.define(eq=False)
class WeightLoader:
    """Fills prepared parameters from a checkpoint."""

    _editor: ShardEditor
    _residency: Residency
    _stores: StoreFactory
    _handed_out: HandedOut

    def before_load(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            self._editor.before_change(weight.data)
            self._handed_out.accept(weight.data.exact)
        self._residency.clear()

    def load(self, stored: Mapping[Weight, StoredTensor]) -> None:
        with self._editor.editing() as edit:
            for weight, tensor in stored.items():
                if weight.parameter.requires_grad or tensor.was_master:
                    self._stores.ensure_master(weight)
                edit.write(weight.data, read_shard(tensor, weight.data.exact, in_place=True))
                weight.data.forget_edits()
        torch.autograd.graph.increment_version([weight.parameter for weight in stored])


class _Divided:
    """The `zcore.DividedOptimizer` of a binding."""

    def __init__(self, binding: Binding, updater: DividedUpdater) -> None:
        self.divide, self.state_dict, self.begin_load = binding.divide, binding.state_dict, binding.begin_load
        self.owners, self.holds = updater.owners, updater.holds
        self.stand_in, self.finish_load = updater.stand_in, updater.finish_load


@attrs.define(eq=False)
class EngineState:
    """The protocol says what each member means."""

    _gate: Gate
    _sync: Sync
    _publication: Publication
    _backing: Backing
    _models: PreparedModels
    _optimizers: Optimizers
    _loader: WeightLoader
    _own: OwnState
    background: BackgroundSaver
    device: torch.device
    timeout: float

    @property
    def rank(self) -> int:
        return self._sync.rank

    @property
    def size(self) -> int:
        return self._sync.size

    def agree(self, subject: str, facts: Facts = dict, advice: str = "", value: Any = None) -> Any:
        return self._sync.agree(subject, facts, advice, value)

    def all_or_none(self, subject: str) -> AbstractContextManager[None]:
        return self._sync.all_or_none(subject)

    def name_of(self, value: object) -> str | None:
        return None if (weight := self._own_weight(value)) is None else weight.name

    def inner_tensors(self, parameter: torch.Tensor) -> Mapping[str, torch.Tensor] | None:
        return inner_tensors(parameter)

    def shard_of(self, tensor: torch.Tensor) -> LocalShard | None:
        store = whole_store(tensor)
        if store is None or isinstance(store, EarlyStore):
            return None
        return local_shard(store) if cast(PagedTensor, tensor)._zcore_backing is self._backing else None

    def has_values(self, tensor: torch.Tensor) -> bool:
        store = whole_store(tensor)
        return not self._models.is_unfilled(tensor) if store is None else store.contents is not Contents.UNFILLED

    def dtype_of(self, tensor: torch.Tensor) -> torch.dtype:
        return tensor.dtype if (store := whole_store(tensor)) is None else store.exact.dtype

    def on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return to_host(tensor.detach())

    def divided(self, optimizer: torch.optim.Optimizer) -> DividedOptimizer | None:
        if not any([self._own_weight(each) for group in optimizer.param_groups for each in group["params"]]):  # noqa: C419
            return None
        binding = self._optimizers.bind(optimizer)
        return _Divided(binding, binding.updater) if isinstance(binding.updater, DividedUpdater) else None

    def at_rest(self, work: Callable[[], _T]) -> _T:
        return self._gate.run("engine.save", Phase.BUSY, Phase.OPERATION, work)

    def overwrite(self, work: Callable[[], None]) -> None:
        def jointly() -> None:
            with self._sync.change("load", rewrites=True), self._publication.updating("engine.load"):
                work()

        self._gate.run("engine.load", Phase.BUSY, Phase.OPERATION, jointly)

    def before_load(self, parameters: Iterable[torch.Tensor]) -> None:
        self._loader.before_load(filter(None, map(self._own_weight, parameters)))

    def load_weights(self, stored: Mapping[torch.Tensor, StoredTensor]) -> None:
        self._loader.load({weight: each for key, each in stored.items() if (weight := self._own_weight(key))})

    def state_dict(self) -> dict[str, Any]:
        return self._own.get()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._own.restore(state)

    def _own_weight(self, value: object) -> Weight | None:
        weight = weight_of(value)
        if weight is not None:
            if not self._optimizers.owns(weight):
                raise ZcoreError(f"{weight.name} belongs to another engine. Save and load it through that one.")
            if weight.data.shard.gone is RELEASED:
                raise ZcoreError(RELEASED)
        return weight
