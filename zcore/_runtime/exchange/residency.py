"""Keeps track of which stores are whole on this rank, and lets them go again.

Note: exposed memory
Native code reads a weight through a pointer, so no operator tells the engine that it is in use. A store is therefore
*exposed* when its pointer may have been taken, and is not evicted until autograd has moved on to another node.
"""

from collections.abc import Callable, Sequence

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.limits import LIMITS
from zcore._runtime.control.gate import Gate, access, mutation
from zcore._runtime.storage.stores import Store
from zcore._runtime.storage.units import Inventory, Unit, unit_of
from zcore._torch.autograd import current_node, next_node_number, node_number
from zcore._torch.layout import checksum

_WIDEST = 8  # residences that may stay while one native call may be reading them all


@attrs.define(eq=False)
class _Residence:
    """Stores that came in together and leave together."""

    stores: dict[Store, None]
    exposed_at: tuple[int, int] | None = None
    """The moment at which one of them was exposed, if no operator has used it since."""


def _moment() -> tuple[int, int]:
    """Changes with each node that autograd makes or runs, so it is constant around one native call."""
    node = current_node()
    return next_node_number(), -1 if node is None else node_number(node)


class Residency:
    """A window of the last few units to be used. Units that stay whole, or are pinned, are outside it."""

    def __init__(self, gate: Gate, inventory: Inventory) -> None:
        self._gate, self._inventory = gate, inventory
        self._window: dict[_Residence, None] = {}  # the least recently used first
        self._residences: dict[Store, _Residence] = {}
        self._latest: _Residence | None = None
        self._watched: dict[Store, int] = {}  # each with its checksum

    def make_room(self) -> None:
        """For one more residence."""
        if len(self._window) >= LIMITS.resident_units:
            now = _moment()
            for residence in list(self._window)[: 1 - LIMITS.resident_units]:
                if residence.exposed_at != now or len(self._window) >= _WIDEST:
                    self._evict(residence)

    def admit(self, stores: Sequence[Store], wholes: Sequence[torch.Tensor], pinned: bool) -> None:
        residence = _Residence({})
        for store, whole in zip(stores, wholes, strict=True):
            if store.whole is None:  # one that is already here may have had its address taken
                store.show(whole)
                if not pinned:
                    self._residences[store], residence.stores[store] = residence, None
        if residence.stores:
            self._window[residence] = None

    def touch(self, store: Store) -> None:
        """An operator is about to use it."""
        residence = self._residences.get(store)
        if residence is not None:
            residence.exposed_at = None
            if residence is not self._latest:
                self._window[residence] = self._window.pop(residence)
                self._latest = residence

    def expose(self, store: Store) -> None:
        if (residence := self._residences.get(store)) is not None:
            residence.exposed_at = _moment()

    def is_in_window(self, store: Store) -> bool:
        return store in self._residences

    def watch(self, store: Store) -> None:
        """Note a resident store's values, so that a write through its pointer is noticed."""
        if store not in self._watched and store.whole is not None:
            self._watched[store] = checksum(store.whole)

    def check_watched(self) -> None:
        for store in list(self._watched):
            self._check_unwritten(store)

    def forget(self, store: Store) -> None:
        """Let a store go."""
        if store in self._watched:
            self._check_unwritten(store)
        if store.whole is not None or store.copies:
            store.hide()
        if (residence := self._residences.pop(store, None)) is not None:
            del residence.stores[store]
            if not residence.stores:
                del self._window[residence]

    def clear(self) -> None:
        """Empty the window."""
        for residence in list(self._window):
            self._evict(residence)
        self.check_watched()

    @access("an eviction")
    def release(self, chosen: Callable[[Unit], bool]) -> bool:
        """Let go of some units early, unless they are exposed. Returns whether there were any."""
        now, before = _moment(), len(self._window)
        for residence in list(self._window):
            unit = unit_of(next(iter(residence.stores)))
            if residence.exposed_at != now and unit is not None and chosen(unit):
                self._evict(residence)
        return len(self._window) < before

    @mutation("engine.gathered")
    def pin(self, units: Sequence[Unit]) -> None:
        for unit in units:
            self.pin_one(unit)

    def pin_one(self, unit: Unit) -> None:
        """For the engine's own work, which is inside the gate."""
        unit.pins += 1
        for store in unit.stores if unit.pins == 1 and not unit.stays_whole else ():
            self.forget(store)

    @access("engine.gathered")
    def unpin(self, units: Sequence[Unit]) -> None:
        for unit in units:
            unit.pins -= 1
            for store in () if unit.pins or unit.stays_whole else unit.stores:
                self.forget(store)

    def recover(self) -> None:
        """Let go of all that is paged in, whatever state an interrupt has left the records in."""
        stores = [*self._residences, *(store for residence in self._window for store in residence.stores)]
        self._window, self._residences, self._latest = {}, {}, None
        for weight in self._inventory.weights:
            kept = weight.data.part if weight.unit.stays_whole else None
            stores += [
                each for each in (weight.data.part, *weight.data.family, weight.grad) if each and each is not kept
            ]
        for store in stores:
            store.hide()

    def _evict(self, residence: _Residence) -> None:
        for store in list(residence.stores):
            self.forget(store)

    def _check_unwritten(self, store: Store) -> None:
        before = self._watched.pop(store)
        if store.whole is not None and checksum(store.whole) != before:
            raise ZcoreError(
                f"{store.name} was changed through its raw pointer, which cannot reach the other ranks. "
                'Write to it with copy_(). For an optimizer with native code, set zcore_update = "elementwise".'
            )
