"""Makes room for compiled blocks, whose allocations no mode sees and nothing can retry."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from zcore_gemini import _torch_private as private
from zcore_gemini._activations.keeper import Keeper
from zcore_gemini._watcher import MemoryWatcher


class CompiledBlocks:
    """Each is taken to save what the one before it did, and to need as much again while it runs."""

    def __init__(self, watcher: MemoryWatcher, keeper: Keeper) -> None:
        self._watcher, self._keeper = watcher, keeper
        self._saves = 0  # the bytes of the last block, if that was compiled

    def begin_pass(self) -> None:
        self._saves = self._keeper.headroom = 0

    def enter(self) -> None:
        self._keeper.unrecorded.clear()
        if self._saves:
            self._watcher.make_room(2 * self._saves)
            self._watcher.expect_tensor(self._saves)

    def leave(self, nodes: Sequence[Any], output: Any, saved: int) -> None:
        """A block has made these nodes of the graph, and saved that many bytes."""
        compiled = [node for node in nodes if private.is_compiled(node)]
        self._saves = saved if compiled else 0
        if not compiled:
            return
        made = private.tensors_in([output, [held.memory for held in self._keeper.unrecorded]])
        for tensor in filter(self._keeper.is_plain, made):
            self._watcher.gauge.note(tensor)
        for node in compiled:
            node.register_prehook(functools.partial(self._before_backward, saved))

    @torch.compiler.disable
    def _before_backward(self, saved: int, gradients: object) -> None:
        self._keeper.headroom = saved
        self._watcher.make_room(2 * saved)  # what it saved may have to come back first
