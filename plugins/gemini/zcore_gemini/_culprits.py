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
from zcore_gemini import _torch_private as private
from zcore_gemini._meters import returns_an_operand

_NAMED = 3  # kinds of tensor in one message
_FEWEST = 1024  # notes that gather before those of dead tensors are thrown out
_LIBRARIES = tuple(os.path.dirname(each) + os.sep for each in (torch.__file__, zcore.__file__, __file__))
_UNNAMED = (*_LIBRARIES, "<")  # how the files start whose lines say nothing to a user
_passed_over: set[str] = set()  # such files that have been met, since each operator is called from a dozen of them

_Note = tuple["weakref.ref[torch.UntypedStorage]", torch.dtype, torch.Size, str]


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
    while frame is not None:
        if (file := frame.f_code.co_filename) not in _passed_over:
            if not _is_unnamed(frame):
                return f"{file}:{frame.f_lineno}"
            _passed_over.add(file)
        frame = frame.f_back
    return "backward"


def _is_unnamed(frame: FrameType) -> bool:
    """The code that torch generates lies outside its folder, but in its package."""
    return frame.f_code.co_filename.startswith(_UNNAMED) or frame.f_globals.get("__name__", "").startswith("torch.")


class Culprits:
    """Finding a line takes time, so only tensors of some size are noted."""

    def __init__(self, device: torch.device, smallest: int) -> None:
        self._type, self._smallest = device.type, smallest
        self._notes: list[_Note] = []  # a table with weak keys would run Python for each tensor that dies
        self._most = _FEWEST

    def note(self, op: Any, result: Any) -> None:
        """The first line to give a storage is the one that made it."""
        if type(result) is not torch.Tensor:
            for each in result if isinstance(result, private.SEQUENCES) else ():
                self.note(op, each)
        elif result.layout is torch.strided and result.nbytes >= self._smallest and _allocates(op):
            self._notes.append((weakref.ref(result.untyped_storage()), result.dtype, _shape_of(result), calling_line()))
            if len(self._notes) > self._most:
                self._notes = list(self._alive().values())
                self._most = 2 * len(self._notes) + _FEWEST

    def describe(self) -> str:
        counts = Counter(_Origin(storage.nbytes(), *note[1:]) for storage, note in self._alive().items())
        largest = sorted(counts, key=lambda origin: -origin.size * counts[origin])[:_NAMED]
        return "; ".join(f"{counts[each]} of {each}" if counts[each] > 1 else str(each) for each in largest)

    def _alive(self) -> dict[torch.UntypedStorage, _Note]:
        alive = {storage: note for note in reversed(self._notes) if (storage := note[0]()) is not None}
        return {storage: note for storage, note in alive.items() if storage.device.type == self._type}


def _allocates(op: Any) -> bool:
    """A write in place does not, and it may be to a small part of a large buffer."""
    return not (getattr(op, "is_view", True) or returns_an_operand(op))


def _shape_of(tensor: torch.Tensor) -> torch.Size:
    return torch.Size([tensor.numel()]) if tensor.is_nested else tensor.shape
