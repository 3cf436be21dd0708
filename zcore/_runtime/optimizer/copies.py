"""Gives a shard the state that `step.run` has left on copies of it, unless the offload has done that itself.

Note: copies of a shard
An offload may pass `step.run` a copy of a shard, made with `attrs.evolve`, or several shorter copies that are its
pieces. Slots that the copy already had are written, so nothing more is needed for those. But counters are replaced,
and the first step makes new slots, and both land on the copy. They are carried over once `update` has returned,
for each key that the offload has left as it was.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.offload import ShardUpdate
from zcore._kernel.tiers import Slot
from zcore._torch.layout import checksum

_ABSENT = object()


class _Piece(NamedTuple):
    """The new slots of one copy."""

    numel: int
    slots: dict[str, Slot]
    weights: int | None
    """The checksum of its new weights, which tells whether it lies where it is taken to. None if it is whole."""


class Copies:
    """Those of one step."""

    def __init__(self, originals: Iterable[ShardUpdate]) -> None:
        self._originals = {shard.name: shard for shard in originals}
        self._before = {name: dict(shard.state) for name, shard in self._originals.items()}
        self._scalars: dict[str, dict[str, Any]] = {}
        self._pieces: defaultdict[str, list[_Piece]] = defaultdict(list)

    def is_original(self, shard: ShardUpdate) -> bool:
        return self._originals[shard.name] is shard

    def note(self, copy: ShardUpdate, given: Mapping[str, Any], weights: torch.Tensor) -> None:
        """A copy has been updated. `given` is the state that it came with."""
        original = self._originals[copy.name]
        self._scalars[copy.name] = {key: value for key, value in copy.state.items() if not isinstance(value, Slot)}
        new = {key: slot for key, slot in copy.state.items() if isinstance(slot, Slot) and slot is not given.get(key)}
        # State must not pile up here. An offload that gives pieces a tier of its own is streaming them elsewhere.
        is_whole = copy.numel == original.numel
        if new and (is_whole or copy.tier is original.tier):
            for name in [name for name in self._pieces if not self._unclaimed(name)]:
                del self._pieces[name]
            self._pieces[copy.name].append(_Piece(copy.numel, new, None if is_whole else checksum(weights)))

    def carry_over(self) -> None:
        for name, scalars in self._scalars.items():
            self._originals[name].state.update({k: v for k, v in scalars.items() if self._is_untouched(name, k)})
        for name in list(self._pieces):
            original, pieces = self._originals[name], self._pieces[name]
            for key in self._unclaimed(name):
                original.state[key] = (
                    pieces[-1].slots[key] if pieces[-1].weights is None else _join(original, pieces, key)
                )
            del self._pieces[name]

    def _is_untouched(self, name: str, key: str) -> bool:
        return self._originals[name].state.get(key, _ABSENT) is self._before[name].get(key, _ABSENT)

    def _unclaimed(self, name: str) -> list[str]:
        return [key for key in self._pieces[name][-1].slots if self._is_untouched(name, key)]


def _join(shard: ShardUpdate, pieces: list[_Piece], key: str) -> Slot:
    sizes = [piece.numel for piece in pieces]
    runs = shard.weight.read().split(sizes) if sum(sizes) == shard.numel else ()
    if isinstance(shard.state.get(key), Slot) or list(map(checksum, runs)) != [piece.weights for piece in pieces]:
        raise ZcoreError(
            f'The offload updated {shard.parameter} in pieces, whose new "{key}" cannot be put together. Run all of '
            "a shard's pieces in order, each with its piece of every slot, or set shard.state yourself."
        )
    values = torch.cat([piece.slots.pop(key).read() for piece in pieces])
    return shard.new_state(key, values.dtype, values)
