"""Keeps the engine's memory on a device safe when it was allocated on one stream and is used on another.

Once freed, memory is reused in the order of the stream that allocated it, unless it was recorded for others. That
stream may be a deputy thread's, or the one that the script was on earlier, as in `prepare`.
"""

import torch

from zcore._runtime.storage.units import Inventory


class TrainingStream:
    """The stream that the script was on at its last meeting. The CPU has none."""

    def __init__(self, inventory: Inventory, device: torch.device) -> None:
        self._inventory, self._device = inventory, device
        self._stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)

    def follow(self) -> None:
        """Call it on the training thread."""
        if self._stream is not None and (current := torch.accelerator.current_stream(self._device)) != self._stream:
            self._stream = current
            self.record_memory()

    def record_memory(self) -> None:
        """All shards and resident weights will wait for it when they are freed."""
        assert self._stream is not None
        for unit in self._inventory.units:
            shards = [tensor for role in unit.shards.values() for shard in list(role) for tensor in shard.memory()]
            for tensor in [*shards, *(store.whole for store in unit.stores)]:
                if tensor is not None and not tensor.is_cpu:
                    tensor.record_stream(self._stream)
