"""Loads the device and registers its module, `torch.sim`."""

import contextlib
import os
import socket
import threading
import types
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from zcore import ZcoreError
from zcore_zoo.simdevice._backend import register_backend
from zcore_zoo.simdevice._build import build
from zcore_zoo.simdevice._kernels import register_kernels

_MOST_DEVICES = 16  # as in sim.h

_installing = threading.Lock()
_installed_as: list[tuple[tuple[int, ...] | None, bool]] = []


def install(*, devices: Sequence[int] | None = None, strict: bool = False) -> torch.device:
    """Make "sim" this process's accelerator, for good, and return its first device.

    `devices` numbers those of the machine's devices that the process sees, as CUDA_VISIBLE_DEVICES does. By default
    it has one of its own. A `strict` device has a late default stream, pageable host memory and a backend like NCCL.
    """
    if devices is not None and not (isinstance(devices, Sequence) and 0 < len(devices) <= _MOST_DEVICES):
        raise ZcoreError(f"devices={devices!r} is not valid. Give 1 to {_MOST_DEVICES} numbers, such as [0, 1].")
    options = None if devices is None else tuple(devices), strict
    with _installing:
        if not _installed_as:
            _load(*options)
            _installed_as.append(options)
        elif options not in (_installed_as[0], (None, False)):
            raise ZcoreError("the simulated device is installed with other options, for good. Use a new process.")
    return torch.device("sim", 0)


def _load(devices: Sequence[int] | None, strict: bool) -> None:
    numbers = [f"of process {os.getpid()}"] if devices is None else devices
    uuids = [f"sim {number} on {socket.gethostname()}" for number in numbers]
    torch.ops.load_library(str(build()))
    torch.ops.sim.set_up(len(uuids), strict)
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _device_module(uuids))
    register_kernels()
    _extend_gloo()
    if strict:
        register_backend()
    torch.ops.sim.start_autograd_thread()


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


def _index(device: Any) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


def _device_module(uuids: Sequence[str]) -> types.ModuleType:
    """What torch and transformers look for in the counterpart of `torch.cuda`."""
    accelerator, fractions = torch.accelerator, [1.0] * len(uuids)

    def set_fraction(fraction: float, device: Any = None) -> None:
        index = _index(device)
        total = accelerator.get_memory_info(index)[1]
        torch.ops.sim.set_allowed(index, None if fraction >= 1 else round(fraction * total))
        fractions[index] = fraction

    def properties(device: Any = None) -> types.SimpleNamespace:
        index = _index(device)
        return types.SimpleNamespace(name="sim", uuid=uuids[index], total_memory=accelerator.get_memory_info(index)[1])

    module = types.ModuleType("torch.sim")
    module.__dict__.update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _lazy_init=lambda: None,  # without it, torch 2.11 takes the device for unused and skips `synchronize`
        _is_in_bad_fork=lambda: False,
        device_count=lambda: len(uuids),
        current_device=accelerator.current_device_index,
        set_device=accelerator.set_device_index,
        device=lambda device: accelerator.device_index(_index(device)),
        get_device_properties=properties,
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
        set_per_process_memory_fraction=set_fraction,
        get_per_process_memory_fraction=lambda device=None: fractions[_index(device)],
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # The device draws from the host's generator.
        manual_seed=torch.default_generator.manual_seed,
        manual_seed_all=torch.default_generator.manual_seed,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    return module
