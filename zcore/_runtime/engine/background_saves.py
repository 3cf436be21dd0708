"""The `zcore.BackgroundSaver` that a checkpoint format is given."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, cast

import attrs
import torch

from zcore._kernel.checkpoints import HeldTensor, LocalShard
from zcore._kernel.encoding import Encoding
from zcore._runtime.control.gate import Gate, Phase
from zcore._runtime.control.peers import Peers
from zcore._runtime.control.tasks import Task
from zcore._runtime.storage.snapshot import Snapshot
from zcore._runtime.storage.stores import GradientStore, Store


@attrs.define(eq=False)
class BackgroundSaves:
    """The protocol says what each of its members means."""

    _gate: Gate
    _peers: Peers
    _snapshot: Snapshot

    def hold_shard(self, shard: LocalShard, is_steady: bool) -> HeldTensor:
        form, count = shard.compact_form or shard.dtype, shard.span.stop - shard.span.start
        count, itemsize = (form.size(count), 1) if isinstance(form, Encoding) else (count, form.itemsize)
        slot = cast(Store, shard.identity).exact.shard
        if slot.is_scaled() or isinstance(shard.identity, GradientStore):  # backward adds to one unannounced
            return self.hold(shard.read_compact or shard.read, count * itemsize)
        return self._snapshot.hold_shard(slot, count, count * itemsize, is_steady)

    def hold(self, read: Callable[[], torch.Tensor], size: int) -> HeldTensor:
        return self._snapshot.hold(lambda: iter([read()]), size)

    def start(
        self, subject: str, write: Callable[[], Any], commit: Callable[[Sequence[Any]], None], close: Callable[[], None]
    ) -> Future[None]:
        try:
            work = self._gate.run("engine.save", Phase.BUSY, Phase.OPERATION, self._what_is_left, write)
            return self._peers.tasks.start(self._peers.number, Task(subject, work, commit, close))
        except BaseException:
            if not self._peers.tasks.is_running():  # else it would remove files that are about to be committed
                close()
            raise

    def wait(self) -> None:
        with self._peers.observers.during("disk", "the last save"):
            self._peers.tasks.wait()

    def drop_unstarted(self) -> None:
        """What a save has held before it failed."""
        if not self._peers.tasks.is_running():
            self._snapshot.close()

    def _what_is_left(self, write: Callable[[], Any]) -> Callable[[], Any]:
        """Make safe the tensors that the engine does not see change, if need be by writing everything now."""
        try:
            if self._snapshot.copy_unwatched():
                return functools.partial(self._write, write)
            written = write()
        except Exception as error:  # the other ranks must learn of it
            return functools.partial(self._fail, error)
        self._snapshot.close()
        return lambda: written

    def _write(self, write: Callable[[], Any]) -> Any:
        try:
            self._snapshot.begin_writing()
            return write()
        finally:
            self._snapshot.close()

    def _fail(self, error: Exception) -> None:
        self._snapshot.close()
        raise error
