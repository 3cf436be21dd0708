"""Rules for products.

Each names the dimensions of its factors and of its result, as `einsum` does. The factors that have the cut dimension
give their pieces. If the result has it too, it is divided. If not, the ranks sum their results.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from zcore._runtime.divided.call import Call, require, rule_for
from zcore._runtime.divided.cuts import moved

_Names = Sequence[Hashable]


def _product(
    call: Call,
    multiply: Callable[..., torch.Tensor],
    factors: Sequence[tuple[torch.Tensor, _Names]],
    result: _Names,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """The first factor that the team divides decides. `multiply` takes the factors, and then the bias."""
    found = [(cut, names) for factor, names in factors if (cut := call.team.cut_of(factor))]
    require(found)
    cut, name = found[0][0], found[0][1][found[0][0].dim]
    require(all(len(names) == factor.ndim and list(names).count(name) < 2 for factor, names in factors))
    pieces = [call.along(factor, names.index(name) if name in names else None, cut) for factor, names in factors]
    if name in result:
        dim = result.index(name)
        return call.team.join(multiply(*pieces, call.along(bias, dim - len(result), cut)), moved(cut, dim))
    total = call.team.sum(multiply(*pieces, None))
    return total if bias is None else total + bias.to(total.dtype)


def _batch(tensor: torch.Tensor, own: int) -> list[Hashable]:
    """Names for the dimensions before its last few, such that they broadcast."""
    return list(range(own - tensor.ndim, 0))


@rule_for("", F.linear)
def _linear(call: Call, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """The weight comes first, so that it is never the one to travel."""
    rows = _batch(input, 1)
    factors: list[tuple[torch.Tensor, _Names]] = [(weight, ["out", "in"]), (input, [*rows, "in"])]
    return _product(call, lambda weight, input, bias: F.linear(input, weight, bias), factors, [*rows, "out"], bias)


@rule_for("addmm")
def _addmm(call: Call, input: torch.Tensor, mat1: torch.Tensor, mat2: torch.Tensor, **scales: Any) -> Any:
    def multiply(right: torch.Tensor, left: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return left @ right if bias is None else torch.addmm(bias, left, right)

    require(all(scale == 1 for scale in scales.values()))
    return _product(call, multiply, [(mat2, ["in", "out"]), (mat1, ["row", "in"])], ["row", "out"], input)


@rule_for("matmul __matmul__ mm bmm")
def _matmul(call: Call, input: torch.Tensor, other: torch.Tensor) -> Any:
    rows, columns = ["row"] * (input.ndim > 1), ["column"] * (other.ndim > 1)
    left, right = _batch(input, 2), _batch(other, 2)
    factors = [(input, [*left, *rows, "in"]), (other, [*right, "in", *columns])]
    return _product(call, lambda a, b, _: call.function(a, b), factors, [*max(left, right, key=len), *rows, *columns])


@rule_for("baddbmm")
def _baddbmm(
    call: Call, input: torch.Tensor, batch1: torch.Tensor, batch2: torch.Tensor, beta: float = 1, alpha: float = 1
) -> Any:
    product = torch.bmm(batch1, batch2) * alpha
    return product + input.to(product.dtype) * beta if beta else product


@rule_for("einsum")
def _einsum(call: Call, equation: Any, *operands: Any) -> Any:
    operands = tuple(operands[0]) if len(operands) == 1 and isinstance(operands[0], Sequence) else operands
    require(isinstance(equation, str) and "->" in equation)
    terms, _, last = equation.replace(" ", "").partition("->")
    require(len(terms.split(",")) == len(operands))

    def names(term: str, ndim: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        return [*before, *range(len(before + after) - ndim if dots else 0, 0), *after]

    factors = [(each, names(term, each.ndim)) for each, term in zip(operands, terms.split(","), strict=True)]
    spread = max(sum(isinstance(name, int) for name in own) for _, own in factors)
    result = names(last, len(last.replace("...", "")) + spread)
    return _product(call, lambda *pieces: torch.einsum(equation, *pieces[:-1]), factors, result)
