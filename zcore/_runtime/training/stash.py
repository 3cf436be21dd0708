"""The `zcore.Stash` that an activation strategy is given."""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import torch

from zcore._kernel.activations import Stashed
from zcore._kernel.placement import Memory
from zcore._kernel.tiers import Slot
from zcore._runtime.control.observers import Observers
from zcore._runtime.storage.capacities import Capacities
from zcore._runtime.storage.pinned import PinnedSlot, Staging
from zcore._runtime.storage.tiers import describe
from zcore._runtime.tensor.dispatch import pass_on
from zcore._runtime.tensor.paged import PagedTensor, real
from zcore._torch.modes import unobserved
from zcore._torch.tensors import no_torch_dispatch

_HOST_MARGIN = 32  # one part in this many of the host stays free, for what the process allocates unseen


class EngineStash:
    """The protocol says what each member means."""

    def __init__(self, capacities: Capacities, staging: Staging, memory: Memory, observers: Observers) -> None:
        self._capacities, self._staging, self._memory, self._observers = capacities, staging, memory, observers
        self._device = memory.device
        self._held: Counter[str] = Counter()
        self._promised: dict[str, int] = {}
        self._copying: deque[tuple[torch.Event, Slot]] = deque()  # dropping a slot would wait for its copy
        self._reader = ThreadPoolExecutor(1, "zcore-stash")

    def put(self, values: torch.Tensor, name: str) -> Stashed | None:
        self._forget_finished_copies()  # whose buffers can then be used again
        size, tier = values.nbytes, self._nearest_with_room(values.nbytes)
        if tier is None:
            return None
        activity = "transfer" if tier == "host" else "disk"
        with self._observers.during(activity, name), unobserved(), no_torch_dispatch():
            if tier == "host":
                slot: Slot = self._staging.pin(values)
            else:
                slot = self._capacities.tiers[tier].new_slot(describe("activations", name, values), values)
        if isinstance(slot, PinnedSlot) and slot.written is not None:
            self._copying.append((slot.written, slot))
        self._observers.moved(f"to {tier}", size, name)
        self._held[tier] += size
        stashed = _Stashed(self, slot, tier, size, name)
        weakref.finalize(stashed, self._held.subtract, {tier: size}).atexit = False
        return stashed

    def is_weight(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, PagedTensor)

    def gathered(self, weight: torch.Tensor) -> torch.Tensor:
        return real(weight) if isinstance(weight, PagedTensor) else weight.detach()

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return pass_on(op, args, dict(kwargs))

    def before_step(self) -> None:
        self._promised.clear()
        self._copying.clear()

    def close(self) -> None:
        self._copying.clear()
        self._reader.shutdown()

    def start_reading(self, stashed: "_Stashed") -> Callable[[], torch.Tensor]:
        slot, observers = stashed.slot, self._observers
        observers.moved("to device" if stashed.tier == "host" else f"from {stashed.tier}", stashed.size, stashed.name)
        if isinstance(slot, PinnedSlot):
            with observers.during("transfer", stashed.name), unobserved():
                return self._start_upload(slot)
        reading = self._reader.submit(slot.read)

        def finish() -> torch.Tensor:
            with observers.during("transfer" if stashed.tier == "host" else "disk", stashed.name), unobserved():
                values = reading.result()
                return values.to(self._device) if values.device != self._device else values

        return finish

    def _start_upload(self, slot: PinnedSlot) -> Callable[[], torch.Tensor]:
        up, device = self._staging.up, self._device
        assert up is not None
        values = torch.empty_like(slot.tensor, device=device, pin_memory=False)
        up.wait_stream(torch.accelerator.current_stream(device))
        if slot.written is not None:
            up.wait_event(slot.written)
        with up:
            values.copy_(slot.tensor, non_blocking=True)
        values.record_stream(up)
        arrived = slot.uploaded = up.record_event()
        self._forget_finished_copies()
        self._copying.append((arrived, slot))

        def finish() -> torch.Tensor:
            torch.accelerator.current_stream(device).wait_event(arrived)
            return values

        return finish

    def _forget_finished_copies(self) -> None:
        while self._copying and self._copying[0][0].query():
            self._copying.popleft()

    def _nearest_with_room(self, size: int) -> str | None:
        capacities = self._capacities
        if not capacities.device_is_host and self._host_has_room(size):
            return "host"
        for tier in capacities.added:
            if self._promised_in(tier) + self._held[tier] + size <= capacities.by_tier[tier]:
                return tier
        return None

    def _host_has_room(self, size: int) -> bool:
        capacities, pool = self._capacities, self._staging.pool
        wanted = size + self._promised_in("host") + capacities.by_tier["host"] // _HOST_MARGIN
        if pool.has_idle(size) or capacities.has_room(wanted):
            return True
        self._copying.clear()
        pool.empty_out()
        return capacities.has_room(wanted)

    def _promised_in(self, tier: str) -> int:
        """What the placement has put there. The host's resident memory lacks only the gradients that are to come."""
        if tier not in self._promised:
            placed = self._memory.placed(tier).items()
            self._promised[tier] = sum(size for (_, part), size in placed if tier != "host" or part == "gradients")
        return self._promised[tier]


@attrs.define(eq=False)
class _Stashed:
    """One slot of the stash."""

    _stash: EngineStash
    slot: Slot
    tier: str
    size: int
    name: str

    def start_reading(self) -> Callable[[], torch.Tensor]:
        return self._stash.start_reading(self)
