"""Loads the device and registers its module, `torch.sim`."""

import contextlib
import functools
import types

import torch

from zcore_zoo.simdevice._build import build


@functools.cache
def install() -> torch.device:
    """Make "sim" this process's accelerator, for good, and return it."""
    torch.ops.load_library(str(build()))
    torch.utils.rename_privateuse1_backend("sim")
    module = types.ModuleType("torch.sim")
    module.__dict__.update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        manual_seed_all=lambda seed: None,
        device=lambda index: contextlib.nullcontext(),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        _is_in_bad_fork=lambda: False,
    )
    torch._register_device_module("sim", module)
    return torch.device("sim", 0)
