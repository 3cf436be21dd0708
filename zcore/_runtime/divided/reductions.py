"""Rules for functions that work along some dimensions. If the cut one is not among them, each rank works alone."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from zcore._runtime.divided.call import Call, dims_in, precise, require, rule_for
from zcore._runtime.divided.cuts import even_cut
from zcore._runtime.divided.elementwise import elementwise


def _alone(call: Call, dims: Sequence[int], input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The result has those dimensions, or none of them."""
    require(call.cut.dim not in dims)
    result = call.function(call.only(input, *args, *kwargs.values()), *args, **kwargs)
    first = result if isinstance(result, torch.Tensor) else result[0]
    dropped = sum(dim < call.cut.dim for dim in dims) if first.ndim < input.ndim else 0
    return call.join(result, call.cut.dim - dropped)


def _along(place: int, default: int | None, across: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """The rule for a function whose `dim` is at this place after its input. `across` is for the cut dimension."""

    def rule(call: Call, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        dim = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("dims", default))
        require(input is call.lead and not isinstance(dim, bool | torch.Tensor))
        dims = dims_in(dim, input)
        if across is not None and call.cut.dim in dims:
            return across(call, dims, *args[place + 1 :], **{k: v for k, v in kwargs.items() if k != "dim"})
        return _alone(call, dims, input, *args, **kwargs)

    return rule


def _result_dtype(call: Call, dtype: torch.dtype | None) -> torch.dtype:
    """Autocast decides for itself which of these functions give fp32, so a tiny call asks it."""
    sample = torch.zeros(1, dtype=dtype or call.lead.dtype, device=call.lead.device)
    return call.function(sample, 0, **({"dtype": dtype} if dtype else {})).dtype


def _sum(call: Call, dims: list[int], keepdim: bool = False, dtype: torch.dtype | None = None) -> torch.Tensor:
    wanted = _result_dtype(call, dtype)
    total = call.team.sum(call.piece.sum(dims, keepdim, dtype=precise(wanted) if wanted.is_floating_point else wanted))
    if call.name == "mean":
        total = total / math.prod(call.lead.shape[dim] for dim in dims)
    return total.to(wanted)


def _by_rank(call: Call, value: torch.Tensor) -> torch.Tensor:
    """Each rank's one value along the cut dimension, side by side."""
    team = call.team
    return team.whole(team.join(value, even_cut(call.cut.dim, team.size, team.size)))


def _shifted(call: Call, dims: list[int], dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's piece less the largest value of all ranks, so that its exponential is safe, and that value."""
    piece = call.piece.to(precise(dtype))
    with torch.no_grad():
        top = _by_rank(call, piece.amax(dims, keepdim=True)).amax(call.cut.dim, keepdim=True)
        top = top.masked_fill(top.isinf(), 0)
    return piece - top, top


def _logsumexp(call: Call, dims: list[int], keepdim: bool = False) -> torch.Tensor:
    wanted = _result_dtype(call, None)
    shifted, top = _shifted(call, dims, wanted)
    result = (call.team.sum(shifted.exp().sum(dims, keepdim=True)).log() + top).to(wanted)
    return result if keepdim else result.squeeze(dims)


def _softmax(call: Call, dims: list[int], dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
    require(len(dims) == 1)
    wanted = _result_dtype(call, dtype)
    shifted, _top = _shifted(call, dims, wanted)
    total = call.team.sum((powers := shifted.exp()).sum(dims, keepdim=True))
    return call.join((powers / total if call.name == "softmax" else shifted - total.log()).to(wanted))


def _argmax(call: Call, dims: list[int], keepdim: bool = False) -> torch.Tensor:
    require(len(dims) == 1 and call.cut.repeats == 1)
    piece, dim = call.piece.detach(), call.cut.dim
    winner = _by_rank(call, piece.amax(dim, keepdim=True)).argmax(dim, keepdim=True)
    places = _by_rank(call, piece.argmax(dim, keepdim=True) + call.cut.bounds[call.team.index])
    return places.gather(dim, winner) if keepdim else places.gather(dim, winner).squeeze(dim)


rule_for("sum mean")(_along(0, None, _sum))
rule_for("logsumexp")(_along(0, None, _logsumexp))
rule_for("softmax log_softmax", F.softmax, F.log_softmax)(_along(0, None, _softmax))
rule_for("argmax")(_along(0, None, _argmax))
rule_for("amax amin argmin prod any all var std var_mean std_mean cumsum cumprod select count_nonzero")(_along(0, None))
rule_for("unbind")(_along(0, 0))
rule_for("sort argsort", F.glu)(_along(0, -1))
rule_for("chunk split split_with_sizes tensor_split")(_along(1, 0))
rule_for("topk")(_along(1, -1))
rule_for("norm roll", torch.linalg.norm, torch.linalg.vector_norm)(_along(1, None))
rule_for("", F.normalize)(_along(1, 1))


@rule_for("max min")
def _extreme(call: Call, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    is_binary = any(isinstance(each, torch.Tensor) for each in (*args, *kwargs.values()))
    return (elementwise if is_binary else _along(0, None))(call, input, *args, **kwargs)


def _on_the_last(count: int, call: Call, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return _alone(call, range(input.ndim - count, input.ndim), input, *args, **kwargs)


rule_for("view_as_real")(functools.partial(_on_the_last, 0))
rule_for("view_as_complex")(functools.partial(_on_the_last, 1))
rule_for("tril triu")(functools.partial(_on_the_last, 2))


@rule_for("layer_norm rms_norm", F.layer_norm, F.rms_norm)
def _norm(call: Call, input: torch.Tensor, normalized_shape: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    return _on_the_last(len(normalized_shape), call, input, normalized_shape, *args, **kwargs)
