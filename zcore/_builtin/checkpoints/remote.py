"""URLs, which go through fsspec. torch brings that library, and each kind of store has a driver of its own."""

import contextlib
import importlib
import logging
import os
import posixpath
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from zcore import ZcoreError, local_path
from zcore._builtin.checkpoints.places import Chunks, LocalPlace, Place

PATIENCE = 30.0  # seconds from an operation's first failure until it is given up

_SCHEME = re.compile(r"([A-Za-z][\w+.:-]+):/+")  # perhaps with one slash, since pathlib drops the other
_LASTING = FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError
_MISTAKES = NotImplementedError, ValueError, TypeError
_LEAST_PART, _MOST_PARTS = 8 << 20, 9000  # S3 takes 10,000

_T = TypeVar("_T")
_log = logging.getLogger("zcore")


def place_at(setting: str, path: str | os.PathLike[str]) -> Place:
    """A path or a URL, as a user gives it."""
    text = os.fspath(path)
    if (match := _SCHEME.match(text)) is None:
        return LocalPlace(local_path(setting, text))
    scheme, rest = match[1].lower(), text[match.end() :]
    if scheme in ("file", "local"):
        return LocalPlace(local_path(setting, f"/{rest}"))
    try:
        system, inside = importlib.import_module("fsspec").url_to_fs(f"{scheme}://{rest}")
    except ImportError as error:
        raise ZcoreError(f"{setting} is a URL of {scheme}://, whose driver for fsspec is missing. {error}.") from None
    except Exception as error:
        raise ZcoreError(f"{setting} is a URL of {scheme}://, which fsspec cannot open: {error}.") from None
    return RemotePlace(system, inside.rstrip("/"), PATIENCE)


@attrs.frozen
class RemotePlace(Place):
    """In an object store, a folder is there while a file in it is."""

    _system: Any
    _path: str
    _patience: float
    read_size = 16 << 20

    def with_patience(self, seconds: float) -> "RemotePlace":
        return attrs.evolve(self, patience=min(seconds, PATIENCE))

    def __str__(self) -> str:
        return self._system.unstrip_protocol(self._path)

    @property
    def name(self) -> str:
        return posixpath.basename(self._path)

    @property
    def parent(self) -> "RemotePlace":
        return attrs.evolve(self, path=posixpath.dirname(self._path) or self._path)

    def __truediv__(self, relative: str) -> "RemotePlace":
        return attrs.evolve(self, path=f"{self._path}/{relative}")

    def size(self) -> int | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            found = self._retrying(lambda: self._system.info(self._path))
            return found["size"] if found["type"] == "file" else None
        return None

    def names(self) -> set[str] | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            listed = self._retrying(lambda: self._system.ls(self._path, detail=False))
            inside = {each.rstrip("/") for each in listed} - {self._path}
            return {posixpath.basename(each) for each in inside} if inside or self.size() is None else None
        return None

    def stamp(self) -> object:
        return self._retrying(lambda: self._system.ukey(self._path))

    def read_into(self, offset: int, into: memoryview) -> int:
        done = 0
        while done < len(into):
            stop = min(done + self.read_size, len(into))
            data = self._retrying(lambda: self._system.cat_file(self._path, start=offset + done, end=offset + stop))  # noqa: B023
            into[done : done + len(data)] = data
            done += len(data)
            if done < stop:
                break
        return done

    def make_folder(self) -> None:
        if not self._is_an_object_store():
            self._retrying(lambda: self._system.makedirs(self._path, exist_ok=True))

    def write(self, size: int, chunks: Chunks) -> None:
        def upload() -> None:
            file = self._system.open(self._path, "wb", block_size=max(_LEAST_PART, size // _MOST_PARTS))
            try:
                for chunk in chunks(False):
                    file.write(chunk)
                file.close()
            except BaseException:
                for give_up in (file.discard, file.close):
                    with contextlib.suppress(Exception):
                        give_up()
                raise

        self._retrying(upload)

    def share(self, original: Place) -> None:
        """The store itself copies it."""
        assert isinstance(original, RemotePlace)
        self._retrying(lambda: self._system.cp_file(original._path, self._path))

    def remove(self, only_if_empty: bool = False) -> None:
        """File by file, since fsspec would take a name for a pattern."""
        with contextlib.suppress(Exception):
            self._system.invalidate_cache()
            for file in () if only_if_empty else self._system.find(self._path):
                self._system.rm_file(file)
            if not self._is_an_object_store():
                self._system.rmdir(self._path)

    def _is_an_object_store(self) -> bool:
        """Their drivers are the asynchronous ones, and would take a folder to be made for a new bucket."""
        return self._system.async_impl

    def _retrying(self, operation: Callable[[], _T]) -> _T:
        deadline, pause = None, 0.25
        while True:
            try:
                self._system.invalidate_cache()  # other ranks write too
                return operation()
            except (ZcoreError, *_LASTING):
                raise
            except Exception as error:
                deadline = deadline or time.monotonic() + self._patience
                is_mistake = isinstance(error, _MISTAKES) or "Credential" in type(error).__name__
                if is_mistake or time.monotonic() + pause > deadline:
                    raise OSError(f"{type(error).__name__}: {error}") from error
                _log.info("Trying %s again, after %r.", self, error)
                time.sleep(pause)
                pause = min(2 * pause, 4)
