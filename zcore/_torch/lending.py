"""Lends real memory to a hollow tensor's storage."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from zcore._kernel.errors import ZcoreError

_C: Any = torch._C

# Where a `c10::StorageImpl` of torch 2.11 has its pointer and its size, and where the fields that describe them end.
_POINTER, _SIZE, _END = 16, 48, 72


def lend_memory(storage: torch.UntypedStorage, real: torch.Tensor) -> Callable[[], None]:
    """Point a storage, and so all of its views, at a tensor's memory. Returns the way to undo it."""
    other = _C._construct_storage_from_data_pointer(real.data_ptr(), real.device, real.nbytes)
    _swap(storage, other)
    return functools.partial(_swap, storage, other)


def _swap_fields(first: Any, second: Any) -> None:
    """What later versions do in `_swap_data_ptr_`."""
    _require_known_layout()
    one, other = ((ctypes.c_char * (_END - _POINTER)).from_address(each._cdata + _POINTER) for each in (first, second))
    one.raw, other.raw = other.raw, one.raw


@functools.cache
def _require_known_layout() -> None:
    probe = torch.UntypedStorage(1234, device="cpu")
    found = [ctypes.c_uint64.from_address(probe._cdata + offset).value for offset in (_POINTER, _SIZE)]
    if found != [probe.data_ptr(), probe.nbytes()]:
        raise ZcoreError(f"This build of torch {torch.__version__} has an unknown layout. Use torch 2.13 or later.")


_swap = getattr(torch.UntypedStorage, "_swap_data_ptr_", _swap_fields)
