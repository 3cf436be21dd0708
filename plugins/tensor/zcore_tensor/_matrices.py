"""Turns the styles of layers into the dimension that is cut of each parameter."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import nn

from zcore import ZcoreError
from zcore_tensor._plans import Style, layers_in


class Matrix(NamedTuple):
    """A parameter that is cut."""

    name: str
    dim: int
    count: int  # type: ignore[assignment]
    """Of the things that the ranks share out."""
    counts: str
    """What those are."""


def matrices_of(model: nn.Module, styles: Mapping[nn.Module, Style]) -> dict[torch.Tensor, Matrix]:
    names = {module: name for name, module in model.named_modules()}
    matrices: dict[torch.Tensor, Matrix] = {}
    for module, style in styles.items():
        layers = layers_in(module) if style is not Style.WHOLE else []
        for layer in layers:
            own, dim = dict(layer.named_parameters(recurse=False)), _cut_dim(layer, style)
            # Of an adapter's two matrices, only one has the dimension that is cut.
            if "weight" not in own or (length := own["weight"].shape[dim]) != _length(layers[0], style):
                continue
            count, counts = length, "outputs" if style is not Style.ROWS else "inputs"
            width = getattr(model.get_submodule(names[module].rpartition(".")[0]), "head_dim", None)
            if isinstance(layer, nn.Embedding):
                counts = "tokens" if style is Style.ROWS else "features"
            elif style is Style.HEADS and isinstance(width, int) and length % width == 0:
                count, counts = length // width, "heads"
            matrices.setdefault(own["weight"], Matrix(f"{names[layer]}.weight", dim, count, counts))
            if "bias" in own and style is not Style.ROWS:
                matrices.setdefault(own["bias"], Matrix(f"{names[layer]}.bias", 0, count, counts))
    return matrices


def _cut_dim(layer: nn.Module, style: Style) -> int:
    """Rows are inputs and columns outputs. A linear layer keeps its matrix transposed."""
    return int((style is Style.ROWS) == isinstance(layer, nn.Linear))


def _length(layer: nn.Module, style: Style) -> int:
    return layer.get_parameter("weight").shape[_cut_dim(layer, style)]


def require_divisible(matrices: Collection[Matrix], size: int, ranks: int) -> None:
    misfits = [matrix for matrix in matrices if matrix.count % size]
    if not misfits:
        return
    first = min(misfits, key=lambda matrix: matrix.count)
    counts = {ranks, *(matrix.count for matrix in matrices)}
    *others, last = (str(each) for each in range(1, ranks + 1) if all(count % each == 0 for count in counts))
    sizes = f"{', '.join(others)} or {last}" if others else last
    advice = ""
    if vocabulary := next((matrix.count for matrix in misfits if matrix.counts == "tokens"), None):
        advice = f" Or pad the vocabulary to {vocabulary + -vocabulary % size}, or leave it whole: vocabulary=False."
    raise ZcoreError(
        f'topology "tensor": the {first.count} {first.counts} of {first.name} do not divide over size={size}: '
        f"{first.count} = {size} x {first.count // size} + {first.count % size}. "
        f"Use size {sizes}, to divide every matrix and the {ranks} ranks.{advice}"
    )
