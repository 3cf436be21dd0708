"""`overlap="backward"`: Adam's update is worked out during backward, into spare slots on the disk.

The weights and the moments stay as they are until the step. If that finds the same gradient, scale and options, a slot
on the disk changes places with its spare, and one in memory is read from it. Otherwise the update is made as usual.
Either way the kernel has had the same input, so the result has the same bits.
"""

import contextlib
import ctypes
import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
import torch

from zcore import ShardUpdate, Slot, Step, ZcoreError, format_size
from zcore_optim_nvme._adam import Rule
from zcore_optim_nvme._disk.tier import DiskSlot, DiskTier, Shape, shape_of
from zcore_optim_nvme._native_step import (
    NativeStep,
    adam_job,
    count_traffic,
    rule_for,
    slots_of,
    source_of,
    suits_the_kernel,
)
from zcore_optim_nvme._pipeline import Job, Pipeline, Source
from zcore_optim_nvme._small_state import MOMENTS
from zcore_optim_nvme._staging import Staging, Tensors

_log = logging.getLogger("zcore")


class _Inputs(NamedTuple):
    """All that decides the result of one shard's update."""

    version: object
    rule: Rule

    @staticmethod
    def of(shard: ShardUpdate, rule: Rule) -> "_Inputs":
        """The kernel takes the scale in fp32, and a clip rounds it to that even if it does not bite."""
        return _Inputs(shard.version, rule._replace(grad_scale=ctypes.c_float(rule.grad_scale).value))


@attrs.define(eq=False)
class _Guess:
    """What is kept for one shard from step to step."""

    spares: dict[str, DiskSlot]
    """One for each slot that the update changes."""
    inputs: _Inputs | None = None
    """Those that its next step is expected to have."""
    was_wrong: bool = False
    is_worked_out: bool = False
    """Whether the spares hold the result for those inputs."""

    def fits(self, job: Job) -> bool:
        """The script may have given the moments to a parameter of another precision."""
        return _shapes_of_results(job.sources) == _shapes_of_results(self.spares)


class EarlyUpdates:
    """After a wrong guess, as under a clip that bites, a shard is left alone until a guess would have been right."""

    def __init__(self, disk: DiskTier) -> None:
        self.disk = disk
        self._guesses: weakref.WeakKeyDictionary[Slot, _Guess] = weakref.WeakKeyDictionary()  # by the first moment
        self._has_room = True

    def provide_for(self, shards: Sequence[ShardUpdate]) -> None:
        """At a step: give spares to all of these that lack them, or to none."""
        homes = {shard: home for shard in shards if self._has_room and (home := _home_of(shard)) is not None}
        needs = {
            home: _shapes_of_results(_sources(shard)) for shard, home in homes.items() if home not in self._guesses
        }
        wanted = [shape for shapes in needs.values() for shape in shapes.values()]
        if not wanted:
            return
        try:
            self.disk.reserve_spares(wanted)
        except ZcoreError:
            self._has_room = False
            size = sum(numel * dtype.itemsize for numel, dtype in wanted)
            _log.warning(
                'overlap="backward" needs %s more in %s for a second copy of the weights and moments, and %s is free. '
                "So updates start at the step.",
                *(format_size(size), self.disk.file.folder, format_size(self.disk.file.free_space())),
            )
            return
        for home, shapes in needs.items():
            self._guesses[home] = _Guess({name: self.disk.spare(shape) for name, shape in shapes.items()})

    def work_out(
        self, optimizer: torch.optim.Optimizer, shards: Sequence[ShardUpdate], staging: Staging | None
    ) -> None:
        jobs, by_guess = [], {self.guess_for(shard): shard for shard in shards}  # one, where moments are shared
        for guess, shard in by_guess.items():
            if guess is not None and suits_the_kernel(optimizer, shard) and _has_its_numbers_on_the_host(shard):
                rule = rule_for(optimizer, shard.options, int(shard.state["step"]) + 1).scaled(float(shard.grad_scale))
                guess.inputs, guess.is_worked_out = _Inputs.of(shard, rule), False
                if not guess.was_wrong and guess.fits(job := _working_out(shard, rule, guess)):
                    jobs.append(job)
        Pipeline(self.disk.queue, staging).run(jobs, flush=False)

    def guess_for(self, shard: ShardUpdate) -> _Guess | None:
        return None if (home := _home_of(shard)) is None else self._guesses.get(home)


