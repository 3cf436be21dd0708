"""Loads the compiled kernel. Neither this module nor the library brings in torch or an OpenMP runtime."""

import ctypes
import enum
import functools
from pathlib import Path

_PATH = Path(__file__).with_name("libadam.so")
_REINSTALL = "reinstall zcore-optim-nvme with pip's --force-reinstall --no-deps --no-cache-dir"

# The version, the formats and the struct mirror csrc/update.h.
_ABI_VERSION = 2


class Format(enum.IntEnum):
    """The dtypes that the native kernel knows."""

    FP32 = 0
    BF16 = 1
    FP16 = 2
    CODED = 3  # 8-bit moments


class Update(ctypes.Structure):
    """One tensor's arguments, laid out as the native kernel's struct."""

    _fields_ = (
        ("weight", ctypes.c_void_p),
        ("grad", ctypes.c_void_p),
        ("exp_avg", ctypes.c_void_p),
        ("exp_avg_sq", ctypes.c_void_p),
        ("low", ctypes.c_void_p),
        ("size", ctypes.c_int64),
        ("grad_format", ctypes.c_int32),
        ("low_format", ctypes.c_int32),
        ("state_format", ctypes.c_int32),
        ("dither", ctypes.c_uint32),
        ("grad_scale", ctypes.c_float),
        ("l2_penalty", ctypes.c_float),
        ("weight_factor", ctypes.c_float),
        ("one_minus_beta1", ctypes.c_float),
        ("beta2", ctypes.c_float),
        ("one_minus_beta2", ctypes.c_float),
        ("sqrt_factor", ctypes.c_float),
        ("eps", ctypes.c_float),
        ("step_size", ctypes.c_float),
    )


def load() -> ctypes.CDLL | None:
    """The kernel's library, or None if it cannot be used."""
    library = _open()
    return None if isinstance(library, str) else library


def describe() -> str:
    """One line that says which Adam runs on the host and, if it is not the native one, why."""
    library = _open()
    return f"torch's fused Adam, because {library}" if isinstance(library, str) else "native Adam kernel"


@functools.cache
def _open() -> ctypes.CDLL | str:
    """The library, or the reason that there is none."""
    if not _PATH.exists():
        return f"no compiler was found at install, or it failed. Install gcc or clang, then {_REINSTALL}"
    try:
        library = ctypes.CDLL(str(_PATH))
        version = library.zcore_adam_abi()
    except (OSError, AttributeError) as error:
        return f"the native kernel failed to load ({' '.join(str(error).split())}). To rebuild it, {_REINSTALL}"
    if version != _ABI_VERSION:
        return f"the native kernel has interface {version}, not {_ABI_VERSION}. To rebuild it, {_REINSTALL}"
    library.zcore_adam.argtypes = (ctypes.POINTER(Update), ctypes.c_void_p, ctypes.c_int)
    library.zcore_adam.restype = None
    return library
