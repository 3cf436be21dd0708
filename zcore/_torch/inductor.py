"""Shows the engine's dispatch modes what inductor's generated code allocates.

That code skips the dispatcher, through one shortcut for each type of device. A watcher could then neither make room
before such an allocation nor try it again. Each generated module binds the shortcuts to names of its own as it loads.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from zcore._torch.dynamo import uncompiled
from zcore._torch.modes import engine_modes

_C: Any = torch._C
SHORTCUTS = {"cpu": "_empty_strided_cpu", "cuda": "_empty_strided_cuda", "xpu": "_empty_strided_xpu"}


def dispatching(shortcut: Callable[..., torch.Tensor], device_type: str) -> Callable[..., torch.Tensor]:
    @uncompiled
    def allocate(size: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if _C._len_torch_dispatch_stack() and engine_modes():
            return torch.empty_strided(size, strides, dtype=dtype, device=device_type)
        return shortcut(size, strides, dtype)

    return allocate


def generated_namespaces() -> list[dict[str, Any]]:
    """Those of the modules that have been loaded so far. To import inductor for this would take seconds."""
    cache = sys.modules.get("torch._inductor.codecache")
    return [] if cache is None else [vars(module) for module in cache.PyCodeCache.modules]
