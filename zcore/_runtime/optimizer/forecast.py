"""Guesses from an optimizer's last step when a gradient is complete. See the note on anticipating a step."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.offload import OffloadStrategy, ShardUpdate
from zcore._kernel.tiers import Slot
from zcore._runtime.exchange.anticipation import Anticipation
from zcore._runtime.exchange.background import Background
from zcore._runtime.optimizer.members import Member
from zcore._runtime.storage.slots import MemorySlot, ShardSlot
from zcore._runtime.storage.units import Weight


class _Stepped(NamedTuple):
    """One parameter of the last step."""

    member: Member
    additions: int
    """Its gradient's."""


class Forecast:
    """A gradient is taken to be complete once it has had as many reductions as in the last step."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        offload: OffloadStrategy,
        anticipation: Anticipation,
        background: Background,
        describe: Callable[[Member], ShardUpdate | None],
    ) -> None:
        """`describe` gives a parameter's shards as they are now, if that needs no other rank."""
        self._optimizer, self._offload, self._describe = optimizer, offload, describe
        self._anticipation, self._background = anticipation, background
        self._last: dict[Weight, _Stepped] = {}
        anticipation.forecasters.add(self)

    def note_step(self, members: Iterable[Member]) -> None:
        self._last = {member.weight: _Stepped(member, _additions(member.weight)) for member in members}

    def note_sums(self, weights: Sequence[Weight]) -> None:
        due = [last.member for each in weights if (last := self._last.get(each)) and last.additions == _additions(each)]
        if shards := [_read_only(shard) for shard in map(self._describe, due) if shard is not None]:
            self._anticipation.start([member.weight for member in due], functools.partial(self._anticipate, shards))

    def _anticipate(self, shards: Sequence[ShardUpdate]) -> None:
        self._background.finish()  # so that the offload never works on two threads
        self._offload.anticipate(self._optimizer, shards)


def version_of(shard: ShardUpdate) -> object:
    """The version of each of its slots, by the slot's part in the update."""
    slots = [*enumerate([shard.weight, shard.working, shard.grad]), *shard.state.items()]
    return {key: slot.version for key, slot in slots if isinstance(slot, ShardSlot)}


def _additions(weight: Weight) -> int:
    gradient = weight.grad or weight.pending
    return 0 if gradient is None else gradient.additions


def _read_only(shard: ShardUpdate) -> ShardUpdate:
    def guarded(value: Any) -> Any:
        return _ReadOnlySlot(value, shard.parameter) if isinstance(value, ShardSlot) else value

    state = {key: guarded(value) for key, value in shard.state.items()}
    slots = {name: guarded(getattr(shard, name)) for name in ("weight", "working", "grad")}
    return attrs.evolve(shard, state=state, **slots)


@attrs.define(eq=False)
class _ReadOnlySlot(Slot):
    """Reading it does not disturb a gather that is using the same slot."""

    _shard: ShardSlot
    _parameter: str

    def read(self) -> torch.Tensor:
        slot = self._shard.open()
        return slot.look() if isinstance(slot, MemorySlot) else slot.read()

    def write(self, values: torch.Tensor) -> None:
        raise ZcoreError(f"A slot of {self._parameter} cannot be written before the step. Keep the result until then.")

    def resolve(self) -> Slot:
        return self._shard.resolve()
