"""Keeps the ranks that share a batch alike: in their inputs, their random numbers and what their model gives back.

Note: comparing batches
Such ranks meet at the start of each forward pass. Each says what shapes it was given, and a checksum of the values.
For inputs on a device that checksum is not ready yet, and waiting for it would drain the device's queue at every step.
So it is copied to the host in the background and told at a later meeting. Only the first pass waits, and a save.
"""

import collections
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.meetings import contrast, name_ranks
from zcore._runtime.control.peers import Peers
from zcore._runtime.control.subgroups import SubgroupMeetings
from zcore._runtime.divided.collectives import with_mean_gradient
from zcore._runtime.divided.divider import all_whole
from zcore._runtime.divided.tensor import DividedTensor
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.tensor.paged import PagedTensor
from zcore._runtime.training.graph import tensors_of
from zcore._runtime.training.teams import EngineTeam
from zcore._torch.autograd import in_a_function_transform
from zcore._torch.layout import bytes_of, checksum
from zcore._torch.modes import unobserved
from zcore._torch.tensors import tree_leaves, tree_map_only

_ADVICE = "Give them the same one: choose the data by engine.data_rank and engine.data_size, and not by the rank."
_SMALL = 16 << 20  # bytes
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Checksum(NamedTuple):
    """Of the inputs of one forward pass."""

    number: int
    on_host: int
    on_device: torch.Tensor | None
    """In host memory, once `ready` has passed."""
    ready: torch.Event | None


class SharedBatches:
    """It does nothing unless there are `teams`."""

    def __init__(
        self,
        ranks: Sequence[int],
        teams: Sequence[EngineTeam],
        peers: Peers,
        sync: Sync,
        meetings: SubgroupMeetings,
    ) -> None:
        self._ranks, self.teams, self._peers, self._sync, self._meetings = ranks, teams, peers, sync, meetings
        for team in teams:
            team.sharing = teams
        self._count = 0
        self._untold: collections.deque[_Checksum] = collections.deque()
        self._told: dict[int, dict[int, int]] = {}  # by the pass, and then by the rank

    def begin_forward(self, name: str, training: bool, args: Any, kwargs: Any) -> None:
        """Raises on all of the ranks if their inputs differ."""
        self._sync.between_passes()
        inputs, device = _inputs(args, kwargs), self._peers.device
        with unobserved():
            self._untold.append(_start_checksum(self._count, inputs, device))
            states = _random_states(device)
            shapes = ", ".join(f"{list(tensor.shape)} {tensor.dtype}" for tensor in inputs) or "no tensor"
            note = [shapes, self._ready_checksums(wait=not self._count), zlib.crc32(b"".join(map(bytes_of, states)))]
        self._count += 1
        subject = f"a batch for {name}{'' if training else ' in eval mode'}"
        notes = self._meet(f"{subject}{'' if torch.is_grad_enabled() else ' without grad'}", note)
        for team in self.teams:
            team.begin_forward()
        differing = self._differing([checksums for _, checksums, _ in notes])
        if len({shapes for shapes, _, _ in notes}) > 1:
            self._refuse(contrast({rank: note[0] for rank, note in zip(self._ranks, notes, strict=True)}, " has "))
        if differing is not None:
            ago = self._count - 1 - differing
            self._refuse(
                f"the values differed {ago} forward pass{'es' * (ago > 1)} ago" if ago else "the values differ"
            )
        if len({random for _, _, random in notes}) > 1:
            self._share_random_states(states, device)

    def compare_the_rest(self) -> None:
        """Before a save, which must not keep a step on different batches. It waits for the device."""
        if self.teams and self._peers.device.type != "cpu":
            self._sync.between_passes()
            if self._differing(self._meet("the last batches", self._ready_checksums(wait=True))) is not None:
                self._refuse("the values differed in one of the last forward passes")

    def with_whole_gradients(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """An input that needs a gradient gets the whole one, and not this rank's share. See the note on shares."""
        entered: dict[torch.Tensor, torch.Tensor] = {}
        for tensor in _inputs(args, kwargs) if torch.is_grad_enabled() else ():
            if tensor.requires_grad:
                entered[tensor] = tensor
                for team in self.teams:
                    entered[tensor] = with_mean_gradient(entered[tensor], team)
        return tree_map_only(torch.Tensor, lambda t: entered.get(t, t), (args, kwargs)) if entered else (args, kwargs)

    def for_the_caller(self, output: Any) -> Any:
        """Inference gives plain tensors, unless they are large. Beside a loss they may never be looked at."""
        if torch.is_grad_enabled():
            return output
        tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)]
        has_loss = any(tensor.ndim == 0 for tensor in tensors)
        is_divided = any(isinstance(tensor, DividedTensor) for tensor in tensors)
        return tree_map_only(DividedTensor, _whole_if_small, output) if is_divided and not has_loss else output

    def _meet(self, subject: str, value: Any) -> list[Any]:
        with self._peers.observers.during("ranks", subject):
            return self._meetings.meet(self._ranks, subject, value)

    def _ready_checksums(self, wait: bool) -> list[tuple[int, int]]:
        ready = []
        while self._untold:
            number, on_host, on_device, event = self._untold[0]
            if event is not None and wait:
                event.synchronize()
            elif event is not None and not event.query():
                break
            ready.append((number, on_host + (0 if on_device is None else int(on_device))))
            self._untold.popleft()
        return ready

    def _differing(self, checksums: Sequence[Sequence[Sequence[int]]]) -> int | None:
        """The number of a pass that all ranks have now told of, if they disagree on it."""
        for rank, told in zip(self._ranks, checksums, strict=True):
            for number, value in told:
                self._told.setdefault(number, {})[rank] = value
        complete = [number for number, values in self._told.items() if len(values) == len(self._ranks)]
        return min([number for number in complete if len(set(self._told.pop(number).values())) > 1], default=None)

    def _refuse(self, difference: str) -> None:
        raise ZcoreError(f"The model got different batches on {name_ranks(self._ranks)}: {difference}. {_ADVICE}")

    def _share_random_states(self, states: Sequence[torch.Tensor], device: torch.device) -> None:
        """Dropout must drop the same on all of them, so they take on the first one's generators."""
        is_first = self._peers.rank == self._ranks[0]
        texts = self._meet("the random state", [bytes_of(state).hex() for state in states] if is_first else None)[0]
        host, *others = (torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8) for text in texts)
        torch.set_rng_state(host)
        for state in others:
            torch.get_device_module(device).set_rng_state(state, device)


