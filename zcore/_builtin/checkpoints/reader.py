"""An open checkpoint, whose tensors are read only when they are asked for. It needs no engine."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from zcore import Encoding, LocalShard, ZcoreError, suggestion
from zcore._builtin.checkpoints import manifest, tensorfile, tree
from zcore._builtin.checkpoints.classes import Classes
from zcore._builtin.checkpoints.tensorfile import TensorFile, dtype_named
from zcore._torch.layout import Layout

_HOST = torch.device("cpu")


class Checkpoint:
    """A folder whose manifest has been read and checked."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        content = manifest.read(folder)
        self.ranks: int = content["ranks"]
        self.identity: int = content["crc32"]
        self._objects: Mapping[str, Any] = content["objects"]
        self._files: dict[str, TensorFile] = {}

    def names(self, kind: str | None = None) -> list[str]:
        return [n for n, entry in self._objects.items() if n != manifest.ENGINE and kind in (None, entry.get("kind"))]

    def entry(self, name: str) -> Mapping[str, Any]:
        if name not in self._objects:
            names = self.names()
            raise ZcoreError(f'{self.folder} has no "{name}".{suggestion(name, names)} It has: {", ".join(names)}.')
        return self._objects[name]

    def verify(self, names: Iterable[str], rank: int = 0, size: int = 1) -> None:
        """Check a rank's share of these objects' files."""
        files = [file for name in names for file in self.entry(name)["files"]][rank::size]
        with manifest.reading(self.folder):
            for file in files:
                if not (path := self.folder / file["path"]).is_file():
                    raise ZcoreError(f"{path} is missing.")
                if (actual := path.stat().st_size) != file["bytes"]:
                    raise ZcoreError(
                        f"{path} is {'truncated' if actual < file['bytes'] else 'altered'}: it has {actual} bytes, "
                        f"and the manifest claims {file['bytes']}."
                    )
            for file in files:
                if tensorfile.checksum(path := self.folder / file["path"]) != file["crc32"]:
                    raise ZcoreError(f"{path} has been altered: its checksum does not match.")

    def state(self, name: str, rank: int, classes: Classes | None = None, device: torch.device = _HOST) -> Any:
        """What a rank saved of an object, with a `Saved` for each tensor."""
        entry = self.entry(name)

        def tensor(content: Mapping[str, Any]) -> Saved:
            key, spread = content["key"], dict[str, Any]()
            if "shape" in content:
                self.file(name, rank).require(key, manifest.size_of(content))
                about, spread = content, {"ranks": [rank], "parts": 1}
            else:
                about, spread = entry["tensors"][key], entry["spreads"][entry["tensors"][key]["spread"]]
            shape, dtype = torch.Size(about["shape"]), dtype_named(about["dtype"])
            layout = Layout.in_order(shape, about.get("order", range(len(shape))))
            encoding = manifest.encoding_of(entry, about)
            return Saved(self, name, key, dtype, layout, spread["ranks"], spread["parts"], about, encoding)

        with manifest.reading(self.folder):
            decoder = tree.Decoder(tensor, classes or Classes(), device)
            return decoder.decode(json.loads(self.file(name, rank).metadata["state"]))

    def file(self, name: str, rank: int) -> TensorFile:
        path = self.entry(name)["files"][rank]["path"]
        if path not in self._files:
            self._files[path] = TensorFile(self.folder / path)
        return self._files[path]


@attrs.frozen(eq=False)
class Saved:
    """One tensor of a checkpoint. It is a `zcore.StoredTensor`."""

    _checkpoint: Checkpoint
    _object: str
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
        with manifest.reading(self._checkpoint.folder):
            for _ in self._pieces(span):
                pass

    def read_shard(self, shard: LocalShard, into: torch.Tensor) -> None:
        if self._is_laid_out_as(shard):
            self.read(shard.span.start, into)
        else:
            into.copy_(Layout(shard.shape, shard.strides).flatten(self.whole())[shard.span])

    def read(self, first: int, into: torch.Tensor) -> None:
        """Fill a flat host tensor of its dtype, from an element onwards in the order of memory."""
        with manifest.reading(self._checkpoint.folder):
            for file, offset, start, stop in self._pieces(slice(first, first + len(into))):
                self._read_piece(file, offset, into[start - first : stop - first])

    def whole(self) -> torch.Tensor:
        self.check()
        flat = torch.empty(self.shape.numel(), dtype=self.dtype, device="cpu")
        self.read(0, flat)
        return self.layout.view(flat)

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
            file = self._checkpoint.file(self._object, self._ranks[part * each + place])
            file.require(self.key, self._encoding.size(count) if self._encoding else count * self.dtype.itemsize)
            stop = min(position + count - offset, span.stop)
            yield file, offset, position, stop
            position = stop


def whole(state: Any) -> Any:
    return tree.map_leaves(state, Saved, Saved.whole)
