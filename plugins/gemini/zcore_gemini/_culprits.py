"""The largest live tensors and the lines that made them, for an error to name."""

import inspect
import os
import weakref
from collections import Counter
from types import FrameType
from typing import Any, NamedTuple

import torch

import zcore
from zcore import format_size

_NAMED = 3  # kinds of tensor in one message
_LIBRARIES = tuple(os.path.dirname(each) + os.sep for each in (torch.__file__, zcore.__file__, __file__))
_UNNAMED = (*_LIBRARIES, "<")  # how the files start whose lines say nothing to a user


class _Origin(NamedTuple):
    """What tensors have in common that one line makes in every layer."""

    size: int
    dtype: torch.dtype
    shape: torch.Size
    line: str

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{format_size(self.size)}, {dtype} {list(self.shape)}, from {self.line}"


def calling_line() -> str:
    """The innermost line that is neither torch's nor zcore's. Autograd's own threads have none."""
    frame = inspect.currentframe()
    while frame is not None and _is_unnamed(frame):
        frame = frame.f_back
    return "backward" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _is_unnamed(frame: FrameType) -> bool:
    """The code that torch generates lies outside its folder, but in its package."""
    return frame.f_code.co_filename.startswith(_UNNAMED) or frame.f_globals.get("__name__", "").startswith("torch.")


class Culprits:
    """Finding a line takes time, so only tensors of some size are noted."""

    def __init__(self, device: torch.device, smallest: int) -> None:
        self._type, self._smallest = device.type, smallest
        self._origins = weakref.WeakKeyDictionary[torch.UntypedStorage, _Origin]()

    def note(self, op: Any, result: Any) -> None:
        if isinstance(result, list | tuple):
            for each in result:
                self.note(op, each)
        elif type(result) is torch.Tensor and result.layout == torch.strided and result.nbytes >= self._smallest:
            storage = result.untyped_storage()
            if result.device.type == self._type and not getattr(op, "is_view", True) and storage not in self._origins:
                shape = torch.Size([result.numel()]) if result.is_nested else result.shape
                self._origins[storage] = _Origin(storage.nbytes(), result.dtype, shape, calling_line())

    def describe(self) -> str:
        counts = Counter(self._origins.values())
        largest = sorted(counts, key=lambda origin: -origin.size * counts[origin])[:_NAMED]
        return "; ".join(f"{counts[each]} of {each}" if counts[each] > 1 else str(each) for each in largest)
