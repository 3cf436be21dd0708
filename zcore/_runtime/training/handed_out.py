"""Notices writes to the tensors of a state dict.

In plain PyTorch those are the model's own memory, so a write to one changes the model. Here they are copies, and such a
write is an error unless the dict is loaded next. A write through `.data` leaves no mark on a tensor, and a checksum at
every step would be slow. So each copy's memory is marked copy-on-write, with no second owner: torch takes that mark
off, at no cost, when anything asks for a writable pointer. Only then is the checksum taken again.
"""

import contextlib
from typing import NamedTuple

import torch

from zcore._kernel.errors import ZcoreError
from zcore._torch.layout import Layout, checksum
from zcore._torch.modes import unobserved
from zcore._torch.tensors import is_copy_on_write, make_copy_on_write, memory_is_shared


class _Copy(NamedTuple):
    """One tensor of a state dict. Its memory is kept until the first check after the user has dropped it."""

    name: str
    flat: torch.Tensor
    checksum: int


class HandedOut:
    """The copies, by the thing that loading them would fill: a store, a buffer or an optimizer."""

    def __init__(self) -> None:
        self.copies: dict[object, list[_Copy]] = {}

    def add(self, origin: object, name: str, copy: torch.Tensor) -> None:
        if copy.layout is torch.strided and copy.numel() and type(copy) is torch.Tensor:
            with unobserved():
                flat = Layout.of(copy).flatten(copy.detach())
            self.copies.setdefault(origin, []).append(_Copy(name, flat, checksum(flat)))
            _mark(flat)

    def accept(self, origin: object) -> None:
        """It is being loaded, which makes earlier writes count or overwrites them. Later ones are still noticed."""
        for copy in self.copies.pop(origin, ()):
            if memory_is_shared(copy.flat):
                self.add(origin, copy.name, copy.flat)

    def check(self, origin: object) -> None:
        copies = self.copies.pop(origin, [])
        if written := next(filter(_is_written, copies), None):
            self.copies.clear()  # one error for a whole dict
            raise ZcoreError(
                f'The tensor "{written.name}" of a state_dict() was written to. It is a copy of what is sharded, so '
                "the write has not reached that. Call load_state_dict() with the dict on every rank, also after "
                "torch.distributed.checkpoint.load has filled it. To change only the copy, clone() it first."
            )
        if alive := [copy for copy in copies if memory_is_shared(copy.flat)]:
            self.copies[origin] = alive

    def check_all(self) -> None:
        for origin in list(self.copies):
            self.check(origin)


def _is_written(copy: _Copy) -> bool:
    if is_copy_on_write(copy.flat):
        return False
    written = checksum(copy.flat) != copy.checksum  # saving it, too, asks for a pointer
    _mark(copy.flat)
    return written


def _mark(flat: torch.Tensor) -> None:
    """Not if NumPy has a pointer to it, nor if it is in /dev/shm. Its checksum is then taken at every check."""
    if flat.untyped_storage().resizable():
        with unobserved(), contextlib.suppress(RuntimeError):
            make_copy_on_write(flat)