class AnticipatedStep(NativeStep):
    """Uses the early results that are right, and makes the other updates."""

    def __init__(self, step: Step, shards: Sequence[ShardUpdate], early: EarlyUpdates, staging: Staging | None) -> None:
        self._early = early
        self._results: dict[str, Mapping[str, DiskSlot]] = {}  # by the shard's name
        super().__init__(step, shards, early.disk.queue, staging)
        early.provide_for(shards)

    def _plan(self, shard: ShardUpdate) -> None:
        guess = self._early.guess_for(shard)
        if guess is not None and guess.inputs is not None:
            guess.was_wrong, guess.inputs = guess.inputs != _Inputs.of(shard, self._rule(shard)), None
            if guess.is_worked_out:
                self._count_early_traffic(shard, guess)
                if not guess.was_wrong:
                    self._results[shard.name] = guess.spares
                    return
        super()._plan(shard)

    def _job(self, shard: ShardUpdate) -> Job:
        results = self._results.pop(shard.name, None)
        return super()._job(shard) if results is None else _adopting(shard, results)

    def _count_early_traffic(self, shard: ShardUpdate, guess: _Guess) -> None:
        """The observers hear only of the training thread's work, so they are told now."""
        homes = {name: slot.resolve() for name, slot in slots_of(shard).items()}
        count_traffic(self._events, shard, homes)
        for_memory = sum(spare.size for name, spare in guess.spares.items() if type(homes[name]) is not DiskSlot)
        self._events.moved("to disk", for_memory, shard.parameter)
        self._events.moved("from disk", 0 if guess.was_wrong else for_memory, shard.parameter)


def _working_out(shard: ShardUpdate, rule: Rule, guess: _Guess) -> Job:
    def finish() -> None:
        guess.is_worked_out = True

    return attrs.evolve(adam_job(shard, rule, contextlib.nullcontext), targets=guess.spares, finish=finish)


def _adopting(shard: ShardUpdate, results: Mapping[str, DiskSlot]) -> Job:
    """Those that belong on the disk take their places at once. The job reads the others."""
    slots, sources, in_memory = slots_of(shard), dict[str, Source](), Tensors()
    for name, result in results.items():
        if isinstance(home := source_of(slots[name]), DiskSlot):
            home.exchange(result)
        else:
            sources[f"new {name}"] = result
            sources[name] = in_memory[name] = home

    def copy(pieces: Tensors, last: bool) -> Tensors:
        return {name: pieces[f"new {name}"] for name in in_memory}

    def finish() -> None:
        for name, values in in_memory.items():
            slots[name].write(values)

    numel = shard.numel if in_memory else 0
    return Job(numel=numel, sources=sources, update=copy, overwritten=list(in_memory), finish=finish)


def _home_of(shard: ShardUpdate) -> Slot | None:
    """The slot of its first moment, if both are on the disk."""
    if not (shard.numel and shard.state.keys() >= {"step", *MOMENTS}):
        return None
    moments = [slot.resolve() for name, slot in slots_of(shard).items() if name in MOMENTS]
    return moments[0] if all(type(slot) is DiskSlot for slot in moments) else None


def _sources(shard: ShardUpdate) -> dict[str, Source]:
    return {name: source_of(slot) for name, slot in slots_of(shard).items() if name != "grad"}


def _shapes_of_results(sources: Mapping[str, Source]) -> dict[str, Shape]:
    return {name: shape_of(source) for name, source in sources.items() if name != "grad"}


def _has_its_numbers_on_the_host(shard: ShardUpdate) -> bool:
    """To read one from a device would be to wait for the rest of backward."""
    numbers = shard.state["step"], shard.grad_scale, shard.options["lr"], *shard.options["betas"]
    return all(number.is_cpu for number in numbers if isinstance(number, torch.Tensor))
