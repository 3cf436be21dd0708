"""safetensors files, written and read a piece at a time. The library of that name needs all tensors at once."""

import json
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from zcore import ZcoreError
from zcore._torch.layout import bytes_of

HEADER_LIMIT = 100_000_000  # the format's own
_LENGTH = struct.Struct("<Q")
_CHUNK = 1 << 20  # small enough to be in the cache for both the checksum and the copy
_WRITE_BEHIND = 1 << 25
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


def write(path: Path, items: Mapping[str, Item], metadata: Mapping[str, str]) -> tuple[int, int]:
    """Write a new file durably. Returns its size and CRC-32. A dtype that the format lacks is stored as bytes."""
    ordered = sorted(items.items(), key=lambda pair: -pair[1].dtype.itemsize)  # so that each is aligned
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for key, item in ordered:
        start, end = end, end + math.prod(item.shape) * item.dtype.itemsize
        code, shape = (_CODES[name_of(item.dtype)], item.shape) if is_standard(item.dtype) else ("U8", [end - start])
        header[key] = {"dtype": code, "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > HEADER_LIMIT:
        raise ZcoreError(
            f"{path.name} would have {len(text)} bytes of Python values, above the limit of {HEADER_LIMIT}."
        )
    with path.open("xb") as file:
        size, flushed, crc = file.write(first := _LENGTH.pack(len(text)) + text), 0, zlib.crc32(first)
        for _, item in ordered:
            for piece in item.pieces():
                for chunk in piece.split(_CHUNK // piece.itemsize):
                    data = bytes_of(chunk.cpu())
                    size, crc = size + file.write(data), zlib.crc32(data, crc)
                    if size - flushed > _WRITE_BEHIND and hasattr(os, "posix_fadvise"):  # the disk starts at once
                        os.posix_fadvise(file.fileno(), flushed, size - flushed, os.POSIX_FADV_DONTNEED)
                        flushed = size
                piece = chunk = data = None  # type: ignore[assignment]  # before the next is read
        file.flush()
        os.fsync(file.fileno())
    return size, crc


def checksum(path: Path) -> int:
    crc, buffer = 0, memoryview(bytearray(_CHUNK))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            crc = zlib.crc32(buffer[:count], crc)
    return crc


class TensorFile:
    """Raises a ValueError where the file is not as it should be. It is never mapped, which would count as memory."""

    def __init__(self, path: Path) -> None:
        self._path, self._size = path, path.stat().st_size
        with path.open("rb") as file:
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size).ljust(_LENGTH.size, b"\xff"))
            if length > min(HEADER_LIMIT, self._size - _LENGTH.size):
                raise ValueError(f"{path.name} claims a header of {length} bytes")
            self._header = json.loads(file.read(length))
        self._start = _LENGTH.size + length
        self.metadata: Mapping[str, str] = self._header.get("__metadata__", {})

    def require(self, key: str, size: int) -> None:
        start, stop = self._header[key]["data_offsets"]
        if stop - start != size or not 0 <= start <= stop <= self._size - self._start:
            raise ValueError(f"{self._path.name} does not hold the {size} bytes of {key}")

    def read(self, key: str, first: int, into: torch.Tensor) -> None:
        """Fill a flat host tensor, from an element of the stored one onwards."""
        with self._path.open("rb") as file:
            file.seek(self._start + self._header[key]["data_offsets"][0] + first * into.itemsize)
            if file.readinto(bytes_of(into)) != into.nbytes:
                raise ValueError(f"{self._path.name} ends inside {key}")
