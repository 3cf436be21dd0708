"""`offload="host"`: optimizer state lives in host memory, and Adam runs there on the native kernel."""

from collections.abc import Mapping, Sequence

import torch

from zcore import MakeSlot, OffloadStrategy, ShardUpdate, Slot, SlotInfo, Step, ZcoreError
from zcore_optim_nvme._native_step import ADAMS, NativeStep, dither_next_write, divide
from zcore_optim_nvme._small_state import STATES, TOLERANCES, SmallSlot
from zcore_optim_nvme._staging import Staging


class HostOffload(OffloadStrategy):
    """Any other optimizer, and any option that the kernel lacks, runs on the host as it is.

    With `overlap`, the kernel's part of a step goes on after `step()` has returned. `state` says how Adam's moments are
    kept.
    """

    state_tier: str | Mapping[str, float] | None = "host"
    _name, _overlaps = "host", False
    _valid_overlaps = (
        'Use true or false. "backward" needs the offload "nvme", since it keeps a second copy on the disk.'
    )
    _staging: Staging | None = None

    def __init__(self, overlap: object = False, state: str = "fp32") -> None:
        if not isinstance(overlap, bool):
            raise ZcoreError(f'offload "{self._name}": overlap={overlap!r} is not valid. {self._valid_overlaps}')
        self._overlaps, self._state = overlap, _state_named(self._name, state)
        self.tolerance = TOLERANCES[self._state]
        if self._state != "fp32":  # the engine has more work with a strategy that wraps any slot
            self.wrap_slot = self._wrap_moment  # type: ignore[method-assign]

    def update(self, step: Step) -> None:
        native, others = divide(step)
        dither_next_write(others)
        step.run(others)
        self._update_natively(step, native)

    def _wrap_moment(self, info: SlotInfo, make: MakeSlot) -> Slot | None:
        """A budget asks about other keys too, before it knows which there will be."""
        is_moment = info.kind == "states" and info.optimizer in ADAMS and info.key != "max_exp_avg_sq"
        return SmallSlot(self._state, info, make) if is_moment and info.dtype is torch.float32 else None

    def _update_natively(self, step: Step, shards: Sequence[ShardUpdate]) -> None:
        if not shards:
            return
        native = self._native_step(step, shards)
        if self._overlaps:
            step.defer(shards, native.apply)
        else:
            for _ in native.apply(shards):
                pass

    def _native_step(self, step: Step, shards: Sequence[ShardUpdate]) -> NativeStep:
        return NativeStep(step, shards, None, self._staging_for(step))

    def _staging_for(self, step: Step) -> Staging | None:
        if step.device.type == "cpu":
            return None
        if self._staging is None or self._staging.device != step.device:
            self._staging = Staging(step.device)
        self._staging.follow_the_computation()
        return self._staging


def _state_named(offload: str, state: object) -> str:
    spelling = "".join(filter(str.isalnum, str(state).lower()))
    name = {"float32": "fp32", "bfloat16": "bf16", "int8": "8bit"}.get(spelling.removeprefix("torch"), spelling)
    if name not in STATES:
        raise ZcoreError(f'offload "{offload}": state={state!r} is not valid. Use "fp32", "bf16" or "8bit".')
    return name
