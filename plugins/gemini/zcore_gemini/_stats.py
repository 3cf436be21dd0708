"""The memory statistics of the measuring step."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import attrs
import torch

import zcore
from zcore_gemini._meters import LiveBytes, Meter, meter_for

TIERS = ("device", "host")
_T = TypeVar("_T")


@attrs.define
class _Record:
    """One period in one tier."""

    held: zcore.Holdings
    """At its start."""
    non_model: int = 0


class MemStatsCollector:
    """What each period of the measuring step held and needed, in bytes. It is at `engine.placement.stats`."""

    def __init__(self, memory: zcore.Memory) -> None:
        self.periods: list[zcore.Period] = []
        self._memory = memory
        self._meters: dict[str, Meter] = {"device": meter_for(memory.device)}
        self._meters["host"] = self._meters["device"] if memory.device.type == "cpu" else LiveBytes(torch.device("cpu"))
        self._records: dict[str, list[_Record]] = {tier: [] for tier in TIERS}
        self._baselines: dict[str, tuple[int, int]] = {}  # while a period is open: what is placed, and all that is held
        self._needs = dict.fromkeys(TIERS, 0)  # the most bytes at once, besides what is placed
        self._highest = 0  # on the device
        self._least = 0  # what the device would have needed, with all recomputed that can be
        self._recomputable: Callable[[], int] = lambda: 0
        self._recomputable_before = 0  # at the baseline

    def model_data_list(self, tier: str) -> list[int]:
        """The weights at each period's start: each once, at its shard's size, or whole while it is gathered."""
        return [held.weights for held in self.holdings_list(tier)]

    def non_model_data_list(self, tier: str) -> list[int]:
        """Each period's peak, less all that the engine held at its start."""
        self._fold()
        return [record.non_model for record in self._of(tier)]

    def holdings_list(self, tier: str) -> list[zcore.Holdings]:
        """The weights, masters, gradients, optimizer states and buffers at each period's start."""
        return [record.held for record in self._of(tier)]

    def _of(self, tier: str) -> list[_Record]:
        if tier not in TIERS:
            raise zcore.ZcoreError(f'There are no statistics for {tier!r}. Ask for "device" or "host".')
        return self._records[tier]

    def _restart(self, forget: bool = False) -> None:
        self._stop()
        if forget:
            self._needs, self._highest, self._least = dict.fromkeys(TIERS, 0), 0, 0
        self.periods, self._records = [], {tier: [] for tier in TIERS}

    def _enter(self, period: zcore.Period) -> None:
        self._fold()
        holdings = self._count_holdings()
        new = {tier: _Record(attrs.evolve(held, placed=(), passing=())) for tier, held in holdings.items()}
        # At once and before the baselines, so that an interrupt leaves no open period without its records.
        self.periods, self._records = [*self.periods, period], {t: [*self._records[t], new[t]] for t in TIERS}
        self._rebase(holdings)

    def _stop(self) -> None:
        self._fold()
        self._baselines = {}

    def _fold(self) -> None:
        """Take the peak so far into the open period."""
        for tier, (placed, held) in self._baselines.items():
            peak, record = self._meters[tier].peak(), self._records[tier][-1]
            record.non_model = max(record.non_model, peak - held)
            self._needs[tier] = max(self._needs[tier], peak - placed)
        if self._baselines:
            peak, (placed, _) = self._meters["device"].peak(), self._baselines["device"]
            self._highest = max(self._highest, peak)
            self._least = max(self._least, peak - placed - min(self._recomputable_before, self._recomputable()))

    @contextlib.contextmanager
    def _holdings_change(self) -> Iterator[None]:
        self._fold()
        try:
            yield
        finally:
            holdings = self._count_holdings()
            if self._baselines:
                self._rebase(holdings)

    @contextlib.contextmanager
    def _activations_leave(self) -> Iterator[None]:
        """The peak so far was reached with them."""
        self._fold()
        try:
            yield
        finally:
            self._start_a_new_peak()

    def _with_its_growth(self, call: Callable[[], _T]) -> tuple[_T, int]:
        """The result, and the most bytes that the call added to the device. That is 0 unless a period is open."""
        if not self._baselines:
            return call(), 0
        self._fold()
        self._start_a_new_peak()
        before = self._meters["device"].used()
        return call(), max(self._meters["device"].peak() - before, 0)

    def _start_a_new_peak(self) -> None:
        if self._baselines:
            self._recomputable_before = self._recomputable()
            self._meters["device"].reset_peak()

    def _rebase(self, holdings: dict[str, zcore.Holdings]) -> None:
        """Measure on from what the engine holds now, as after an eviction."""
        self._recomputable_before = self._recomputable()
        for tier, held in holdings.items():
            self._baselines[tier] = bytes_of(held.placed), bytes_of([*held.placed, *held.passing])
            self._meters[tier].reset_peak()

    def _count_holdings(self) -> dict[str, zcore.Holdings]:
        holdings = {tier: self._memory.holdings(tier) for tier in TIERS}
        for tier, held in holdings.items():
            if isinstance(meter := self._meters[tier], LiveBytes):
                for tensor in (*held.placed, *held.passing):
                    meter.note(tensor)
        return holdings


def bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
