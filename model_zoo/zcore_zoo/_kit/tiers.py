"""What the tiers that an offload adds must do. A placement may put anything there, whatever the offload itself does."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import zcore
from zcore_zoo._compare import compare
from zcore_zoo._kit.units import ManyUnits

_SIZES = (0, 1, 7, 70001)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def tiers_give_back_what_they_hold(make: Any, settings: Mapping[str, Any]) -> None:
    offload = make()
    tiers = offload.tiers()
    for name, tier in tiers.items():
        _try_slots(name, tier, offload.tolerance)
    offload.close()
    for name in tiers:
        compare(ManyUnits, under_test="offload", **settings, placement=_AllIn(name), precision="bf16", unit_size=0)


def _try_slots(name: str, tier: zcore.Tier, tolerance: float) -> None:
    """All are made before any is read, in case they share room."""
    held = []
    for number, (numel, dtype) in enumerate(itertools.product(_SIZES, _DTYPES)):
        values = (torch.arange(numel) % 29 + number).to(dtype)
        info = zcore.SlotInfo(kind="weights", parameter=f"weight{number}", numel=numel, dtype=dtype)
        written = tier.new_slot(info, values.to(tier.device) + 1)
        written.write(values.float())  # which may be any dtype
        held += [("was given", tier.new_slot(info, values.clone()), values), ("was written", written, values)]
        held += [("starts as", tier.new_slot(info, None), torch.zeros_like(values))]
    for how, slot, wanted in held:
        got = slot.read().cpu()
        is_alike = (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert is_alike and torch.allclose(got, wanted, rtol=0, atol=40 * min(tolerance, 0.1)), (
            f'A slot in "{name}" that {how} {len(wanted)} elements of {wanted.dtype} '
            f"reads as {list(got.shape)} {got.dtype}, with {got[:4].tolist()} for {wanted[:4].tolist()}."
        )


class _AllIn(zcore.PlacementStrategy):
    """Everything goes to one tier."""

    def __init__(self, tier: str) -> None:
        self._placement = zcore.UnitPlacement(weights=tier, gradients=tier, optimizer=tier)

    def place(self, units: Sequence[zcore.UnitInfo], budget: zcore.Budget) -> list[zcore.UnitPlacement]:
        return [self._placement] * len(units)
