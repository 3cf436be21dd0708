"""`offload="nvme"`: optimizer state lives on disk, and any element-wise optimizer updates it piece by piece."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import attrs
import torch

from zcore import OffloadStrategy, ShardUpdate, Slot, Step, Tier
from zcore_optim_nvme._disk import pipeline
from zcore_optim_nvme._disk.tier import DiskSlot, DiskTier
from zcore_optim_nvme._errors import check_fraction
from zcore_optim_nvme._offload import update_in_memory

_STATE = "state "  # keeps the optimizer's keys apart from the other tensors' names


class NvmeOffload(OffloadStrategy):
    """`fraction` of the state is in `dir`, and the rest on the host. A placement may put more in the tier "disk"."""

    def __init__(self, dir: str | os.PathLike[str] | None = None, fraction: float = 1.0) -> None:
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
        return {"disk": self._disk}

    def update(self, step: Step) -> None:
        assert self._disk is not None
        with step.events.during("disk", "optimizer state"):  # what is not the update of a piece is waiting
            pipeline.run(self._disk.queue, (_ShardJob(step, shard).job for shard in step.shards))

    def close(self) -> None:
        if self._disk is not None:
            self._disk.close()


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
        self._sources = {name: _source(slot) for name, slot in self._slots.items()}
        self._grad_scale = float(shard.grad_scale)
        self._count("from disk", [s for name, s in self._on_disk().items() if name != "working" and not s.blank])

    @property
    def job(self) -> pipeline.Job:
        functions: Any = {"update": self._update, "create": self._create, "finish": self._finish}
        return pipeline.Job(numel=self._shard.numel, sources=self._sources, overwritten=["working"], **functions)

    def _update(self, tensors: pipeline.Tensors, last: bool) -> pipeline.Tensors:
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
        # One thread keeps up with a disk. More would spin between pieces, in the way of those that do the I/O.
        update_in_memory(self._step, [piece], not any(isinstance(each, DiskSlot) for each in self._sources.values()))
        changed: pipeline.Tensors = {name: tensors[name] for name in ("weight", "working") if name in tensors}
        for key, value in piece.state.items():
            if isinstance(value, Slot):
                self._keys[f"{_STATE}{key}"], changed[f"{_STATE}{key}"] = key, value.read()
        if last:
            self._shard.state = piece.state
        return changed

    def _create(self, name: str, dtype: torch.dtype) -> DiskSlot | torch.Tensor:
        self._slots[name] = self._shard.new_state(self._keys[name], dtype)
        return _source(self._slots[name])

    def _finish(self) -> None:
        state = self._shard.state
        state.update({key: self._slots[name] for name, key in self._keys.items() if isinstance(state.get(key), Slot)})
        for name, source in self._sources.items():
            if name != "grad" and isinstance(source, torch.Tensor):
                self._slots[name].write(source)
        self._count("to disk", [slot for name, slot in self._on_disk().items() if name != "grad"])

    def _on_disk(self) -> dict[str, DiskSlot]:
        return {name: source for name, source in self._sources.items() if isinstance(source, DiskSlot)}

    def _count(self, path: str, slots: list[DiskSlot]) -> None:
        """The pipeline goes past the engine's slots, so the engine cannot."""
        self._step.events.moved(path, sum(slot.numel * slot.dtype.itemsize for slot in slots), self._shard.parameter)


def _source(slot: Slot) -> DiskSlot | torch.Tensor:
    return own if isinstance(own := slot.resolve(), DiskSlot) else slot.read()
