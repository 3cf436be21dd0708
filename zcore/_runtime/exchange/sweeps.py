"""Gathers for code that reads all weights in turn outside a pass, as a moving average or a state dict does.

Note: sweeps
No schedule can be guessed for such code, so the ranks meet for each unit. Only a read of a unit's first missing weight
asks for that, since a sweep enters each unit there, and a lone read elsewhere is cheaper by the served path. A rank
that the others do not join goes back to the served path, and asks no more until all have met again.
"""

import contextlib
from collections.abc import Sequence

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.gate import Gate, access
from zcore._runtime.control.meetings import Kind, Request
from zcore._runtime.control.peers import Peers
from zcore._runtime.exchange.gathers import Gathers
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.storage.stores import Contents, Store
from zcore._runtime.storage.units import Inventory, MasterStore, Unit, WeightStore

_PATIENCE = 1.0  # seconds


@attrs.define(eq=False)
class Sweeps:
    """Whatever it does not bring in, the pager then fetches."""

    _gate: Gate
    _peers: Peers
    _sync: Sync
    _inventory: Inventory
    _passes: Passes
    _residency: Residency
    _gathers: Gathers
    _left_alone_at: int | None = attrs.field(default=None, init=False)
    """The number of the last meeting of all ranks before that happened."""

    @access("a read of a weight")
    def offer(self, store: object, exact: bool = False) -> None:
        """The user's code is about to read a store that is not resident. If `exact`, it wants masters."""
        weight_store = store.working() if isinstance(store, MasterStore) else store
        if not isinstance(weight_store, WeightStore) or not self._may_meet():
            return
        unit = weight_store.unit
        exact = exact or store is not weight_store or any(weight.shows_master for weight in unit.weights)
        stores = _stores_of(unit, exact)
        is_first = store is next((each for each in stores if each.whole is None), None)
        subject = f"the {'masters' if exact else 'weights'} of unit {unit.index}"
        if is_first and self._suits(unit, stores) and self.meet(Kind.SWEEP, subject, [unit.index, exact]):
            self._residency.make_room()
            self._residency.admit(stores, self._gather(unit, stores), pinned=False)

    def help_with(self, index: int, exact: bool) -> None:
        unit = self._inventory.units[index]
        self._gather(unit, _stores_of(unit, exact))

    def _may_meet(self) -> bool:
        peers, passes = self._peers, self._passes
        is_well = not (peers.health.failure or peers.health.closed or peers.rpc.inherited)
        return is_well and self._left_alone_at != peers.number and passes.leads() and not passes.running()

    def _suits(self, unit: Unit, stores: Sequence[Store]) -> bool:
        if len(unit.mesh.row) == 1 or unit.mesh.part is not unit.mesh or unit.pins:
            return False
        if any(store.shard.slot is None or store.contents is Contents.UNFILLED for store in stores):
            return False
        # A unit that is not prefetched is short of room, and its masters take twice what its weights do.
        return unit.placement.prefetch or stores == unit.stores

    def meet(self, kind: Kind, subject: str, value: Sequence[object]) -> bool:
        """Whether all ranks are about to issue a collective for a read outside any pass. Helpers get `value`."""
        if not self._may_meet():
            return False
        request = Request(kind=kind, subject=subject, value=value, patience=_PATIENCE)
        with contextlib.suppress(ZcoreError):  # a stopped engine can still be read, for as long as the ranks live
            if self._sync.try_meet(request):
                return True
        self._left_alone_at = self._peers.number
        return False

    def _gather(self, unit: Unit, stores: Sequence[Store]) -> list[torch.Tensor]:
        with self._peers.health.joint_work(f"the weights of {unit.name}", transient=True):
            return self._gathers.start_for(unit, stores)()


def _stores_of(unit: Unit, exact: bool) -> list[Store]:
    return [weight.data.exact if exact else weight.data for weight in unit.weights]
