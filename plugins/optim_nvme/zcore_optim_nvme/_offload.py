"""`offload="host"`: optimizer state lives in host memory, and Adam runs there on the native kernel."""

from collections.abc import Mapping, Sequence

from zcore import OffloadStrategy, ShardUpdate, Step, ZcoreError
from zcore_optim_nvme._disk.queue import Queue
from zcore_optim_nvme._native_step import NativeStep, divide
from zcore_optim_nvme._staging import Staging


class HostOffload(OffloadStrategy):
    """Any other optimizer, and any option that the kernel lacks, runs on the host as it is.

    With `overlap`, the kernel's part of a step goes on after `step()` has returned.
    """

    state_tier: str | Mapping[str, float] | None = "host"
    _name, _overlaps = "host", False
    _staging: Staging | None = None

    def __init__(self, overlap: bool = False) -> None:
        if not isinstance(overlap, bool):
            raise ZcoreError(f'offload "{self._name}": overlap={overlap!r} is not valid. Use true or false.')
        self._overlaps = overlap

    def update(self, step: Step) -> None:
        native, others = divide(step)
        step.run(others)
        self._update_natively(step, native, None)

    def _update_natively(self, step: Step, shards: Sequence[ShardUpdate], queue: Queue | None) -> None:
        if not shards:
            return
        native = NativeStep(step, shards, queue, self._staging_for(step))
        if self._overlaps:
            step.defer(shards, native.apply)
        else:
            for _ in native.apply(shards):
                pass

    def _staging_for(self, step: Step) -> Staging | None:
        if step.device.type == "cpu":
            return None
        if self._staging is None or self._staging.device != step.device:
            self._staging = Staging(step.device)
        self._staging.follow_the_computation()
        return self._staging
