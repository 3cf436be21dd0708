"""Replaces a checkpoint atomically. New files go into a subfolder of their own, which a new manifest makes count."""

import abc
import contextlib
import os
import re
import secrets
import weakref
from pathlib import Path

from zcore import ZcoreError
from zcore._builtin.checkpoints import manifest
from zcore._builtin.checkpoints.places import LocalPlace, Place

GENERATION = re.compile("zcore-[0-9a-f]{16}")
"""The name of such a subfolder."""
STAGING = re.compile(r"\.(.+)\.zcore-partial")


def staging_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.zcore-partial")


def begin(target: Place) -> "Draft":
    return _LocalDraft(target) if isinstance(target, LocalPlace) else _RemoteDraft(target)


def home_of(target: Place, generation: str) -> Place | None:
    """Where a save is under way. A first local one is staged, so that its path is never a partial checkpoint."""
    if not isinstance(target, LocalPlace):
        return target
    homes = [target.path, staging_for(target.path)] if target.name else [target.path]
    return next((LocalPlace(home) for home in homes if (home / generation).is_dir()), None)


def discard(folder: Place) -> None:
    """Remove what saves have written there, and the folder if that was all. Not while a save is under way in it."""
    with contextlib.ExitStack() as afterwards, contextlib.suppress(OSError, ZcoreError):
        if isinstance(folder, LocalPlace):
            afterwards.callback(_Lock(folder.path, folder).release)
        (folder / manifest.NAME).remove()  # first, since a checkpoint is there exactly if that is
        _remove_generations(folder, kept=set())
        folder.remove(only_if_empty=True)


class Draft(abc.ABC):
    """Rank 0's part of a save."""

    def __init__(self) -> None:
        self.generation, self._is_committed = f"zcore-{secrets.token_hex(8)}", False

    @abc.abstractmethod
    def commit(self, text: str, files: set[str]) -> None:
        """Put a manifest in place, which names these files."""

    @abc.abstractmethod
    def close(self) -> None:
        """Remove the new files, unless they count."""


class _LocalDraft(Draft):
    """One rename commits it."""

    def __init__(self, target: LocalPlace) -> None:
        super().__init__()
        self._path = path = target.path
        _generations_in_use(target)
        self._home = path if path.exists() else staging_for(path)
        self._ancestors = [parent for parent in path.parents if parent == path.parent or not parent.exists()]
        self._home.mkdir(parents=True, exist_ok=True)
        self._lock = _Lock(self._home, target)
        try:
            # What a killed save has left may take the room that this one needs.
            if (current := _generations_in_use(target)) is not None:
                _remove_generations(LocalPlace(self._home), kept=current)
            (self._home / self.generation).mkdir()
        except BaseException:
            self.close()
            raise

    def commit(self, text: str, files: set[str]) -> None:
        draft = self._home / self.generation / manifest.NAME
        draft.write_text(text, "ascii")
        for each in (draft, draft.parent, self._home):
            _sync(each)
        self._is_committed = self._home == self._path
        draft.replace(self._home / manifest.NAME)
        _sync(self._home)
        if self._home != self._path:
            self._home, self._is_committed = self._home.rename(self._path), True
            for parent in [*self._ancestors, self._ancestors[-1].parent]:
                with contextlib.suppress(PermissionError):
                    _sync(parent)
        _remove_generations(LocalPlace(self._home), kept={self.generation})

    def close(self) -> None:
        if not self._is_committed:
            LocalPlace(self._home / self.generation if self._home == self._path else self._home).remove()
        self._lock.release()


class _RemoteDraft(Draft):
    """An object store has no rename and no lock, but it replaces one file atomically."""

    def __init__(self, target: Place) -> None:
        super().__init__()
        self._target = target
        if (current := _generations_in_use(target)) is not None:
            _remove_generations(target, kept=current)
        (target / self.generation).make_folder()

    def commit(self, text: str, files: set[str]) -> None:
        arrived = {f"{self.generation}/{name}" for name in (self._target / self.generation).names() or ()}
        if absent := files - arrived:
            raise ZcoreError(f"Rank 0 does not see {self._target / min(absent)}. Give a URL that all ranks share.")
        self._is_committed = True  # the manifest may arrive although its answer is lost
        (self._target / manifest.NAME).write_bytes(text.encode("ascii"))
        with contextlib.suppress(OSError):
            _remove_generations(self._target, kept={self.generation})

    def close(self) -> None:
        if not self._is_committed:
            (self._target / self.generation).remove()


def _remove_generations(folder: Place, kept: set[str]) -> None:
    for name in filter(GENERATION.fullmatch, (folder.names() or set()) - kept):
        (folder / name).remove()


def _generations_in_use(target: Place) -> set[str] | None:
    """None if that cannot be told. Refuses what is not a checkpoint, or the remains of one."""
    names = target.names()
    if all(map(GENERATION.fullmatch, names)) if names is not None else not target.exists():
        return set()
    try:
        content = manifest.parse(target)
    except ZcoreError as error:
        if names is not None and any(map(GENERATION.fullmatch, names)):
            return None if manifest.NAME in names else set()
        raise ZcoreError(f"{error} A save replaces only a checkpoint. Give a new path, or an empty folder.") from None
    return set(GENERATION.findall(str(content)))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Lock:
    """Keeps other jobs out of a folder. If an interrupt skips `release`, it ends when the interrupted save is gone."""

    def __init__(self, home: Path, target: Place) -> None:
        import fcntl

        self._descriptor = os.open(home, os.O_RDONLY)
        self._close = weakref.finalize(self, os.close, self._descriptor)
        self._close.atexit = False  # a save in the background may still be under way
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._close()
            raise ZcoreError(f"Another job is saving to {target}. Give each job a path of its own.") from None
        except OSError:  # some network file systems cannot lock a folder
            pass

    def release(self) -> None:
        import fcntl

        if self._close.alive:
            with contextlib.suppress(OSError):  # first, since a finalizer that is interrupted is not called again
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            self._close()
