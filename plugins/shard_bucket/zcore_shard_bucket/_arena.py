"""Memory that the ranks of one machine all map. It has no name, so it ends with the last process that has it.

A memfd is not limited by the size of /dev/shm, and takes no memory until a page is touched.
"""

import contextlib
import ctypes
import mmap
import os
import secrets
import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist

_ADDRESSES = 4  # for each rank, as a multiple of the machine's memory


class Arena:
    """Memory that the ranks of one host all map."""

    def __init__(self, descriptor: int) -> None:
        self.pages, self.inode = mmap.mmap(descriptor, 0), os.fstat(descriptor).st_ino
        self.pages.madvise(mmap.MADV_DONTDUMP)  # a core dump would write out every page, touched or not
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))

    def tensor(
        self, offset: int, numel: int, dtype: torch.dtype, release: Callable[[], None] | None = None
    ) -> torch.Tensor:
        """`release` is called when the last view of it has died."""
        lease = (ctypes.c_ubyte * (numel * dtype.itemsize)).from_address(self.address + offset)
        lease.pages = self.pages  # type: ignore[attr-defined]
        if release is not None:
            weakref.finalize(lease, _unless_forked, os.getpid(), release).atexit = False
        return torch.frombuffer(lease, dtype=dtype)


def _unless_forked(owner: int, release: Callable[[], None]) -> None:
    if os.getpid() == owner:
        release()


def map_all(group: dist.ProcessGroup) -> list[Arena] | None:
    """An arena of each rank's, if every rank can map them all. Collective."""
    token, arenas = secrets.randbits(63), None
    with contextlib.ExitStack() as afterwards:
        mine = [0, 0, 0]
        with contextlib.suppress(OSError, AttributeError):
            descriptor = os.memfd_create(f"zcore-{token}")
            afterwards.callback(os.close, descriptor)
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, _ADDRESSES * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
            mine = [os.getpid(), descriptor, token]
        offers = [torch.empty(3, dtype=torch.int64, device="cpu") for _ in range(group.size())]
        dist.all_gather(offers, torch.tensor(mine, device="cpu"), group)
        with contextlib.suppress(OSError, ValueError):
            arenas = [_open(*offer.tolist()) for offer in offers]
        failures = torch.tensor(int(arenas is None), device="cpu")
        dist.all_reduce(failures, group=group)
    return None if failures else arenas


def _open(process: int, descriptor: int, token: int) -> Arena:
    path = f"/proc/{process}/fd/{descriptor}"
    if os.readlink(path) != f"/memfd:zcore-{token} (deleted)":  # on another machine, those numbers are anyone's
        raise ValueError(path)
    with open(path, "r+b", buffering=0) as file:
        return Arena(file.fileno())
