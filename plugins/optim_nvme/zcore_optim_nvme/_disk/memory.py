"""Host memory that a disk can be read into directly."""

import ctypes
import mmap

import torch

from zcore_optim_nvme._disk.file import ALIGNMENT, aligned

_HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise


def aligned_memory(size: int) -> torch.Tensor:
    """Bytes at an aligned address, with `size` rounded up. They come from torch, so that a memory budget counts them.

    A direct read into fresh memory faults each page in, and with small pages that takes longer than the read.
    """
    memory = torch.empty(aligned(size) + ALIGNMENT, dtype=torch.uint8, device="cpu")
    memory = memory[-memory.data_ptr() % ALIGNMENT :][: aligned(size)]
    if size >= 2 * _HUGE_PAGE:  # so it covers one, wherever it starts. A system that has none ignores the advice.
        _madvise(ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(aligned(size)), mmap.MADV_HUGEPAGE)
    return memory
