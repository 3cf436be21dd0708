"""Makes paged tensors known to torch, at the first launch."""

import functools

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.tensor.dispatch import run_operator
from zcore._runtime.tensor.paged import PagedTensor
from zcore._torch.patches import allow_foreach, before_data_assignment, note_tidying, show_to_flex_attention


@functools.cache
def install_paged_tensors() -> None:
    PagedTensor._run_operator = staticmethod(run_operator)  # the handlers make paged tensors, so they come second
    allow_foreach(PagedTensor)
    before_data_assignment(_accepts_as_data)
    show_to_flex_attention(PagedTensor, "_zcore_plain")
    note_tidying()


def _accepts_as_data(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    """A weight's own setter judges what it is given, on every kind of device."""
    if isinstance(source, PagedTensor) and not isinstance(tensor, PagedTensor):
        raise ZcoreError("A plain tensor's .data cannot become an alias of a sharded one. Assign a clone() of it.")
    return isinstance(tensor, PagedTensor) and tensor._zcore_weight is not None
