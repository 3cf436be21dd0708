"""Kernels that accelerators have and the CPU lacks: the fused LSTM and GRU cells, and a histogram of integers."""

import functools

import torch
from torch import Tensor


@functools.cache  # the registrations last as long as the library object
def register_kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    # Under the autograd key too, so that autograd records the steps and needs no fused backward.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)
    library.impl("histc", _histogram, "PrivateUse1")
    return library


def _histogram(values: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    return torch.histc(values.cpu().double(), bins, min, max).to(values.device, values.dtype)


def _lstm_cell(
    inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    admit, keep, candidate, emit = (_biased(inputs, input_bias) + _biased(hidden, hidden_bias)).chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(
    inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _biased(inputs, input_bias).chunk(3, 1)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden, hidden_bias).chunk(3, 1)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_keep + hidden_keep).sigmoid() * (state - new), state.new_empty(0)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias
