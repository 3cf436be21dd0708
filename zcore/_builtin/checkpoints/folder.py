"""Replaces a checkpoint atomically. New files go into a subfolder of their own, and one rename makes them count."""

import contextlib
import os
import re
import secrets
import shutil
from pathlib import Path

from zcore import ZcoreError
from zcore._builtin.checkpoints import manifest

_GENERATION = re.compile("zcore-[0-9a-f]{16}")


def staging_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.zcore-partial")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def homes(path: Path) -> list[Path]:
    """Where a save may be under way. A first one is staged, so that its path is never a partial checkpoint."""
    return [path, staging_for(path)] if path.name else [path]


class Draft:
    """Rank 0's part of a save."""

    def __init__(self, path: Path) -> None:
        self._path, self._committed = path, False
        _generations_in_use(path)
        self._home = path if path.exists() else staging_for(path)
        self._ancestors = [parent for parent in path.parents if parent == path.parent or not parent.exists()]
        self._home.mkdir(parents=True, exist_ok=True)
        self._lock = _lock(self._home, path)
        self.generation = f"zcore-{secrets.token_hex(8)}"
        try:
            # What a killed save has left may take the room that this one needs.
            if (current := _generations_in_use(path)) is not None:
                self._remove_all_but(current)
            (self._home / self.generation).mkdir()
        except BaseException:
            self.close()
            raise

    def commit(self, text: str) -> None:
        draft = self._home / self.generation / manifest.NAME
        draft.write_text(text, "ascii")
        for each in (draft, draft.parent, self._home):
            sync(each)
        self._committed = self._home == self._path
        draft.replace(self._home / manifest.NAME)
        sync(self._home)
        if self._home != self._path:
            self._home, self._committed = self._home.rename(self._path), True
            for parent in [*self._ancestors, self._ancestors[-1].parent]:
                with contextlib.suppress(PermissionError):
                    sync(parent)
        self._remove_all_but({self.generation})

    def close(self) -> None:
        if not self._committed:
            shutil.rmtree(self._home / self.generation if self._home == self._path else self._home, ignore_errors=True)
        os.close(self._lock)

    def _remove_all_but(self, kept: set[str]) -> None:
        for child in self._home.iterdir():
            if _GENERATION.fullmatch(child.name) and child.name not in kept:
                shutil.rmtree(child, ignore_errors=True)


def _generations_in_use(path: Path) -> set[str] | None:
    """None if that cannot be told. Refuses what is not a checkpoint, or the remains of one."""
    names = contents_of(path) if path.is_dir() else None
    if not os.path.lexists(path) or (names is not None and all(map(_GENERATION.fullmatch, names))):
        return set()
    try:
        content = manifest.parse(path)
    except ZcoreError as error:
        if names is not None and any(map(_GENERATION.fullmatch, names)):
            return None if manifest.NAME in names else set()
        raise ZcoreError(f"{error} A save replaces only a checkpoint. Give a new path, or an empty folder.") from None
    return set(_GENERATION.findall(str(content)))


def _lock(home: Path, path: Path) -> int:
    import fcntl

    descriptor = os.open(home, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise ZcoreError(f"Another job is saving to {path}. Give each job a path of its own.") from None
    except OSError:  # some network file systems cannot lock a folder
        pass
    return descriptor


def contents_of(folder: Path) -> set[str]:
    """Its names, without the one that a freshly formatted volume has."""
    return set(os.listdir(folder)) - {"lost+found"}
