"""safetensors files, written and read a piece at a time. The library of that name needs all tensors at once."""

import functools
import hashlib
import json
import math
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from zcore import ZcoreError
from zcore._builtin.checkpoints.places import Place
from zcore._torch.layout import bytes_of

HEADER_LIMIT = 100_000_000  # the format's own
_LENGTH = struct.Struct("<Q")
_CHUNK = 1 << 20  # small enough to be in the cache for both the checksum and the copy
_CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{"bfloat16": "BF16", "bool": "BOOL", "complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def is_standard(dtype: torch.dtype) -> bool:
    return name_of(dtype) in _CODES


@attrs.frozen
class Item:
    """One tensor that is to be written."""

    dtype: torch.dtype
    shape: Sequence[int]
    pieces: Callable[[], Iterable[torch.Tensor]]
    """Flat runs of its elements, on any device. It is called when they are written."""
    release: Callable[[], None] = lambda: None
    """Called once they are needed no more."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Content:
    """A file that is to be written. A dtype that the format lacks is stored as bytes."""

    def __init__(self, name: str, items: Mapping[str, Item], metadata: Mapping[str, str]) -> None:
        self._items = dict(sorted(items.items(), key=lambda pair: -pair[1].dtype.itemsize))  # so that each is aligned
        header: dict[str, Any] = {"__metadata__": metadata}
        end = 0
        for key, item in self._items.items():
            start, end = end, end + item.size
            code, shape = (_CODES[name_of(item.dtype)], item.shape) if is_standard(item.dtype) else ("U8", [item.size])
            header[key] = {"dtype": code, "shape": list(shape), "data_offsets": [start, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > HEADER_LIMIT:
            raise ZcoreError(
                f"{name} would have {len(text)} bytes of Python values, above the limit of {HEADER_LIMIT}."
            )
        self._head = _LENGTH.pack(len(text)) + text
        self.size = len(self._head) + end

    def write_to(self, file: Place, with_sha256: bool = False) -> dict[str, Any]:
        """Gives what a manifest says of it."""
        entry: dict[str, Any] = {"bytes": self.size}

        def summed(is_last: bool) -> Iterator[memoryview]:
            crc, digest = 0, hashlib.sha256()
            for chunk in self._chunks(is_last):
                crc = zlib.crc32(chunk, crc)
                digest.update(chunk if with_sha256 else b"")
                yield chunk
                del chunk  # before the next is read
            entry.update({"crc32": crc} | ({"sha256": digest.hexdigest()} if with_sha256 else {}))

        file.write(self.size, summed)
        for item in self._items.values():
            item.release()
        return entry

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self._chunks(is_last=False):
            digest.update(chunk)
            del chunk
        return digest.hexdigest()

    def _chunks(self, is_last: bool) -> Iterator[memoryview]:
        yield memoryview(self._head)
        for item in self._items.values():
            for piece in item.pieces():
                yield from (bytes_of(chunk.cpu()) for chunk in piece.split(_CHUNK // piece.itemsize))
                del piece
            if is_last:
                item.release()


def checksum(file: Place) -> int:
    return functools.reduce(lambda crc, chunk: zlib.crc32(chunk, crc), file.chunks(), 0)


class TensorFile:
    """Raises a ValueError where the file is not as it should be. It is never mapped, which would count as memory."""

    def __init__(self, place: Place) -> None:
        self._place, self._size = place, place.size() or 0
        (length,) = _LENGTH.unpack(self._read(0, min(_LENGTH.size, self._size)).ljust(_LENGTH.size, b"\xff"))
        if length > min(HEADER_LIMIT, self._size - _LENGTH.size):
            raise ValueError(f"{place.name} claims a header of {length} bytes")
        self._header = json.loads(self._read(_LENGTH.size, length))
        self._start = _LENGTH.size + length
        self.metadata: Mapping[str, str] = self._header.pop("__metadata__", {})

    def __contains__(self, key: str) -> bool:
        return key in self._header

    def tensors(self) -> dict[str, tuple[torch.dtype, torch.Size]]:
        names = {code: name for name, code in _CODES.items()}
        found = {}
        for key, about in self._header.items():
            if about["dtype"] not in names:
                raise ZcoreError(f"{key} in {self._place} has the dtype {about['dtype']}, which zcore does not read.")
            found[key] = dtype_named(names[about["dtype"]]), torch.Size(about["shape"])
        return found

    def require(self, key: str, size: int) -> None:
        start, stop = self._header[key]["data_offsets"]
        if stop - start != size or not 0 <= start <= stop <= self._size - self._start:
            raise ValueError(f"{self._place.name} does not hold the {size} bytes of {key}")

    def read(self, key: str, first: int, into: torch.Tensor) -> None:
        """Fill a flat host tensor, from an element of the stored one onwards."""
        offset = self._start + self._header[key]["data_offsets"][0] + first * into.itemsize
        if self._place.read_into(offset, bytes_of(into)) != into.nbytes:
            raise ValueError(f"{self._place.name} ends inside {key}")

    def _read(self, offset: int, size: int) -> bytearray:
        self._place.read_into(offset, memoryview(data := bytearray(size)))
        return data
