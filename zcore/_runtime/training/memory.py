"""The `zcore.Memory` that a placement strategy is given. What it calls a unit's part is a *role* elsewhere."""

import itertools
from collections.abc import Collection, Mapping

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.placement import Holdings
from zcore._runtime.control.gate import Gate
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.storage.capacities import Capacities
from zcore._runtime.storage.host_memory import resident_bytes, trim_heap
from zcore._runtime.storage.tiers import Tiers
from zcore._runtime.storage.units import ROLES, Gathering, Inventory
from zcore._runtime.training.rebalancer import Rebalancer


@attrs.define(eq=False)
class EngineMemory:
    """Counts what this rank holds in each tier. The protocol says what each member means."""

    _gate: Gate
    _capacities: Capacities
    _tiers: Tiers
    _inventory: Inventory
    _residency: Residency
    _rebalancer: Rebalancer
    _models: Collection[torch.nn.Module]
    incoming: int = attrs.field(default=0, init=False)
    """The bytes of plain host parameters that are about to be sharded."""

    @property
    def device(self) -> torch.device:
        return self._tiers.device

    @property
    def capacities(self) -> Mapping[str, int]:
        return self._capacities.by_tier

    @property
    def enforced(self) -> bool:
        return self._capacities.enforced

    @property
    def busy(self) -> bool:
        return self._gate.is_busy_here()

    def keep_margin(self) -> None:
        self._capacities.keep_margin()

    def setting(self, tier: str) -> str:
        return self._capacities.setting(tier)

    def has_room(self, size: int) -> bool:
        return self._capacities.has_room(size)

    def overhead(self) -> int:
        if self._capacities.limit_tensors_only:
            return 0
        held = self.holdings("host")
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in held.placed}
        trim_heap()
        return max(resident_bytes() - sum(storages.values()) - self.incoming, 0)

    def holdings(self, tier: str) -> Holdings:
        tiers, wanted = self._tiers, self._tiers[tier]
        on_device, sizes = wanted is tiers["device"], dict.fromkeys([*ROLES, "masters"], 0)
        placed: list[torch.Tensor] = []
        passing: list[torch.Tensor] = []
        for unit, role in itertools.product(self._inventory.units, ROLES):
            for shard in unit.shards[role]:
                if tiers[shard.tier] is wanted and shard.slot is not None:
                    sizes[role] += shard.nbytes * (role != "weights")
                    placed += shard.memory()
        for weight in self._inventory.weights:
            data = weight.data
            if on_device and (whole := data.part.whole) is not None:
                sizes["weights"] += whole.nbytes
                (placed if weight.unit.stays_whole else passing).append(whole)
            elif tiers[data.shard.tier] is wanted:
                sizes["weights"] += data.shard.nbytes
            if data.master is not None and tiers[data.master.shard.tier] is wanted:
                sizes["masters"] += data.master.shard.nbytes
            if on_device and weight.unreduced is not None:
                sizes["gradients"] += weight.unreduced.nbytes
                (placed if weight.unit.keeps_gradients else passing).append(weight.unreduced)
        buffers = set() if tier in tiers.added else {buffer for model in self._models for buffer in model.buffers()}
        buffers = {b for b in buffers if b.device == wanted.device and type(b) is torch.Tensor and not b.is_sparse}
        states = sizes.pop("optimizer") - sizes["masters"]
        passing += buffers
        return Holdings(**sizes, states=states, buffers=sum(b.nbytes for b in buffers), placed=placed, passing=passing)

    def placed(self, tier: str) -> dict[tuple[int, str], int]:
        tiers, found = self._tiers, dict[tuple[int, str], int]()
        for unit in self._inventory.units:
            info = unit.info
            sizes = {"weights": info.weights, "gradients": info.gradients, "optimizer": info.masters + info.states}
            here = {role: sizes[role] for role in ROLES if tiers[unit.tiers[role]] is tiers[tier]}
            if tiers[tier] is tiers["device"] and unit.stays_whole:
                if unit.gathering is Gathering.ALWAYS or unit.pins:  # no eviction would free them
                    here.pop("weights", 0)
                elif any(store.whole is not None and not self._residency.is_in_window(store) for store in unit.stores):
                    here["gathered"] = max(info.gathered - here.get("weights", 0), 0)
            if tiers[tier] is tiers["device"] and unit.keeps_gradients:
                here["unreduced"] = info.whole_gradients
            found |= {(unit.index, role): size for role, size in here.items()}
        return found

    def evict(self, unit: int, part: str, tier: str) -> None:
        units = self._inventory.units
        if tier not in self._tiers or part not in (*ROLES, "gathered", "unreduced") or not 0 <= unit < len(units):
            raise ZcoreError(f'There is no part "{part}" of unit {unit} to evict to a tier "{tier}".')
        if part == "unreduced":
            self._rebalancer.stop_keeping_gradients(units[unit])
        else:
            self._rebalancer.evict(units[unit], "weights" if part == "gathered" else part, tier)

    def release(self) -> bool:
        return self._rebalancer.release()

    def stop_overlapping(self) -> bool:
        return self._rebalancer.stop_overlapping()
