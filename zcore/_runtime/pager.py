"""Makes stores whole when they are read, and lets them go again."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

import attrs
import torch

from zcore import _torch_private as private
from zcore._errors import FORKED, ZcoreError
from zcore._runtime.gate import access, change
from zcore._runtime.units import Unit
from zcore._strategies.sharding import fresh
from zcore._strategies.tiers import HOST, MemorySlot
from zcore._tensors.layout import checksum
from zcore._tensors.store import Source, Store
from zcore._tiers.transfers import Gathered

if TYPE_CHECKING:
    from zcore._runtime.runtime import Runtime

_WINDOW = 2  # residences that stay after their use
_WIDEST = 8  # and when one native call may be reading them all


@attrs.define(eq=False)
class Residence:
    """Stores that came in together and leave together."""

    stores: dict[Store, None]
    handed_out: tuple[int, int] | None = None
    """The moment at which code was given one of them, if no operator has used it since."""


def _moment() -> tuple[int, int]:
    """Changes with each node that autograd makes or runs, so it is constant around one native call."""
    node = private.current_node()
    return private.next_node_number(), -1 if node is None else private.node_number(node)


def _is_its_own_whole(store: Store) -> bool:
    slot = store.cell.slot
    return len(store.holders.row) == 1 and type(slot) is MemorySlot and slot.tensor is store.whole and not store.copies


class Pager:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime, self._links, self._groups = runtime, runtime.party.links, runtime.groups
        self.gate = runtime.gate
        self._window: dict[Residence, None] = {}  # the least recently used first
        self._latest: Residence | None = None
        self._watched: dict[Store, int] = {}

    @access("a read of a weight")
    def read(self, store: Store) -> torch.Tensor:
        return self._read(store)

    def _read(self, store: Store) -> torch.Tensor:
        if self._runtime.handed_out.copies and not self._runtime.passes.running():
            self._runtime.handed_out.check(store.exact)
        if store.unfilled or self._links.inherited or self._groups.aborted:
            self._require_readable(store)
        if store.is_gradient:
            self._runtime.gradients.before_read(store)
        whole = store.whole
        if whole is None:
            whole = self._page_in(store)
        residence = store.residence
        if residence is not None:
            residence.handed_out = None
            if residence is not self._latest:
                self._window[residence] = self._window.pop(residence)
                self._latest = residence
        return whole

    @access("a read of a weight")
    def hand_out(self, store: Store) -> None:
        self._read(store)
        if store.residence is not None:
            store.residence.handed_out = _moment()

    @access("a read of a weight")
    def watch(self, source: Source) -> None:
        """Note values whose address was taken outside a pass, where native code may well write to it."""
        if isinstance(source, Store) and source not in self._watched and not self._runtime.passes.running():
            self._watched[source] = checksum(source.read())
            self.hand_out(source)

    @access("a read of a weight")
    def exact_copy(self, store: Store, device: torch.device | None = None) -> torch.Tensor:
        """A store's values in fresh flat memory, never by way of a lossy strategy."""
        self._runtime.shelf.require_at_rest(f"a read of {store.name}")
        self._runtime.handed_out.check(store.exact)
        self._require_readable(store)
        if store.is_gradient:
            self._runtime.gradients.before_read(store)
        with private.unobserved():
            if store.whole is not None and not (self._runtime.sharding.tolerance and store.prepared):
                return store.whole.to(device or store.device, copy=True)
            flat = torch.empty(store.numel, dtype=store.dtype, device=HOST)
            self._runtime.shelf.fetch([store], [flat])
            return flat.to(device or store.device)

    def copies_stay_paged(self, source: Source, is_free: bool = False) -> bool:
        """Outside a pass, a copy is the user's to keep, so it is a plain tensor.

        So is a copy of a weight that never leaves, unless it `is_free`: it needs no memory of its own.
        """
        if isinstance(source, Store) and (source.unit is None or (self._runtime.settings.stage < 3 and not is_free)):
            return False
        return self._runtime.passes.running()

    def forget(self, store: Store) -> None:
        """Let a store go."""
        if store in self._watched:
            self._check_unwritten(store)
        if store.whole is not None or store.copies:
            store.hide()
        if (residence := store.residence) is not None:
            store.residence = None
            del residence.stores[store]
            if not residence.stores:
                del self._window[residence]

    def clear(self) -> None:
        for residence in list(self._window):
            self._evict(residence)
        self.check_watched()

    def drop(self) -> None:
        """Let go of all that is paged in, whatever state an interrupt has left the records in."""
        window, self._window, self._latest = self._window, {}, None
        stores = [store for residence in window for store in residence.stores]
        for weight in self._runtime.weights:
            for store in filter(None, (weight.data, weight.data.part, weight.data.master, weight.grad)):
                stays = store is weight.data.part and weight.unit.always_whole and store.residence is None
                stores += [] if stays else [store]
        for store in stores:
            store.hide()
            store.residence = None

    def check_watched(self) -> None:
        for store in list(self._watched):
            self._check_unwritten(store)

    @access("an eviction")
    def release(self, chosen: Callable[[Unit], bool]) -> bool:
        """Let go of some units early, unless native code is about to read them. Returns whether there were any."""
        now, before = _moment(), len(self._window)
        for residence in list(self._window):
            unit = next(iter(residence.stores)).unit
            if residence.handed_out != now and unit is not None and chosen(unit):
                self._evict(residence)
        return len(self._window) < before

    @change("engine.gathered")
    def pin(self, units: Sequence[Unit]) -> None:
        for unit in units:
            unit.pins += 1
            for store in unit.stores if unit.pins == 1 and not unit.always_whole else ():
                self.forget(store)

    @access("engine.gathered")
    def unpin(self, units: Sequence[Unit]) -> None:
        for unit in units:
            unit.pins -= 1
            for store in () if unit.pins or unit.always_whole else unit.stores:
                self.forget(store)

    def refresh(self, stores: Iterable[Store]) -> None:
        """After shards have changed: gather the stores that are always whole, and forget the rest. Collective."""
        by_unit: dict[Unit, list[Store]] = {}
        for changed_store in dict.fromkeys(stores):
            if (store := changed_store.part) is not changed_store:
                self.forget(changed_store)
            if store.unit is None or not store.unit.always_whole:
                self.forget(store)
            elif not _is_its_own_whole(store):
                by_unit.setdefault(store.unit, []).append(store)
        runtime, earlier = self._runtime, None
        for holders in dict.fromkeys(stores[0].holders for stores in by_unit.values()):
            runtime.sharding.written(holders.group)
        for unit, changed in by_unit.items():
            gathered = runtime.transfers.start_gather(changed, runtime.allocator(unit))
            if earlier:
                self._keep_whole(*earlier)
            earlier = changed, gathered
        if earlier:
            self._keep_whole(*earlier)

    def _require_readable(self, store: Store) -> None:
        store.require_filled()
        if self._links.inherited:  # what is resident may be memory that the parent goes on changing
            raise ZcoreError(FORKED)
        if self._groups.aborted:
            self._runtime.shelf.require_whole()
            if store.unit is None or not store.unit.always_whole:  # its gather may be one that was given up
                self.forget(store)

    def _keep_whole(self, stores: Sequence[Store], gathered: Gathered) -> None:
        for store, whole in zip(stores, gathered(), strict=True):
            slot = store.cell.slot
            self.forget(store)
            store.show(whole)
            # The shard becomes a view of the whole, so that it costs no memory of its own.
            mine = whole[store.held_by(store.holders.index)]
            if isinstance(slot, MemorySlot) and slot.tensor.device == whole.device and len(mine) == len(slot.tensor):
                if self._runtime.sharding.tolerance:
                    mine.copy_(slot.tensor)
                if mine.data_ptr() != slot.tensor.data_ptr():
                    slot.tensor = mine

    def _page_in(self, store: Store) -> torch.Tensor:
        runtime, unit = self._runtime, store.unit
        store.cell.open()
        stores = [] if unit is None else unit.stores
        current = runtime.passes.current() if store in stores else None
        stores = [store] if current is None else stores
        self._make_room()
        with private.unobserved():
            wholes = current.take(unit) if unit is not None and current is not None else None
            if wholes is None:
                empty = fresh if unit is None else runtime.allocator(unit)
                wholes = [empty(each.numel, each.dtype, HOST) for each in stores]
                runtime.shelf.fetch(stores, wholes)
                wholes = [whole.to(store.device) for whole in wholes]
        residence = None if unit is not None and unit.pins and store.part is store else Residence({})
        for each, whole in zip(stores, wholes, strict=True):
            if each.whole is None:  # one that is already here may have had its address taken
                each.show(whole)
                each.residence = residence
                if residence is not None:
                    residence.stores[each] = None
        if residence is not None and residence.stores:
            self._window[residence] = None
        assert store.whole is not None
        return store.whole

    def _make_room(self) -> None:
        if len(self._window) >= _WINDOW:
            now = _moment()
            for residence in list(self._window)[: 1 - _WINDOW]:
                if residence.handed_out != now or len(self._window) >= _WIDEST:
                    self._evict(residence)

    def _evict(self, residence: Residence) -> None:
        for store in list(residence.stores):
            self.forget(store)

    def _check_unwritten(self, store: Store) -> None:
        before = self._watched.pop(store)
        if store.whole is not None and checksum(store.whole) != before:
            raise ZcoreError(
                f"{store.name} was changed through its raw pointer, which cannot reach the other ranks. "
                'Write to it with copy_(). For an optimizer with native code, set zcore_update = "elementwise".'
            )
