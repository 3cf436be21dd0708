"""A step of Adam on the native kernel, wherever each shard's tensors are: now, or in the background."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import torch

from zcore import Events, ShardUpdate, Slot, Step
from zcore_optim_nvme._adam import Rule, update_flat, update_small
from zcore_optim_nvme._disk.queue import Queue
from zcore_optim_nvme._disk.tier import DiskSlot
from zcore_optim_nvme._optimizers import CPUAdam, HybridAdam
from zcore_optim_nvme._pipeline import Job, Pipeline, Source
from zcore_optim_nvme._small_state import MOMENTS, SmallSlot, extent
from zcore_optim_nvme._staging import Staging, Tensors

ADAMS = (torch.optim.Adam, torch.optim.AdamW, CPUAdam, HybridAdam)
_BEYOND_THE_KERNEL = ("amsgrad", "differentiable")
_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # adding a Python number takes three times as long


def divide(step: Step) -> tuple[list[ShardUpdate], list[ShardUpdate]]:
    """The shards that the kernel can take, and those that need the optimizer's own code."""
    native, others = list[ShardUpdate](), list[ShardUpdate]()
    for shard in step.shards:
        (native if suits_the_kernel(step.optimizer, shard) else others).append(shard)
    return native, others


def suits_the_kernel(optimizer: torch.optim.Optimizer, shard: ShardUpdate) -> bool:
    is_plain_adam = type(optimizer) in ADAMS and not any(map(shard.options.get, _BEYOND_THE_KERNEL))
    return is_plain_adam and shard.dtype is torch.float32


def dither_next_write(shards: Iterable[ShardUpdate]) -> None:
    """For small moments that the optimizer's own code is about to update."""
    for shard in shards:
        for slot in shard.state.values():
            if isinstance(slot, Slot) and type(own := slot.resolve()) is SmallSlot:
                own.step = int(shard.state["step"]) + 1


class NativeStep:
    """Making it counts the step and notes the options, so `apply` needs nothing more of the optimizer."""

    def __init__(self, step: Step, shards: Sequence[ShardUpdate], queue: Queue | None, staging: Staging | None) -> None:
        self._events, self._queue, self._staging = step.events, queue, staging
        self._rules: dict[str, Rule] = {}  # by the shard's name, and for a gradient that needs no scaling
        self._scales: dict[torch.Tensor, float] = {}
        alike: dict[tuple[int, int], Rule] = {}
        for shard in shards:
            count = _count_step(shard)
            if (key := (id(shard.options), count)) not in alike:
                alike[key] = rule_for(step.optimizer, shard.options, count)
            self._rules[shard.name] = alike[key]
        for shard in shards if queue is not None else ():  # once no new state can push another shard to the disk
            self._plan(shard)

    def apply(self, shards: Iterable[ShardUpdate]) -> Iterator[ShardUpdate]:
        """Gives each shard once it is updated."""
        under_way: deque[ShardUpdate] = deque()

        def jobs() -> Generator[Job, None, None]:
            for unit, members in itertools.groupby(shards, lambda shard: shard.unit):
                with self._events.during("update", unit) if self._queue is None else nullcontext():
                    for shard in members:
                        under_way.append(shard)
                        yield self._job(shard)

        with closing(coming := jobs()):
            for _ in Pipeline(self._queue, self._staging).finish_each(coming):
                yield under_way.popleft()

    def _plan(self, shard: ShardUpdate) -> None:
        """Called for each shard, if there is a disk."""
        count_traffic(self._events, shard, {name: slot.resolve() for name, slot in slots_of(shard).items()})

    def _job(self, shard: ShardUpdate) -> Job:
        """With a disk, the observers are told of each piece's update, since the time between them is the disk's."""
        activity = functools.partial(self._events.during, "update", shard.unit)
        return adam_job(shard, self._rule(shard), nullcontext if self._queue is None else activity)

    def _rule(self, shard: ShardUpdate) -> Rule:
        return self._rules[shard.name].scaled(self._number(shard.grad_scale))

    def _number(self, scale: float | torch.Tensor) -> float:
        if not isinstance(scale, torch.Tensor):
            return scale
        if scale not in self._scales:
            self._scales[scale] = float(scale) if scale.is_cpu or not self._staging else self._staging.value_of(scale)
        return self._scales[scale]


def adam_job(shard: ShardUpdate, rule: Rule, activity: Callable[[], AbstractContextManager[None]]) -> Job:
    """The kernel runs inside `activity()`."""
    slots = slots_of(shard)
    sources = {name: source_of(slot) for name, slot in slots.items()}
    # One thread keeps up with a disk. More would spin between pieces, in the way of those that do the I/O.
    threaded = all(isinstance(source, torch.Tensor) for source in sources.values())
    forms = {key: slot.compact_form for key, slot in _small_moments(shard).items()}
    del slots["grad"]

    def update(pieces: Tensors, last: bool) -> Tensors:
        with activity():
            if forms:  # a disk then keeps up with several threads
                update_small(rule, True, [pieces[name] for name in sources], list(forms.values()))
            else:
                update_flat(rule, threaded, [pieces[name] for name in sources])
        del pieces["grad"]
        return pieces

    def finish() -> None:
        for name, slot in slots.items():
            if isinstance(source := sources[name], torch.Tensor):
                slot.write(source)
        sources.clear()  # a wrapped slot's is a copy

    extents = {key: functools.partial(extent, form) for key, form in forms.items()}
    return Job(
        numel=shard.numel, sources=sources, update=update, overwritten=("working",), finish=finish, extents=extents
    )


def source_of(slot: Slot) -> Source:
    return own if type(own := slot.resolve()) is DiskSlot else slot.read().contiguous()


def count_traffic(events: Events, shard: ShardUpdate, sources: Mapping[str, object]) -> None:
    """What an update is about to move. The pipeline goes past the engine's slots, so the engine cannot count it."""
    on_disk = {name: source for name, source in sources.items() if type(source) is DiskSlot}
    read = sum(slot.size for name, slot in on_disk.items() if name != "working" and not slot.blank)
    events.moved("from disk", read, shard.parameter)
    events.moved("to disk", sum(slot.size for name, slot in on_disk.items() if name != "grad"), shard.parameter)


def slots_of(shard: ShardUpdate) -> dict[str, Slot]:
    """In the kernel's order. It casts the working weights in the same pass, so half the bytes go to a device."""
    slots = {"weight": shard.weight, "grad": shard.grad} | {key: shard.state[key] for key in MOMENTS}
    slots |= {key: slot.inner for key, slot in _small_moments(shard).items()}
    return slots if shard.working is None else slots | {"working": shard.working}


def _small_moments(shard: ShardUpdate) -> dict[str, SmallSlot]:
    """Both, or neither if another plugin has wrapped one."""
    found = {key: own for key in MOMENTS if type(own := shard.state[key].resolve()) is SmallSlot}
    return found if len(found) == len(MOMENTS) else {}


def _count_step(shard: ShardUpdate) -> int:
    state = shard.state
    if not state:
        state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        state.update({key: shard.new_state(key, torch.float32) for key in MOMENTS})
    state["step"] = state["step"] + _ONE
    return int(state["step"].item())


def rule_for(optimizer: torch.optim.Optimizer, options: dict[str, Any], step: int) -> Rule:
    numbers = (options[key] for key in ("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay"))
    lr, betas, eps, decay, decoupled = numbers
    corrected = options["bias_correction"] if isinstance(optimizer, HybridAdam) else True  # torch's ignores the key
    return Rule.of(step, lr, betas, eps, decay, decoupled, corrected, options["maximize"], 1.0)
