"""One scratch file with no name, so that nothing can collide with it and nothing is left of it."""

import bisect
import errno
import fcntl
import mmap
import os
import socket
import tempfile
import threading
import warnings
from collections import deque
from pathlib import Path
from typing import NamedTuple

from zcore import ZcoreError, format_size, local_path

ALIGNMENT = 4096  # of offsets, lengths and addresses, for direct I/O
_MOUNTS = Path("/proc/self/mountinfo")
_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "fuse.gluster")


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class ScratchFile:
    """After one failed read or write its contents are in doubt, so every later one fails too."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        if not isinstance(folder, str | os.PathLike | None) or folder == "":
            raise ZcoreError(f"The folder for offloaded state is {folder!r}. Give a path, or None for a temporary one.")
        self.folder = local_path("The folder for offloaded state", tempfile.gettempdir() if folder is None else folder)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(buffering=0, prefix=".zcore-", dir=self.folder)  # noqa: SIM115
        except (OSError, ValueError) as error:
            raise ZcoreError(f"{self.folder} cannot hold offloaded state: {error}. Give a writable folder.") from error
        self.size = 0
        self.failure: str | None = None
        self._gaps: list[tuple[int, int]] = []  # start and stop, in order
        self._freed: deque[tuple[int, int]] = deque()  # appended to by destructors, in any thread
        self._lock = threading.Lock()
        self.reserve(ALIGNMENT)
        self.direct = self._try_direct()
        self._mount = _mount_of(self.folder)
        if self._mount.kind in ("tmpfs", "ramfs"):
            warnings.warn(f"{self.folder} is in RAM, so offloading to it saves none. Use a disk.", stacklevel=2)

    def free_space(self) -> int:
        status = os.fstatvfs(self._file.fileno())
        return status.f_bavail * status.f_frsize

    def disk_name(self) -> str:
        """Equal for all processes whose files take from the same free space, on this machine or over a network."""
        if self._mount.kind.startswith(_NETWORK_FILE_SYSTEMS):
            return f"{self._mount.kind} {self._mount.source}"
        try:
            machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()  # the same in every container
        except OSError:
            machine = socket.gethostname()
        return f"disk {os.fstat(self._file.fileno()).st_dev} of {machine}"

    def reserve(self, size: int) -> None:
        """Have the file system set aside this much in all."""
        with self._lock:
            self._grow(aligned(size))

    def allocate(self, size: int) -> int:
        size = aligned(size)
        with self._lock:
            while self._freed:
                self._add_gap(*self._freed.popleft())
            place = next((index for index, (start, stop) in enumerate(self._gaps) if stop - start >= size), None)
            if place is None:
                at_end = self._gaps and self._gaps[-1][1] == self.size
                self._grow((self._gaps[-1][0] if at_end else self.size) + size)
                place = len(self._gaps) - 1
            start, stop = self._gaps.pop(place)
            if start + size < stop:
                self._gaps.insert(place, (start + size, stop))
            return start

    def release(self, offset: int, size: int) -> None:
        self._freed.append((offset, offset + aligned(size)))

    def transfer(self, memory: memoryview, offset: int, write: bool) -> None:
        self.check()
        descriptor, verb, size = self._file.fileno(), "write" if write else "read", len(memory)
        try:
            self._require_intact()
            count = (os.pwritev if write else os.preadv)(descriptor, [memory], offset)
            if count != size:
                raise OSError(f"a short {verb}, of {count} bytes")
            if not self.direct:
                if write:
                    os.fdatasync(descriptor)  # only clean pages can be dropped, and errors show only here
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            self.failure = self.failure or (
                f"The offload file in {self.folder} failed to {verb} {size} bytes at {offset}: {error}. "
                "The state in it is lost. Check the disk, and go back to what you last saved."
            )
        self.check()

    def check(self) -> None:
        if self.failure:
            raise ZcoreError(self.failure)

    def close(self) -> None:
        self.failure = f"The offload file in {self.folder} is closed."
        self._file.close()

    def _require_intact(self) -> None:
        """A write beyond the end would mend the size, and what lay before it would read as zeros."""
        expected = self.size
        if (actual := os.fstat(self._file.fileno()).st_size) < expected:
            raise OSError(f"it has been truncated from {expected} to {actual} bytes")

    def _grow(self, size: int) -> None:
        if size <= self.size:
            return
        self.check()
        descriptor, free = self._file.fileno(), self.free_space()
        try:
            self._require_intact()
            if size - self.size > free:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            try:
                os.posix_fallocate(descriptor, self.size, size - self.size)
            except OSError as error:
                os.ftruncate(descriptor, size if error.errno in (errno.EOPNOTSUPP, errno.EINVAL) else self.size)
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                    raise
        except OSError as error:
            raise ZcoreError(
                f"{self.folder} cannot hold this rank's offloaded state: it needs {format_size(size)} ({size} bytes), "
                f"and {format_size(free + self.size)} ({free + self.size} bytes) is free: {error.strerror or error}. "
                "Make room, choose another folder or offload a smaller fraction."
            ) from error
        self._add_gap(self.size, size)
        self.size = size

    def _add_gap(self, start: int, stop: int) -> None:
        place = bisect.bisect(self._gaps, (start, stop))
        if place < len(self._gaps) and self._gaps[place][0] == stop:
            stop = self._gaps.pop(place)[1]
        if place and self._gaps[place - 1][1] == start:
            place -= 1
            start = self._gaps.pop(place)[0]
        self._gaps.insert(place, (start, stop))

    def _try_direct(self) -> bool:
        """Some file systems refuse the flag, and some only its use."""
        descriptor = self._file.fileno()
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            with mmap.mmap(-1, ALIGNMENT) as page:
                os.pwritev(descriptor, [page], 0)
        except OSError:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
            return False
        return True


class _Mount(NamedTuple):
    """A file system, as the system's table of mounts has it."""

    kind: str = ""
    source: str = ""


def _mount_of(folder: Path) -> _Mount:
    try:
        rows = [line.split() for line in _MOUNTS.read_text(errors="replace").splitlines()]
        device = folder.stat().st_dev
    except OSError:
        return _Mount()
    for row in rows:
        if row[2] == f"{os.major(device)}:{os.minor(device)}":
            return _Mount(*row[row.index("-") + 1 :][:2])
    return _Mount()
