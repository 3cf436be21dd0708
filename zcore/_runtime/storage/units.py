"""Weights, and the units that they travel in."""

import enum
import itertools
import weakref
from collections.abc import Callable, Collection, Sequence

import torch

from zcore._kernel.placement import Stage, UnitInfo, UnitPlacement
from zcore._kernel.sharding import Allocator, fresh
from zcore._runtime.storage.meshes import LocalMesh
from zcore._runtime.storage.pool import Pool
from zcore._runtime.storage.slots import ShardSlot
from zcore._runtime.storage.sources import Source
from zcore._runtime.storage.stores import Contents, GradientStore, Store
from zcore._runtime.storage.wrapping import NO_STATE
from zcore._torch.layout import Layout

ROLES = ("weights", "gradients", "optimizer")
"""What a shard is for. A placement chooses a tier for each role of each unit."""


class Gathering(enum.Enum):
    """When a unit's weights are whole."""

    ON_DEMAND = enum.auto()
    KEPT = enum.auto()  # for as long as the placement says so, and nothing evicts them
    ALWAYS = enum.auto()  # the stage does not shard weights

    @staticmethod
    def of(stage: Stage, placement: UnitPlacement) -> "Gathering":
        if not stage.shards_weights:
            return Gathering.ALWAYS
        return Gathering.KEPT if placement.keep_gathered else Gathering.ON_DEMAND


class UnitStore(Store):
    """A store that is gathered with the rest of its unit."""

    unit: "Unit"


class PartStore(UnitStore):
    """A run of one dimension of a weight. It shows the weight's own shards, on the ranks that hold that run."""

    def __init__(self, weight: Store, dim: int) -> None:
        shape = list(weight.layout.shape)
        shape[dim] //= weight.mesh.parts
        layout = Layout(torch.Size(shape), weight.layout.strides)
        super().__init__(weight.name, layout, weight.dtype, weight.device, weight.mesh.part, weight.shard)
        self.key = weight.key  # which stays the weight's to drop


class WeightStore(UnitStore):
    """The working values of a weight: those that the model computes with."""

    master: "MasterStore | None" = None
    cut_dim: int | None = None
    """The dimension that a topology cuts into parts. It is the outermost in memory."""
    _part: PartStore | None = None

    @property
    def exact(self) -> Store:
        return self.master or self

    @property
    def part(self) -> UnitStore:
        """What this rank gathers. That is the store itself, unless a topology gives the rank a slice, as of experts."""
        return self._part or self

    @property
    def family(self) -> Sequence[Store]:
        return (self,) if self.master is None else (self, self.master)

    def join(self, unit: "Unit") -> None:
        """Call it once the store has its key."""
        if self._part is None and self.cut_dim is not None:
            self._part = PartStore(self, self.cut_dim)
        self.unit = self.part.unit = unit

    def keep_copies(self) -> None:
        super().keep_copies()
        if self._part is not None:
            self._part.keep_copies()

    def forget_edits(self) -> None:
        if self.master is not None:
            self.master.unedited = None


class MasterStore(Store):
    """The fp32 values of a low-precision weight, which the optimizer updates."""

    working: Callable[[], WeightStore | None]
    """A weak reference, since the weight has a strong one to this."""
    unedited: ShardSlot | None = None
    """Its shard as the last step left it, once the user has edited it."""

    @property
    def family(self) -> Sequence[Store]:
        working = self.working()
        return (self,) if working is None else (self, working)


