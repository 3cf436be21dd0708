"""An open checkpoint, whose tensors are read only when they are asked for. It needs no engine."""

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from zcore import Encoding, LocalShard, ZcoreError, suggestion
from zcore._builtin.checkpoints import manifest, tensorfile, tree
from zcore._builtin.checkpoints.classes import Classes
from zcore._builtin.checkpoints.manifest import Damaged
from zcore._builtin.checkpoints.places import Place
from zcore._builtin.checkpoints.tensorfile import TensorFile, dtype_named
from zcore._torch.layout import Layout

PIECE = 1 << 22  # elements
_HOST = torch.device("cpu")


class Checkpoint:
    """A folder whose manifest has been read and checked."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder
        content = manifest.read(folder)
        self.ranks: int = content["ranks"]
        self.identity: int = content["crc32"]
        self.step: int | None = content.get("step")
        """If a series wrote it."""
        self._objects: Mapping[str, Any] = content["objects"]
        self._files: dict[str, TensorFile] = {}
        self._verified: set[str] = set()

    def names(self, kind: str | None = None) -> list[str]:
        return [n for n, entry in self._objects.items() if n != manifest.ENGINE and kind in (None, entry.get("kind"))]

    def entry(self, name: str) -> Mapping[str, Any]:
        if name not in self._objects:
            names = self.names()
            raise ZcoreError(f'{self.folder} has no "{name}".{suggestion(name, names)} It has: {", ".join(names)}.')
        return self._objects[name]

    def verify(self, names: Iterable[str], rank: int = 0, size: int = 1) -> None:
        """Check a rank's share of these objects' files, unless that has been done."""
        names = [name for name in names if name not in self._verified]
        files = [file for name in names for file in manifest.files_of(self.entry(name))][rank::size]
        with manifest.reading(self.folder):
            for file in files:
                if (actual := (path := self.folder / file["path"]).size()) is None:
                    raise Damaged(f"{path} is missing.")
                if actual != file["bytes"]:
                    raise Damaged(
                        f"{path} is {'truncated' if actual < file['bytes'] else 'altered'}: it has {actual} bytes, "
                        f"and the manifest claims {file['bytes']}."
                    )
            for file in files:
                if tensorfile.checksum(path := self.folder / file["path"]) != file["crc32"]:
                    raise Damaged(f"{path} has been altered: its checksum does not match.")
        self._verified.update(names)

    def state(self, name: str, rank: int, classes: Classes | None = None, device: torch.device = _HOST) -> Any:
        """What a rank saved of an object, with a `Saved` for each tensor."""
        entry = self.entry(name)

        def tensor(content: Mapping[str, Any]) -> Saved:
            key, spread = content["key"], dict[str, Any]()
            file_of = functools.partial(self._file, name, key)
            if "shape" in content:
                file_of(rank).require(key, manifest.size_of(content))
                about, spread = content, {"ranks": [rank], "parts": 1}
            else:
                about, spread = entry["tensors"][key], entry["spreads"][entry["tensors"][key]["spread"]]
            shape, dtype = torch.Size(about["shape"]), dtype_named(about["dtype"])
            layout = Layout.in_order(shape, about.get("order", range(len(shape))))
            encoding = manifest.encoding_of(entry, about)
            return Saved(self.folder, file_of, key, dtype, layout, spread["ranks"], spread["parts"], about, encoding)

        with manifest.reading(self.folder):
            decoder = tree.Decoder(tensor, classes or Classes(), device)
            return decoder.decode(json.loads(self._file(name, None, rank).metadata["state"]))

    def _file(self, name: str, key: str | None, rank: int) -> TensorFile:
        """The one of a rank's that has a tensor. With no key, its main one."""
        own = self.entry(name)["files"][rank]
        main = self._open(own["path"])
        return main if key is None or key in main or "frozen" not in own else self._open(own["frozen"]["path"])

    def _open(self, path: str) -> TensorFile:
        if path not in self._files:
            self._files[path] = TensorFile(self.folder / path)
        return self._files[path]


@attrs.frozen(eq=False)
class Saved:
    """One tensor of a checkpoint. It is a `zcore.StoredTensor`."""

    _folder: Place
    _file_of: Callable[[int], TensorFile]
    """Gives the file of a rank's that has its piece."""
    key: str
    dtype: torch.dtype
    layout: Layout
    _ranks: Sequence[int]
    _parts: int
    about: Mapping[str, Any]
    _encoding: Encoding | None

    @property
    def shape(self) -> torch.Size:
        return self.layout.shape

    @property
    def was_sharded(self) -> bool:
        return "spread" in self.about

    @property
    def was_master(self) -> bool:
        return bool(self.about.get("master"))

    def check(self, shard: LocalShard | None = None) -> None:
        span = shard.span if shard is not None and self._is_laid_out_as(shard) else slice(0, self.shape.numel())
        with manifest.reading(self._folder):
            for _ in self._pieces(span):
                pass

    def read_shard(self, shard: LocalShard, into: torch.Tensor) -> None:
        if self._is_laid_out_as(shard):
            self.read(shard.span.start, into)
        else:
            into.copy_(Layout(shard.shape, shard.strides).flatten(self.whole())[shard.span])

    def read(self, first: int, into: torch.Tensor) -> None:
        """Fill a flat host tensor of its dtype, from an element onwards in the order of memory."""
        with manifest.reading(self._folder):
            for file, offset, start, stop in self._pieces(slice(first, first + len(into))):
                self._read_piece(file, offset, into[start - first : stop - first])

    def whole(self) -> torch.Tensor:
        self.check()
        flat = torch.empty(self.shape.numel(), dtype=self.dtype, device="cpu")
        self.read(0, flat)
        return self.layout.view(flat)

    def in_pieces(self, length: int = PIECE) -> Iterator[torch.Tensor]:
        """Its elements in row-major order. One that was saved in another order is read whole."""
        if not self.layout.agrees_with(Layout.in_order(self.shape, range(len(self.shape)))):
            yield from self.whole().flatten().split(length)
            return
        for start in range(0, self.shape.numel(), length):
            piece = torch.empty(min(length, self.shape.numel() - start), dtype=self.dtype, device="cpu")
            self.read(start, piece)
            yield piece

    def _read_piece(self, file: TensorFile, offset: int, into: torch.Tensor) -> None:
        if (encoding := self._encoding) is None:
            file.read(self.key, offset, into)
            return
        before = offset % encoding.block
        data = torch.empty(encoding.size(before + len(into)), dtype=torch.uint8, device="cpu")
        file.read(self.key, encoding.size(offset - before), data)
        into.copy_(encoding.decode(data)[before:])

    def _is_laid_out_as(self, shard: LocalShard) -> bool:
        return self.layout.agrees_with(Layout(shard.shape, shard.strides))

    def _pieces(self, span: slice) -> Iterator[tuple[TensorFile, int, int, int]]:
        """Each file that overlaps a span, where in its piece the overlap starts, and the overlap."""
        each = len(self._ranks) // self._parts
        length = math.prod(self.shape) // self._parts
        size, position = -(-length // each), span.start
        while position < span.stop:
            part, inside = divmod(position, length)
            place, offset = divmod(inside, size)
            count = min(size, length - place * size)
            file = self._file_of(self._ranks[part * each + place])
            file.require(self.key, self._encoding.size(count) if self._encoding else count * self.dtype.itemsize)
            stop = min(position + count - offset, span.stop)
            yield file, offset, position, stop
            position = stop


def whole(state: Any) -> Any:
    return tree.map_leaves(state, Saved, Saved.whole)
