"""Stores: tensors that are sharded over ranks for as long as they live. Those of weights are in units.py."""

import enum
from collections.abc import Callable, Sequence

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.messages import UNFILLED
from zcore._runtime.storage.meshes import LocalMesh
from zcore._runtime.storage.slots import ShardSlot
from zcore._runtime.storage.sources import Source
from zcore._torch.layout import Layout


class Contents(enum.Enum):
    """What is known of a store's values."""

    UNFILLED = enum.auto()  # it was built on the meta device, and has not been loaded or overwritten since
    ZEROED = enum.auto()  # by `zero_()`, with nothing added since
    VALUES = enum.auto()


class SinceCheck(enum.Enum):
    """Under fp16: what the user has done to a gradient since it was checked for overflow."""

    UNCHANGED = enum.auto()
    EDITED = enum.auto()  # as by a clamp, in place or not, which may hide an overflow
    CLEARED = enum.auto()  # by `zero_` or `fill_`, which discards one


class Store(Source):
    """This rank has one shard of it. A store of this very class is optimizer state."""

    key: str | None = None
    """Its name on all ranks, once it is in the catalog."""
    _on_drop: Callable[[str], None] | None = None

    def __init__(
        self, name: str, layout: Layout, dtype: torch.dtype, device: torch.device, mesh: LocalMesh, shard: ShardSlot
    ) -> None:
        super().__init__(layout, dtype, device)
        self.name, self.mesh, self.shard = name, mesh, shard
        self.contents = Contents.VALUES

    def __del__(self) -> None:
        if self.key is not None and self._on_drop is not None:
            self._on_drop(self.key)

    @property
    def exact(self) -> "Store":
        """Its fp32 master if it has one, and else itself."""
        return self

    @property
    def part(self) -> "Store":
        """What a pass gathers of it: all, unless it is a weight whose mesh has parts."""
        return self

    @property
    def family(self) -> Sequence["Store"]:
        """Itself, and the master or working copy that changes with it."""
        return (self,)

    @property
    def shard_numel(self) -> int:
        """With padding."""
        return self.mesh.shard_size(self.numel)

    @property
    def span(self) -> slice:
        """The elements that this rank holds."""
        return self.mesh.held_by(self.mesh.index, self.numel)

    def enrol(self, key: str, on_drop: Callable[[str], None]) -> None:
        self.key, self._on_drop = key, on_drop

    def mark(self, contents: Contents) -> None:
        for each in self.family:
            each.contents = each.part.contents = contents

    def require_filled(self) -> None:
        if self.contents is Contents.UNFILLED:
            raise ZcoreError(f"{self.name} {UNFILLED}")


class EarlyStore(Store):
    """A parameter that was made under `engine.init()` and is not prepared yet. Rank 0's writes to it win."""


class GradientStore(Store):
    """The mean of a weight's gradient over the ranks."""

    may_be_shared = False
    """Whether it has been assigned to a `.grad`, so that two weights may have it."""
    since_check = SinceCheck.EDITED
    additions = 0
    """The sums that were added to its first values since it was made or zeroed: one for each further micro-batch."""

    def note_write(self) -> None:
        if self.since_check is SinceCheck.UNCHANGED:
            self.since_check = SinceCheck.EDITED
