"""The parts of an engine, and what they share. Every paged tensor keeps it alive."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
import torch.distributed as dist

from zcore import _torch_private as private
from zcore._errors import Warnings
from zcore._ranks.groups import Groups
from zcore._ranks.meetings import Answer, Kind, Request, Verdict
from zcore._ranks.party import Facts, Party
from zcore._runtime.finalizers import keep_interrupts
from zcore._runtime.gate import Gate
from zcore._runtime.gradients import Gradients
from zcore._runtime.handed_out import HandedOut
from zcore._runtime.initializer import Initializer
from zcore._runtime.loss_scale import LossScale
from zcore._runtime.pager import Pager
from zcore._runtime.passes import Passes
from zcore._runtime.periods import Periods
from zcore._runtime.pool import Pool
from zcore._runtime.shelf import Shelf
from zcore._runtime.units import Unit, Weight
from zcore._runtime.writer import Writer
from zcore._settings import Settings
from zcore._strategies.offload import OffloadStrategy
from zcore._strategies.placement import PlacementStrategy
from zcore._strategies.sharding import Allocator, ShardingStrategy, fresh
from zcore._strategies.tiers import Tier
from zcore._strategies.topology import Mesh, TopologyStrategy
from zcore._tensors.sharded import ShardedTensor
from zcore._tensors.store import Holders
from zcore._tiers.device_memory import DeviceMemory
from zcore._tiers.interceptor import Interceptor
from zcore._tiers.mover import Mover
from zcore._tiers.placer import Placer
from zcore._tiers.transfers import Transfers


@attrs.frozen(kw_only=True)
class Strategies:
    sharding: ShardingStrategy
    placement: PlacementStrategy
    offload: OffloadStrategy
    topology: TopologyStrategy


class Runtime:
    def __init__(
        self,
        settings: Settings,
        strategies: Strategies,
        tiers: Mapping[str, Tier],
        device_memory: DeviceMemory | None,
        party: Party,
        groups: Groups,
    ) -> None:
        self.settings, self.strategies, self.sharding = settings, strategies, strategies.sharding
        self.tiers, self.party, self.groups = tiers, party, groups
        self.device = tiers["device"].device
        self.units: list[Unit] = []
        self.weights: list[Weight] = []
        self.models: dict[torch.nn.Module, Any] = {}
        self.model_numbers, self.weight_numbers = itertools.count(), itertools.count()  # a release frees none of them
        self.gate = Gate(self._interrupted)
        self.handed_out = HandedOut()
        self.optimizers = 0
        self.owned_state: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers, whose state goes at close
        self.warnings = Warnings()
        self.pool = Pool()
        self.shelf = Shelf(party, self.device)
        self.loss_scale = LossScale(settings.precision == "fp16")
        self.pager = Pager(self)
        self.passes = Passes(self)
        self.gradients = Gradients(self)
        self.writer = Writer(self)
        self.initializer = Initializer(self)
        self.periods = Periods(self)
        self.transfers = Transfers(self.device, self.sharding)
        self.mover = Mover(self, device_memory)
        self.placer = Placer(self)
        self._holders: dict[Mesh, Holders] = {}
        party.member = weakref.ref(self)
        keep_interrupts()
        party.on_close += [self.pool.close, self.transfers.pinned.close, self.shelf.close]
        if groups.queue_collectives():
            party.on_stop.insert(0, self.shelf.finish_published)
        weakref.finalize(self, _abandoned, self.shelf, party, self.placer.interceptor).atexit = False

    @property
    def counts_memory(self) -> bool:
        """Whether there is a budget, or a placement that watches."""
        budgets = self.settings.device_memory, self.settings.host_memory
        return self.placer.watcher is not None or budgets != (None, None)

    @contextlib.contextmanager
    def together(self, subject: str, facts: Facts = dict, advice: str = "") -> Iterator[None]:
        """Change shards jointly: meet all ranks, and let them read the result once the block is done."""
        self.passes.end()
        self.pager.check_watched()  # a whole tensor may be the shards' own memory
        self.party.wait_for_queued()
        with self.party.lock:
            self.party.agree(subject, facts, advice)
            with self._publishing(subject):
                yield

    @contextlib.contextmanager
    def joint_work(self, subject: str, transient: bool = False) -> Iterator[None]:
        with self.party.irreversible(subject, transient), private.unobserved():
            yield

    def holders(self, mesh: Mesh) -> Holders:
        """Make a mesh's process groups. All its ranks call this together."""
        if mesh not in self._holders:
            row = next(row for row in mesh.rows if self.party.rank in row)
            index, length = row.index(self.party.rank), len(row) // mesh.parts
            start = index - index % length
            part = self.holders(Mesh(each[start : start + length] for each in mesh.rows)) if mesh.parts > 1 else None
            holders = self._holders[mesh] = Holders(mesh, row, index, self.groups, part)
            _ = holders.group, holders.replicas
        return self._holders[mesh]

    def allocator(self, unit: Unit) -> Allocator:
        """A unit that is not prefetched is short of room, so its buffers are not kept."""
        return self.pool.empty if unit.placement.prefetch else fresh

    def shard_of(self, flat: torch.Tensor, holders: Holders) -> torch.Tensor:
        tensor = ShardedTensor(flat[holders.own_part(len(flat))])
        self.sharding.shard([tensor], holders.part.group)
        return tensor.payload

    def from_rank_zero(self, flat: torch.Tensor) -> torch.Tensor:
        """The values that rank 0 has. Collective."""
        if flat.numel() and self.party.size > 1:
            flat = torch.empty_like(flat) if self.party.rank else flat
            dist.broadcast(flat.view(torch.uint8), group=self.groups.of(range(self.party.size)), group_src=0)
        return flat

    def close(self) -> None:
        self.placer.interceptor.close()
        self.party.start_leaving()
        self.party.finish_leaving()
        self.pager.clear()
        for weight in self.weights:
            weight.drop_memory()
        self.handed_out.copies.clear()
        for optimizer in self.owned_state:
            optimizer.state.clear()

    def _interrupted(self, error: BaseException) -> None:
        """See the note on re-entry and interrupts."""
        if self.party.interrupted(error):
            if self.device.type != "cpu":
                torch.accelerator.synchronize(self.device)  # before the buffers of unfinished transfers are dropped
            self.passes.drop()
            self.pager.drop()
            self.gradients.recount()
            self.shelf.free_all_dropped()

    # What a party asks of its member.

    def describe(self, request: Request) -> None:
        request.passive |= not self.groups.usable()
        request.dropped = self.shelf.take_dropped()
        self.gradients.describe(request)

    def attend(self, answer: Answer, passive: bool) -> None:
        self.shelf.free(answer.freed)
        if answer.verdict == Verdict.FLUSH:
            with self.gradients.aside(passive):
                self.gradients.deliver_all()
        elif answer.kind == Kind.GRADIENTS:
            with self.gradients.aside(passive), self._publishing("the gradients", transient=True):
                touched, anyone_holds = answer.value
                self.gradients.attend(touched, anyone_holds, only_copying=passive)
        elif answer.verdict == Verdict.HELP:
            self.passes.help_with(answer.value)

    def stand_in(self, overdue: list[int] | None) -> None:
        if overdue is not None:
            self.passes.catch_up(*overdue)
        else:
            self.gradients.stand_in()

    def overdue(self) -> list[int] | None:
        return self.passes.overdue() if self.device.type == "cpu" else None  # a device's host never waits there

    def progress(self) -> list[int]:
        return self.passes.progress()

    def wind_up(self) -> None:
        self.passes.end()

    @contextlib.contextmanager
    def _publishing(self, subject: str, transient: bool = False) -> Iterator[None]:
        try:
            with self.joint_work(subject, transient):
                yield
        finally:
            self.shelf.publish(self.party.number)


def _abandoned(shelf: Shelf, party: Party, interceptor: Interceptor) -> None:
    interceptor.close()
    shelf.publish(math.inf)
    party.start_leaving()
