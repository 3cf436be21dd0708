"""`offload="nvme"`: optimizer state lives on disk, and any element-wise optimizer updates it piece by piece."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from zcore import ShardUpdate, Slot, Step, Tier
from zcore_optim_nvme._disk.tier import DiskSlot, DiskTier
from zcore_optim_nvme._early import AnticipatedStep, EarlyUpdates
from zcore_optim_nvme._errors import check_fraction
from zcore_optim_nvme._native_step import NativeStep, count_traffic, dither_next_write, divide, source_of
from zcore_optim_nvme._offload import HostOffload
from zcore_optim_nvme._pipeline import Job, Pipeline, Source
from zcore_optim_nvme._staging import Tensors

_STATE = "state "  # keeps the optimizer's keys apart from the other tensors' names


class NvmeOffload(HostOffload):
    """`fraction` of the state is in `dir`, and the rest on the host. A placement may put more in the tier "disk".

    With `overlap="backward"`, the update also starts before the step is called.
    """

    _name, _valid_overlaps = "nvme", 'Use true, false or "backward".'
    _early: EarlyUpdates | None = None

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        fraction: float = 1.0,
        overlap: bool | str = False,
        state: str = "fp32",
    ) -> None:
        self.anticipates = str(overlap).strip().lower() == "backward"
        super().__init__(self.anticipates or overlap, state)
        check_fraction('offload "nvme": fraction', fraction)
        self.state_tier = {"disk": fraction, "host": 1 - fraction}
        self._folder = dir
        self._disk: DiskTier | None = None

    @property
    def bytes_read(self) -> int:
        return self._disk.queue.bytes_read if self._disk else 0

    @property
    def bytes_written(self) -> int:
        return self._disk.queue.bytes_written if self._disk else 0

    def tiers(self) -> Mapping[str, Tier]:
        self._disk = DiskTier(self._folder)
        self._disk.queue.touch_buffers()
        self._early = EarlyUpdates(self._disk) if self.anticipates else None
        return {"disk": self._disk}

    def update(self, step: Step) -> None:
        assert self._disk is not None
        queue, (native, others) = self._disk.queue, divide(step)
        with step.events.during("disk", "optimizer state"):  # what is not the update of a piece is waiting
            if others:  # a run ends by waiting for all of the disk's writes
                dither_next_write(others)
                Pipeline(queue, self._staging_for(step)).run(_ShardJob(step, shard).job for shard in others)
            self._update_natively(step, native)

    def anticipate(self, optimizer: torch.optim.Optimizer, shards: Sequence[ShardUpdate]) -> None:
        if self._early is not None:
            self._early.work_out(optimizer, shards, self._staging)

    def close(self) -> None:
        if self._disk is not None:
            self._disk.close()

    def _native_step(self, step: Step, shards: Sequence[ShardUpdate]) -> NativeStep:
        assert self._disk is not None
        if self._early is None:
            return NativeStep(step, shards, self._disk.queue, self._staging_for(step))
        return AnticipatedStep(step, shards, self._early, self._staging_for(step))


@attrs.define(eq=False)
class _PieceSlot(Slot):
    """A piece of a shard, while it is in one of the pipeline's buffers."""

    tensor: torch.Tensor

    def read(self) -> torch.Tensor:
        return self.tensor

    def write(self, values: torch.Tensor) -> None:
        if values.data_ptr() != self.tensor.data_ptr():
            self.tensor.copy_(values)


class _PieceTier(Tier):
    """Takes the new state of a piece, until the pipeline writes it out."""

    def put(self, values: torch.Tensor) -> Slot:
        return _PieceSlot(values)


class _ShardJob:
    """Updates one shard piece by piece, with the optimizer's own code."""

    def __init__(self, step: Step, shard: ShardUpdate) -> None:
        self._step, self._shard = step, shard
        self._scalars = {key: value for key, value in shard.state.items() if not isinstance(value, Slot)}
        self._keys = {f"{_STATE}{key}": key for key in shard.state.keys() - self._scalars.keys()}
        self._slots = {name: shard.state[key] for name, key in self._keys.items()}
        self._slots |= {"weight": shard.weight, "grad": shard.grad} | (
            {"working": shard.working} if shard.working else {}
        )
        self._sources = {name: source_of(slot) for name, slot in self._slots.items()}
        self._grad_scale = float(shard.grad_scale)
        count_traffic(step.events, shard, self._sources)

    @property
    def job(self) -> Job:
        functions: Any = {"update": self._update, "create": self._create, "finish": self._finish}
        return Job(numel=self._shard.numel, sources=self._sources, overwritten=["working"], **functions)

    def _update(self, tensors: Tensors, last: bool) -> Tensors:
        """Every piece starts from the same counters, so they advance once."""
        slots = {name: _PieceSlot(tensor) for name, tensor in tensors.items()}
        scalars = self._scalars if last else copy.deepcopy(self._scalars)
        piece = attrs.evolve(
            self._shard,
            numel=len(tensors["weight"]),
            weight=slots["weight"],
            working=slots.get("working"),
            grad=slots["grad"],
            grad_scale=self._grad_scale,
            state=scalars | {self._keys[name]: slot for name, slot in slots.items() if name in self._keys},
            tier=_PieceTier(),
        )
        self._step.run([piece])
        changed: Tensors = {name: tensors[name] for name in ("weight", "working") if name in tensors}
        for key, value in piece.state.items():
            if isinstance(value, Slot):
                self._keys[f"{_STATE}{key}"], changed[f"{_STATE}{key}"] = key, value.read()
        if last:
            self._shard.state = piece.state
        return changed

    def _create(self, name: str, dtype: torch.dtype) -> Source:
        self._slots[name] = self._shard.new_state(self._keys[name], dtype)
        if isinstance(source := source_of(self._slots[name]), DiskSlot):
            self._step.events.moved("to disk", source.size, self._shard.parameter)
        return source

    def _finish(self) -> None:
        state = self._shard.state
        state.update({key: self._slots[name] for name, key in self._keys.items() if isinstance(state.get(key), Slot)})
        for name, source in self._sources.items():
            if name != "grad" and isinstance(source, torch.Tensor):
                self._slots[name].write(source)
