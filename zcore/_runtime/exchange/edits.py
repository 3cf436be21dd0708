"""The one way in which shards are replaced. It keeps masters, working copies and whole tensors in step with them."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import attrs
import torch

from zcore._kernel.sharding import ShardingStrategy
from zcore._runtime.exchange.gathers import Gathered, Gathers
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.storage.slots import MemorySlot, factor_key
from zcore._runtime.storage.snapshot import Snapshot
from zcore._runtime.storage.sources import Source
from zcore._runtime.storage.stores import Contents, GradientStore, Store
from zcore._runtime.storage.units import Unit, UnitStore, unit_of


class Edit:
    """The stores that one joint change has touched."""

    def __init__(self, residency: Residency) -> None:
        self._residency = residency
        self.stale: list[Store] = []

    def write(self, store: Store, shard: torch.Tensor, whole: torch.Tensor | None = None) -> None:
        """Replace this rank's shard, and that of its master or working copy. Giving `whole` too saves a gather."""
        store.mark(Contents.VALUES)
        if isinstance(store, GradientStore):
            store.note_write()
        for each in store.family:
            each.shard.write(shard)
            if whole is None:
                self.stale.append(each)
            else:
                self._overwrite_resident(each, whole)

    def written(self, store: Store) -> None:
        """Other code has done what `write` does, as an offload does through its slots."""
        self.stale += store.family

    def _overwrite_resident(self, store: Store, whole: torch.Tensor) -> None:
        part, unit = store.part, unit_of(store)
        if part is not store:
            self._residency.forget(store)
        if part.whole is not None and unit is not None and (unit.stays_whole or unit.pins):
            part.whole.copy_(whole[store.mesh.own_part(store.numel)])
        else:
            self._residency.forget(part)


@attrs.define(eq=False)
class ShardEditor:
    """Call `before_change`, or its two halves, on what will change, and then edit inside `Sync.change`."""

    _residency: Residency
    _gathers: Gathers
    _sharding: ShardingStrategy
    _snapshot: Snapshot

    def before_change(self, source: Source) -> None:
        self.keep_copies(source)
        if isinstance(source, Store):
            self.keep_for_a_save([source])

    def keep_for_a_save(self, stores: Iterable[Store]) -> None:
        """See the note on snapshots."""
        if self._snapshot.is_open:
            self._snapshot.protect([each.shard for store in stores for each in store.family])

    def keep_copies(self, source: Source) -> None:
        """Give copies of a source values of their own. This may page it in, so it comes before the meeting."""
        if isinstance(source, Store):
            source.shard.open()  # it may have been released
            for each in source.family:
                each.keep_copies()
        else:
            source.make_real()
            source.keep_copies()

    @contextlib.contextmanager
    def editing(self) -> Iterator[Edit]:
        """At the end, nothing that is resident has the old values. Collective."""
        edit = Edit(self._residency)
        yield edit
        self.refresh(edit.stale)

    def scale(self, gradients: Iterable[GradientStore], factor: float | torch.Tensor) -> None:
        """Multiply them, with no pass over memory."""
        products: dict[object, tuple[object, float | torch.Tensor]] = {}  # it keeps each old one, and so its id
        for store in gradients:
            self._residency.forget(store)
            if (key := factor_key(old := store.shard.factor)) not in products:
                products[key] = old, factor * old
            store.shard.factor = products[key][1]

    def refresh(self, stores: Iterable[Store]) -> None:
        """Gather those whose units stay whole, each unit while the last is still arriving. Let the others go."""
        by_unit: dict[Unit, list[UnitStore]] = {}
        for store in dict.fromkeys(stores):
            part = store.part
            if part is not store:
                self._residency.forget(store)
            if not (isinstance(part, UnitStore) and part.unit.stays_whole):
                self._residency.forget(part)
            elif not _is_its_own_whole(part):
                by_unit.setdefault(part.unit, []).append(part)
            elif part.shard.pending is not None:
                part.withhold()
        for mesh in dict.fromkeys(unit.mesh.part for unit in by_unit):
            self._sharding.written(mesh.group)
        earlier = None
        for changed in by_unit.values():
            gathered = self._gathers.start(changed)
            if earlier:
                self._keep_whole(*earlier)
            earlier = changed, gathered
        if earlier:
            self._keep_whole(*earlier)

    def _keep_whole(self, stores: Sequence[Store], gathered: Gathered) -> None:
        for store, whole in zip(stores, gathered(), strict=True):
            slot = store.shard.slot
            self._residency.forget(store)
            store.show(whole)
            # The shard becomes a view of the whole, so that it costs no memory of its own.
            mine = whole[store.span]
            if isinstance(slot, MemorySlot) and slot.tensor.device == whole.device and len(mine) == len(slot.tensor):
                if self._sharding.tolerance:
                    mine.copy_(slot.tensor)
                if mine.data_ptr() != slot.tensor.data_ptr():
                    slot.tensor = mine


def _is_its_own_whole(store: Store) -> bool:
    slot = store.shard.slot
    return len(store.mesh.row) == 1 and type(slot) is MemorySlot and slot.tensor is store.whole and not store.copies
