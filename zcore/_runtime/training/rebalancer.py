"""Moves units between tiers: all of them to a new placement, or one to make room."""

import itertools
from collections.abc import Sequence

import attrs

from zcore._kernel.placement import Stage, UnitPlacement
from zcore._runtime.control.gate import Gate, access
from zcore._runtime.control.observers import Observers
from zcore._runtime.exchange.anticipation import Anticipation
from zcore._runtime.exchange.edits import ShardEditor
from zcore._runtime.exchange.history import History
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.exchange.reduction import Reduction
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.storage.pool import Pool
from zcore._runtime.storage.slots import MemorySlot
from zcore._runtime.storage.snapshot import Snapshot
from zcore._runtime.storage.tiers import Tiers
from zcore._runtime.storage.units import ROLES, Gathering, Inventory, Unit
from zcore._torch.modes import unobserved
from zcore._torch.tensors import storage_id


@attrs.define(eq=False)
class Rebalancer:
    """It also lets go of whole weights, or gathers them, where a placement changes what is kept."""

    _gate: Gate
    _inventory: Inventory
    _tiers: Tiers
    _residency: Residency
    _editor: ShardEditor
    _reduction: Reduction
    _anticipation: Anticipation
    _history: History
    _passes: Passes
    _pool: Pool
    _snapshot: Snapshot
    _stage: Stage
    _observers: Observers

    def adopt(self, placements: Sequence[UnitPlacement]) -> None:
        """Move the units to their new places, making room before filling it. Collective."""
        units, tiers = self._inventory.units, self._tiers
        pairs = list(zip(units, placements, strict=True))
        self._anticipation.stop()
        self._residency.clear()
        if any((u.placement.keep_gathered, u.placement.prefetch) != (p.keep_gathered, p.prefetch) for u, p in pairs):
            self._history.forget()
        for unit, placement in pairs:
            unit.placement, unit.keeps_gradients = placement, placement.keep_gradients
            if unit.gathering is Gathering.KEPT and not placement.keep_gathered:
                unit.gathering = Gathering.ON_DEMAND
                self._let_go(unit)
        for outwards, unit, role in itertools.product((True, False), units, ROLES):
            tier = getattr(unit.placement, role)
            if (tiers.depth(tier) > tiers.depth(unit.tiers[role])) is outwards:
                tiers.move(unit, role, tier)
        for unit in units:
            unit.gathering = Gathering.of(self._stage, unit.placement)
        self._editor.refresh(store for unit in units if unit.gathering is Gathering.KEPT for store in unit.stores)
        self.free_idle_buffers()

    @access("an eviction")
    def evict(self, unit: Unit, role: str, tier: str) -> None:
        """Until the next placement. It concerns this rank alone."""
        self._anticipation.stop()
        with unobserved():
            self._tiers.move(unit, role, tier)
            if role == "weights" and unit.gathering is Gathering.KEPT:
                self._let_go(unit)
            self._observers.tell("evicted", unit.info, role, tier)
        self._pool.empty_out()  # or what has left would only wait there for reuse

    @access("an eviction")
    def stop_keeping_gradients(self, unit: Unit) -> None:
        """Likewise."""
        unit.keeps_gradients = False
        self._reduction.deliver_held(unit)
        self._pool.empty_out()

    def release(self) -> bool:
        """Let go of weights that linger after their use, or else of a save's copies. Returns whether there were any."""
        self._pool.empty_out()
        return self._residency.release(lambda unit: True) or self._snapshot.give_way()

    def stop_overlapping(self) -> bool:
        """Not in the middle of the engine's own work, which may be at those very transfers or gradients."""
        found = not self._gate.is_busy_here() and self._passes.stop_overlapping()
        self._pool.empty_out()
        return found

    def free_idle_buffers(self) -> None:
        self._pool.empty_out()
        self._tiers.free_idle_buffers()

    def _let_go(self, unit: Unit) -> None:
        for store in () if unit.pins else unit.stores:
            slot, whole = store.shard.slot, store.whole
            self._residency.forget(store)
            # A shard that is a view of the whole would keep it alive.
            if isinstance(slot, MemorySlot) and whole is not None and slot.tensor.nbytes < whole.nbytes:
                shared = storage_id(slot.tensor) == storage_id(whole)
                slot.tensor = slot.tensor.clone() if shared else slot.tensor
