"""Copies pieces of tensors between a device and pinned host memory, each direction on a stream of its own."""

import contextlib
from collections.abc import Mapping

import torch

Tensors = dict[str, torch.Tensor]


class Staging:
    """It only copies, and so launches no kernel. torch's allocator keeps the pinned buffers for reuse."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._down, self._up = torch.Stream(device), torch.Stream(device)
        self._has_streams = self._down.stream_id != self._up.stream_id  # a backend without gives its only one

    def follow_the_computation(self) -> None:
        """Put all later copies behind the work that this thread has queued so far."""
        for stream in (self._down, self._up) if self._has_streams else ():
            stream.wait_stream(torch.accelerator.current_stream(self.device))

    def buffer_for(self, piece: torch.Tensor) -> torch.Tensor:
        return torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=self._has_streams)

    def download(self, pieces: Mapping[str, torch.Tensor], buffers: Tensors) -> torch.Event | None:
        """Keep both alive until the event, if there is one."""
        return self._copy(self._down, pieces, buffers)

    def upload(self, buffers: Mapping[str, torch.Tensor], pieces: Tensors) -> torch.Event | None:
        """Likewise."""
        return self._copy(self._up, buffers, pieces)

    def value_of(self, scalar: torch.Tensor) -> float:
        """`float`, with no use of the computation's stream."""
        buffer = self.buffer_for(scalar)
        wait_for(self.download({"": scalar}, {"": buffer}))
        return float(buffer)

    def _copy(self, stream: torch.Stream, sources: Mapping[str, torch.Tensor], targets: Tensors) -> torch.Event | None:
        with stream if self._has_streams else contextlib.nullcontext():
            for name, source in sources.items():
                targets[name].copy_(source, non_blocking=self._has_streams)
        return stream.record_event() if self._has_streams else None


def wait_for(event: torch.Event | None) -> None:
    if event is not None:
        event.synchronize()
