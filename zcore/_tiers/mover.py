"""Keeps each unit's shards in their tiers. It is the `Memory` that a placement strategy is given."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs
import torch

from zcore import _memory
from zcore import _torch_private as private
from zcore._errors import ZcoreError
from zcore._runtime.gate import access
from zcore._runtime.units import PARTS, Unit
from zcore._sizes import format_size
from zcore._strategies.placement import Holdings, UnitPlacement
from zcore._strategies.tiers import MemorySlot, Slot, Tier
from zcore._tensors.store import Cell
from zcore._tiers.device_memory import DeviceMemory

if TYPE_CHECKING:
    from zcore._runtime.runtime import Runtime


class Mover:
    def __init__(self, runtime: "Runtime", device_memory: DeviceMemory | None) -> None:
        self._runtime, self.device = runtime, runtime.device
        self.capacities = {name: tier.capacity for name, tier in runtime.tiers.items()}
        self.incoming = 0  # the bytes of plain host parameters that are about to be sharded
        self.gate = runtime.gate
        self._device_memory = device_memory
        self.enforced = device_memory is not None and device_memory.enforced

    def measure_the_device(self) -> None:
        if self._device_memory is not None:
            self._device_memory.measure_again()
            self._adopt_capacity(self._device_memory.capacity)

    def put(self, unit: Unit, part: str, values: torch.Tensor, factor: float = 1.0) -> Cell:
        cell = self._add(unit, part, lambda tier: self._slot(tier, part, values), values.numel(), values.dtype)
        cell.factor = factor
        return cell

    def zeros(self, unit: Unit, part: str, numel: int, dtype: torch.dtype) -> Cell:
        return self._add(unit, part, lambda tier: self._runtime.tiers[tier].zeros(numel, dtype), numel, dtype)

    def put_early(self, shard: torch.Tensor) -> Cell:
        """For a shard with no placement yet: where it is, unless the host is half full and there is a further tier."""
        further = list(self._runtime.tiers.values())[2:]
        crowded = further and shard.is_cpu and not self.has_room(shard.nbytes + self.capacities["host"] // 2)
        return Cell(further[0].put(shard) if crowded else MemorySlot(shard))

    def adopt(self, placements: Sequence[UnitPlacement]) -> None:
        """Move the units to their new places, making room before filling it. Collective."""
        runtime = self._runtime
        pairs = list(zip(runtime.units, placements, strict=True))
        runtime.pager.clear()
        if any((u.placement.keep_gathered, u.placement.prefetch) != (p.keep_gathered, p.prefetch) for u, p in pairs):
            runtime.passes.forget_schedules()
        for unit, placement in pairs:
            unit.placement = placement
            if unit.always_whole and runtime.settings.stage == 3 and not placement.keep_gathered:
                unit.always_whole = False
                self._let_go(unit)
        depth = {name: list(runtime.tiers.values()).index(tier) for name, tier in runtime.tiers.items()}
        for outwards, unit, part in itertools.product((True, False), runtime.units, PARTS):
            if (depth[tier := getattr(unit.placement, part)] > depth[unit.tiers[part]]) is outwards:
                self._move(unit, part, tier)
        if runtime.settings.stage == 3:
            kept = [unit for unit in runtime.units if unit.placement.keep_gathered]
            for unit in kept:
                unit.always_whole = True
            runtime.pager.refresh(store for unit in kept for store in unit.stores)
        runtime.pool.empty_out()
        runtime.transfers.pinned.empty_out()

    # The rest is `zcore.Memory`.

    def keep_margin(self) -> None:
        if self._device_memory is not None:
            self._device_memory.keep_margin()
            self._adopt_capacity(self._device_memory.capacity)

    def setting(self, tier: str) -> str:
        tiers, size = self._runtime.tiers, format_size(self.capacities[tier])
        if tier not in ("device", "host"):
            return f'The capacity of {size} in the tier "{tier}"'
        if tiers["device"] is tiers["host"]:
            tier = "device" if self._runtime.settings.device_memory == self.capacities[tier] else "host"
        return f"{tier}_memory={size}"

    def overhead(self) -> int:
        if self.setting("host").startswith("device"):
            return 0  # `device_memory` limits tensors only
        held = self.holdings("host")
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in held.placed}
        _memory.trim()
        return max(_memory.resident() - sum(storages.values()) - self.incoming, 0)

    def has_room(self, size: int) -> bool:
        most = self.capacities["host"] - size
        if self.setting("host").startswith("device") or _memory.resident() <= most:
            return True
        _memory.trim()
        return _memory.resident() <= most

    def holdings(self, tier: str) -> Holdings:
        runtime, wanted = self._runtime, self._runtime.tiers[tier]
        on_device, sizes = wanted is runtime.tiers["device"], dict.fromkeys([*PARTS, "masters"], 0)
        placed: list[torch.Tensor] = []
        passing: list[torch.Tensor] = []
        for unit, part in itertools.product(runtime.units, PARTS):
            for cell in unit.cells[part]:
                if runtime.tiers[cell.tier] is wanted and cell.slot is not None:
                    sizes[part] += cell.nbytes * (part != "weights")
                    placed += [cell.slot.tensor] if isinstance(cell.slot, MemorySlot) else []
        for weight in runtime.weights:
            data = weight.data
            if on_device and (whole := data.part.whole) is not None:
                sizes["weights"] += whole.nbytes
                (placed if weight.unit.always_whole else passing).append(whole)
            elif runtime.tiers[data.cell.tier] is wanted:
                sizes["weights"] += data.cell.nbytes
            if data.master is not None and runtime.tiers[data.master.cell.tier] is wanted:
                sizes["masters"] += data.master.cell.nbytes
            if on_device and weight.unreduced is not None:
                sizes["gradients"] += weight.unreduced.nbytes
                passing.append(weight.unreduced)
        buffers = {b for model in runtime.models for b in model.buffers()} if tier in ("device", "host") else set()
        buffers = {b for b in buffers if b.device == wanted.device and type(b) is torch.Tensor and not b.is_sparse}
        states = sizes.pop("optimizer") - sizes["masters"]
        passing += buffers
        return Holdings(**sizes, states=states, buffers=sum(b.nbytes for b in buffers), placed=placed, passing=passing)

    def placed(self, tier: str) -> dict[tuple[int, str], int]:
        tiers, found = self._runtime.tiers, dict[tuple[int, str], int]()
        for unit in self._runtime.units:
            info = unit.info
            sizes = {"weights": info.weights, "gradients": info.gradients, "optimizer": info.masters + info.states}
            here = {part: sizes[part] for part in PARTS if tiers[unit.tiers[part]] is tiers[tier]}
            if tiers[tier] is tiers["device"] and unit.always_whole:
                if self._runtime.settings.stage < 3 or unit.pins:
                    here.pop("weights", 0)
                elif any(store.whole is not None and store.residence is None for store in unit.stores):
                    here["gathered"] = max(info.gathered - here.get("weights", 0), 0)
            found |= {(unit.index, part): size for part, size in here.items()}
        return found

    @access("an eviction")
    def evict(self, unit: int, part: str, tier: str) -> None:
        runtime = self._runtime
        if tier not in runtime.tiers or part not in (*PARTS, "gathered") or not 0 <= unit < len(runtime.units):
            raise ZcoreError(f'There is no part "{part}" of unit {unit} to evict to a tier "{tier}".')
        with private.unobserved():
            chosen = runtime.units[unit]
            self._move(chosen, "weights" if part == "gathered" else part, tier)
            if part in ("gathered", "weights") and runtime.settings.stage == 3 and chosen.always_whole:
                self._let_go(chosen)

    def release(self) -> bool:
        self._runtime.pool.empty_out()
        return self._runtime.pager.release(lambda unit: True)

    def _adopt_capacity(self, capacity: int) -> None:
        self.capacities["device"] = self._runtime.tiers["device"].capacity = capacity

    def _add(self, unit: Unit, part: str, make: Callable[[str], Slot], numel: int, dtype: torch.dtype) -> Cell:
        tier = unit.tiers[part]
        try:
            cell = Cell(make(tier), tier=tier, nbytes=numel * dtype.itemsize, dtype=dtype)
        except torch.OutOfMemoryError:
            if unit.tiers[part] == tier:
                raise
            return self._add(unit, part, make, numel, dtype)
        unit.cells[part].add(cell)
        if unit.tiers[part] != tier:  # making room for it has evicted its own part
            self._move_cell(cell, part, unit.tiers[part])
        return cell

    def _let_go(self, unit: Unit) -> None:
        for store in () if unit.pins else unit.stores:
            slot, whole = store.cell.slot, store.whole
            self._runtime.pager.forget(store)
            # A shard that is a view of the whole would keep it alive.
            if isinstance(slot, MemorySlot) and whole is not None and slot.tensor.nbytes < whole.nbytes:
                shared = private.storage_id(slot.tensor) == private.storage_id(whole)
                slot.tensor = slot.tensor.clone() if shared else slot.tensor

    def _move(self, unit: Unit, part: str, tier: str) -> None:
        unit.tiers[part] = tier
        for cell in list(unit.cells[part]):
            self._move_cell(cell, part, unit.tiers[part])

    def _move_cell(self, cell: Cell, part: str, tier: str) -> None:
        """The copy is complete before it takes the old slot's place, so a failure or another thread sees no half."""
        tiers = self._runtime.tiers
        if cell.slot is not None and tiers[cell.tier] is not tiers[tier]:
            slot = self._slot(tier, part, cell.read(), wait=True)
            cell.slot, cell.tier = slot, tier

    def _slot(self, tier: str, part: str, values: torch.Tensor, wait: bool = False) -> Slot:
        if tier != "host" or part == "optimizer":  # that is updated where it lies, so it need not be pinned
            return self._runtime.tiers[tier].put(values)
        slot = self._runtime.transfers.pin(values)
        if wait:
            slot.read()
        return slot


@attrs.define(eq=False)
class StateTier(Tier):
    """The tier of a unit's optimizer state. What is put there can be moved, and its slot stays valid."""

    _mover: Mover
    _unit: Unit
    device: torch.device
    capacity: int

    def put(self, values: torch.Tensor) -> Slot:
        return self._mover.put(self._unit, "optimizer", values)

    def zeros(self, numel: int, dtype: torch.dtype) -> Slot:
        return self._mover.zeros(self._unit, "optimizer", numel, dtype)