def _whole_if_small(tensor: DividedTensor) -> torch.Tensor:
    return all_whole(tensor) if tensor.nbytes <= _SMALL else tensor


def _inputs(args: Any, kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The arguments, and what is directly inside them. Deeper down there may be a cache of each rank's own."""
    if in_a_function_transform():  # its tensors have no memory to read, and nothing is divided
        return []
    values = [*args, *(kwargs[name] for name in sorted(kwargs))]
    tensors = (tensor for value in values for tensor in tensors_of(value, depth=1, objects=False, pieces=False))
    return [t for t in tensors if not isinstance(t, DividedTensor | PagedTensor) and t.layout is torch.strided]


def _random_states(device: torch.device) -> list[torch.Tensor]:
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *on_device]


@torch.no_grad()
def _start_checksum(number: int, inputs: Sequence[torch.Tensor], device: torch.device) -> _Checksum:
    on_host = sum(place * checksum(tensor) for place, tensor in enumerate(inputs, 1) if tensor.is_cpu)
    total = None
    for tensor in inputs:
        if not tensor.is_cpu and tensor.itemsize in _INTEGERS:
            bits = tensor.reshape(-1).view(_INTEGERS[tensor.itemsize]).long()
            own = (bits * torch.arange(1, len(bits) + 1, device=tensor.device)).sum()  # it wraps around, exactly
            total = own if total is None else total * 31 + own
    if total is None:
        return _Checksum(number, on_host, None, None)
    copy = torch.empty((), dtype=torch.int64, device="cpu", pin_memory=True).copy_(total, non_blocking=True)
    return _Checksum(number, on_host, copy, torch.accelerator.current_stream(device).record_event())
