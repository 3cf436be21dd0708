"""Loads the device and registers its module, `torch.sim`."""

import contextlib
import threading
import types

import torch
import torch.distributed as dist

from zcore_zoo.simdevice._build import build
from zcore_zoo.simdevice._kernels import register_kernels

_installing = threading.Lock()


def install() -> torch.device:
    """Make "sim" this process's accelerator, for good, and return it."""
    with _installing:
        if not is_installed():
            torch.ops.load_library(str(build()))
            torch.utils.rename_privateuse1_backend("sim")
            torch._register_device_module("sim", _device_module())
            register_kernels()
            _extend_gloo()
            torch.ops.sim.start_autograd_thread()
    return torch.device("sim", 0)


def is_installed() -> bool:
    return hasattr(torch, "sim")


def _extend_gloo() -> None:
    """Let gloo groups, old and new, answer when asked for the device's backend, as `batch_isend_irecv` does."""
    dist.Backend.backend_capability["gloo"].append("sim")
    dist.Backend.default_device_backend_map["sim"] = "gloo"
    for group, (backend, _) in dist.distributed_c10d._world.pg_map.items():
        if backend == "gloo":
            gloo = group._get_backend(torch.device("cpu"))
            group._register_backend(torch.device("sim"), dist.ProcessGroup.BackendType.GLOO, gloo)


def _set_fraction(fraction: float, device: object = None) -> None:
    total = torch.accelerator.get_memory_info()[1]
    torch.ops.sim.set_allowed(None if fraction >= 1 else round(fraction * total))


def _device_module() -> types.ModuleType:
    """What torch and transformers look for in the counterpart of `torch.cuda`."""
    accelerator = torch.accelerator
    module = types.ModuleType("torch.sim")
    module.__dict__.update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=accelerator.set_device_index,
        device=lambda device: contextlib.nullcontext(),
        Stream=torch.Stream,
        Event=torch.Event,
        stream=lambda stream: contextlib.nullcontext() if stream is None else stream,
        current_stream=accelerator.current_stream,
        set_stream=accelerator.set_stream,
        synchronize=accelerator.synchronize,
        empty_cache=accelerator.empty_cache,
        memory_allocated=accelerator.memory_allocated,
        max_memory_allocated=accelerator.max_memory_allocated,
        reset_peak_memory_stats=accelerator.reset_peak_memory_stats,
        mem_get_info=accelerator.get_memory_info,
        set_per_process_memory_fraction=_set_fraction,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # The device draws from the host's generator.
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=torch.default_generator.manual_seed,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    return module
