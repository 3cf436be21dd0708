"""Files and folders, in the file system or elsewhere. Every failure is an OSError."""

import abc
import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import attrs

_WRITE_BEHIND = 1 << 25

Chunks = Callable[[bool], Iterable[memoryview]]
"""Gives a file's bytes from the start. It is told whether that is certain to be the last time."""


class Place(abc.ABC):
    """A file or a folder, which need not exist."""

    read_size: int
    """The bytes that are worth reading at a time."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def parent(self) -> "Place": ...

    @abc.abstractmethod
    def __truediv__(self, relative: str) -> "Place": ...

    @abc.abstractmethod
    def size(self) -> int | None:
        """None unless it is a file."""

    @abc.abstractmethod
    def names(self) -> set[str] | None:
        """None unless it is a folder."""

    @abc.abstractmethod
    def stamp(self) -> object:
        """Of a file. It differs once that has been written to."""

    @abc.abstractmethod
    def read_into(self, offset: int, into: memoryview) -> int:
        """Returns the number of bytes, which is less only at the file's end."""

    @abc.abstractmethod
    def make_folder(self) -> None: ...

    @abc.abstractmethod
    def write(self, size: int, chunks: Chunks) -> None:
        """Make a new file, durably."""

    @abc.abstractmethod
    def share(self, original: "Place") -> None:
        """Make a new file that equals one nearby, without writing its bytes. Removing either leaves the other."""

    @abc.abstractmethod
    def remove(self, only_if_empty: bool = False) -> None:
        """A file, or a folder with all in it. It is no error if that fails."""

    def exists(self) -> bool:
        return self.size() is not None or self.names() is not None

    def is_link(self) -> bool:
        return False

    def chunks(self) -> Iterator[memoryview]:
        """Each is valid until the next."""
        size = self.size() or 0
        buffer = memoryview(bytearray(min(self.read_size, size)))
        for offset in range(0, size, self.read_size):
            yield buffer[: self.read_into(offset, buffer[: size - offset])]

    def read_bytes(self) -> bytes:
        return b"".join(map(bytes, self.chunks()))

    def write_bytes(self, data: bytes) -> None:
        self.write(len(data), lambda is_last: [memoryview(data)])


@attrs.frozen
class LocalPlace(Place):
    """Links are followed."""

    path: Path
    read_size = 1 << 20

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "LocalPlace":
        return LocalPlace(self.path.parent)

    def __truediv__(self, relative: str) -> "LocalPlace":
        return LocalPlace(self.path / relative)

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def is_link(self) -> bool:
        return self.path.is_symlink()

    def size(self) -> int | None:
        return self.path.stat().st_size if self.path.is_file() else None

    def names(self) -> set[str] | None:
        """Without the one that a freshly formatted volume has."""
        return set(os.listdir(self.path)) - {"lost+found"} if self.path.is_dir() else None

    def stamp(self) -> object:
        status = self.path.stat()
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns

    def read_into(self, offset: int, into: memoryview) -> int:
        with self.path.open("rb") as file:
            file.seek(offset)
            return file.readinto(into)

    def make_folder(self) -> None:
        self.path.mkdir(exist_ok=True)

    def write(self, size: int, chunks: Chunks) -> None:
        with self.path.open("xb") as file:
            written = flushed = 0
            for chunk in chunks(True):
                written += file.write(chunk)
                del chunk  # before the next is read
                if written - flushed > _WRITE_BEHIND and hasattr(os, "posix_fadvise"):  # the disk starts at once
                    os.posix_fadvise(file.fileno(), flushed, written - flushed, os.POSIX_FADV_DONTNEED)
                    flushed = written
            file.flush()
            os.fsync(file.fileno())

    def share(self, original: Place) -> None:
        assert isinstance(original, LocalPlace)
        self.path.hardlink_to(original.path.resolve())

    def remove(self, only_if_empty: bool = False) -> None:
        with contextlib.suppress(OSError):
            if only_if_empty:
                self.path.rmdir()
            elif self.path.is_dir() and not self.path.is_symlink():
                shutil.rmtree(self.path, ignore_errors=True)
            else:
                self.path.unlink()