class Weight:
    """A prepared parameter. Unlike a tensor's, its `data` and `grad` are stores.

    Its gradient passes through three fields. It is `unreduced` while it is whole and this rank's alone. It is `pending`
    once some of it has been reduced. It is `grad` once the ranks have met and know that no more is on its way.
    """

    def __init__(self, parameter: torch.Tensor, data: WeightStore, index: int, exact_dtype: torch.dtype) -> None:
        self.parameter, self.data, self.unit, self.name = parameter, data, data.unit, data.name
        self.index = index
        """Among the engine's weights, and the same on all ranks."""
        self.bit = 1 << len(self.unit.weights)
        """Stands for it among its unit's."""
        self.exact_dtype = exact_dtype
        """Of its master, its gradient and its optimizer state."""
        self.states = NO_STATE
        self.shows_master = False
        """Under "bf16-mixed" the parameter is its fp32 master, and only casts of it use `data`."""
        self.axis: str | None = None
        """The axis along which modules see it divided."""
        self.unreduced: torch.Tensor | None = None
        self.rows: torch.Tensor | None = None
        """A sparse term that has yet to be added to `unreduced`."""
        self.pending: GradientStore | None = None
        self.grad: GradientStore | None = None
        self.grad_tensor: torch.Tensor | None = None
        """What the user sees of `grad`."""
        self.finite: dict[torch.device, torch.Tensor] = {}
        """Under fp16: whether this rank's shard of `grad` has passed every check for overflow on each device."""
        self.owner: int | None = None
        """The place in its mesh's row that keeps its state, for every optimizer that works tensor by tensor."""
        self.spoiled = False
        """Whether an interrupt has left its gradient neither as it was nor as it should be."""
        self._no_swapping = weakref.ref(parameter)  # torch.utils.swap_tensors refuses a tensor that has one

    @property
    def has_parts(self) -> bool:
        return self.data.part is not self.data

    def replace_data(self, data: WeightStore) -> None:
        self.data = data
        self.unit.stores = [weight.data.part for weight in self.unit.weights]

    def has_spoiled_gradient(self) -> bool:
        return self.spoiled and not (self.grad is not None and self.grad.contents is Contents.ZEROED)

    def drop_memory(self) -> None:
        """Of all but its shards."""
        for store in (self.data.part, *self.data.family):
            store.hide()
        self.data.forget_edits()
        self.unreduced = self.rows = self.pending = self.grad = self.grad_tensor = None


class Unit:
    """Weights that are gathered, reduced and placed together."""

    def __init__(self, index: int, info: UnitInfo, mesh: LocalMesh, placement: UnitPlacement, stage: Stage) -> None:
        self.index, self.info, self.mesh, self.placement = index, info, mesh, placement
        self.gathering = Gathering.of(stage, placement)
        self.weights: list[Weight] = []
        self.stores: list[UnitStore] = []
        """What is gathered: one for each weight. The list is replaced, and never changed."""
        self.pins = 0
        """The open `engine.gathered` blocks that cover it, and its private weights."""
        self.keeps_gradients = placement.keep_gradients
        """As the placement says, until this rank needs their room."""
        self.is_updated_late = False
        """Whether the ranks have updated it in the background since they last gathered it."""
        self.tiers: dict[str, str] = {role: getattr(placement, role) for role in ROLES}
        """Where its shards are on this rank. An eviction makes that differ from the placement, which all share."""
        self.shards: dict[str, weakref.WeakSet[ShardSlot]] = {role: weakref.WeakSet() for role in ROLES}

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def stays_whole(self) -> bool:
        return self.gathering is not Gathering.ON_DEMAND

    def allocator(self, pool: Pool) -> Allocator:
        """A unit that is not prefetched is short of room, so its buffers are not kept."""
        return pool.empty if self.placement.prefetch else fresh


class Inventory:
    """An engine's units and weights, in the order that all ranks share."""

    def __init__(self) -> None:
        self.units: list[Unit] = []
        self.weights: list[Weight] = []
        self._ever: weakref.WeakSet[Unit] = weakref.WeakSet()
        self._numbers = itertools.count()  # a release frees none of them

    def add_unit(self, unit: Unit) -> None:
        self.units.append(unit)
        self._ever.add(unit)

    def add_weight(self, parameter: torch.Tensor, data: WeightStore, exact_dtype: torch.dtype) -> Weight:
        weight = Weight(parameter, data, next(self._numbers), exact_dtype)
        weight.unit.weights.append(weight)
        weight.unit.stores = [*weight.unit.stores, data.part]
        self.weights.append(weight)
        return weight

    def holder_of(self, shard: ShardSlot) -> Unit | None:
        """The unit in whose tiers a shard is."""
        return next((unit for unit in self.units if any(shard in each for each in unit.shards.values())), None)

    def owns(self, unit: Unit) -> bool:
        """Whether a unit is this engine's, or was before its release."""
        return unit in self._ever

    def remove(self, units: Collection[Unit]) -> None:
        self.units[:] = [unit for unit in self.units if unit not in units]
        self.weights[:] = [weight for weight in self.weights if weight.unit not in units]
        for index, unit in enumerate(self.units):
            unit.index = index


def unit_of(source: Source) -> Unit | None:
    return source.unit if isinstance(source, UnitStore) else None
