"""Makes a store whole when it is read: from the open pass's schedule or a sweep, and else by the served path."""

import contextlib
from collections.abc import Iterator, Sequence

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.sharding import fresh
from zcore._kernel.tiers import HOST
from zcore._runtime.control.gate import Gate, Phase, access
from zcore._runtime.control.groups import ProcessGroups
from zcore._runtime.control.peers import Peers
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.exchange.publication import Publication
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.exchange.served import ServedPath
from zcore._runtime.exchange.sweeps import Sweeps
from zcore._runtime.messages import FORKED
from zcore._runtime.storage.pool import Pool
from zcore._runtime.storage.sources import Source
from zcore._runtime.storage.stores import Contents, EarlyStore, GradientStore, Store
from zcore._runtime.storage.units import Inventory, Unit, unit_of
from zcore._runtime.training.gradients import Gradients, require_unspoiled
from zcore._runtime.training.handed_out import HandedOut
from zcore._torch.modes import unobserved


@attrs.define(eq=False)
class ReadChecks:
    """What must hold before a store is read."""

    _peers: Peers
    _groups: ProcessGroups
    _inventory: Inventory
    _passes: Passes
    _residency: Residency
    _publication: Publication
    _gradients: Gradients
    _handed_out: HandedOut
    ever_interrupted: bool = attrs.field(default=False, init=False)

    def before_read(self, store: Store) -> None:
        """This runs for every operator, so each test is cheap."""
        if self._handed_out.copies and not self._passes.running():
            self._handed_out.check(store.exact)
        if store.contents is Contents.UNFILLED or self._peers.rpc.inherited or self._groups.aborted:
            self._require_readable(store)
        if self._publication.torn:  # resident weights would be of two steps
            self._publication.require_intact()
        if store.is_withheld:
            store.shard.open()
            store.lend_again()
        if type(store) is GradientStore:
            self._gradients.settle()
            if self.ever_interrupted:
                require_unspoiled(weight for weight in self._inventory.weights if weight.grad is store)

    def before_copy(self, store: Store) -> None:
        """A copy outlives the moment, so it must not show half of a step."""
        self._publication.require_at_rest(f"a read of {store.name}")
        self._handed_out.check(store.exact)
        self.before_read(store)

    def _require_readable(self, store: Store) -> None:
        store.require_filled()
        if self._peers.rpc.inherited:  # what is resident may be memory that the parent goes on changing
            raise ZcoreError(FORKED)
        if self._groups.aborted:
            unit = unit_of(store)
            if unit is None or not unit.stays_whole:  # its gather may be one that was given up
                self._residency.forget(store)


@attrs.define(eq=False)
class Pager:
    """Every read of a paged tensor comes here."""

    _gate: Gate
    _checks: ReadChecks
    _passes: Passes
    _residency: Residency
    _sweeps: Sweeps
    _served: ServedPath
    _pool: Pool
    is_lossy: bool

    def read(self, source: Source) -> torch.Tensor:
        """Its resident memory, flat."""
        if source.whole is None and self._gate.phase is Phase.FREE:
            self.sweep(source)
        return self._gate.run("a read of a weight", Phase.BUSY, Phase.BUSY, self._read, source)

    def sweep(self, source: Source, exact: bool = False) -> None:
        """Bring it in by a collective, if other ranks read it too. Not for the middle of the engine's own work."""
        if not self.is_lossy:
            self._sweeps.offer(source, exact)

    @access("a read of a weight")
    def expose(self, source: Source) -> None:
        """Make it resident for native code. See the note on exposed memory."""
        for origin in source.origins:
            self.expose(origin)
        self._read(source)
        if isinstance(source, Store):
            self._residency.expose(source)

    @access("a read of a weight")
    def expose_address(self, source: Source) -> None:
        """Likewise for `data_ptr()`. Outside a pass, native code may well write there, so that is watched for."""
        self.expose(source)
        if isinstance(source, Store) and not self._passes.running():
            self._residency.watch(source)

    def exact_copy(self, store: Store, device: torch.device | None = None) -> torch.Tensor:
        """A store's values in fresh flat memory, never by way of a lossy strategy."""
        if store.whole is None and self._gate.phase is Phase.FREE:
            self.sweep(store, exact=True)
        return self._exact_copy(store, device)

    @access("a read of a weight")
    def _exact_copy(self, store: Store, device: torch.device | None) -> torch.Tensor:
        self._checks.before_copy(store)
        with unobserved():
            if store.whole is not None and (not self.is_lossy or isinstance(store, EarlyStore)):
                return store.whole.to(device or store.device, copy=True)
            flat = torch.empty(store.numel, dtype=store.dtype, device=HOST)
            self._served.fetch([store], [flat])
            return flat.to(device or store.device)

    @contextlib.contextmanager
    def pinned(self, units: Sequence[Unit]) -> Iterator[None]:
        """Keep these units whole meanwhile."""
        self._residency.pin(units)
        try:
            self._gather(units)
            yield
        finally:
            self._residency.unpin(units)

    @access("engine.gathered")
    def _gather(self, units: Sequence[Unit]) -> None:
        def read() -> None:
            for unit in units:
                for store in unit.stores:
                    self._read(store)

        if units:
            self._passes.reading(units, read)

    def _read(self, source: Source) -> torch.Tensor:
        if not isinstance(source, Store):
            return source.load()
        self._checks.before_read(source)
        if source.whole is None:
            self._page_in(source)
        self._residency.touch(source)
        assert source.whole is not None
        return source.whole

    def _page_in(self, store: Store) -> None:
        """Inside a pass, the rest of its unit comes with it."""
        store.shard.open()
        unit = unit_of(store)
        members: Sequence[Store] = () if unit is None else unit.stores
        current = self._passes.current() if store in members else None
        stores = [store] if current is None else members
        self._residency.make_room()
        with unobserved():
            wholes = current.take(unit) if unit is not None and current is not None else None
            if wholes is None:
                empty = fresh if unit is None else unit.allocator(self._pool)
                wholes = [empty(each.numel, each.dtype, HOST) for each in stores]
                self._served.fetch(stores, wholes)
                wholes = [whole.to(store.device) for whole in wholes]
        self._residency.admit(stores, wholes, pinned=unit is not None and unit.pins > 0 and store.part is store)
