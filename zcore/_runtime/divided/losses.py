"""Rules for the losses over a vocabulary, whose input is the largest tensor of a language model."""

from typing import Any

import torch
import torch.nn.functional as F

from zcore._runtime.divided.call import Call, is_autocasting, precise, require, rule_for
from zcore._runtime.divided.divider import all_whole


@rule_for("", F.cross_entropy, F.nll_loss)
def _class_loss(
    call: Call, input: torch.Tensor, target: torch.Tensor, reduction: str = "mean", **options: Any
) -> torch.Tensor:
    require(input is call.lead and input.ndim > 1 and reduction in ("none", "sum", "mean"))
    require(options.get("size_average") is None and options.get("reduce") is None)
    require(target.dtype is torch.int64 and target.shape == (input.shape[0], *input.shape[2:]))  # not probabilities
    target, weight = all_whole(target), options.get("weight")
    counts = target != options.get("ignore_index", -100)
    if call.cut.dim == 1:
        require(weight is None)
        losses = _over_divided_classes(call, target.masked_fill(~counts, 0), options.get("label_smoothing", 0.0))
        losses = losses.masked_fill(~counts, 0)
        total = losses if reduction == "none" else losses.sum()
    else:
        dim = max(call.cut.dim - 1, 0)
        own = call.function(call.piece, call.along(target, dim), reduction="none", **options)
        # The ranks' sums are added before the division, since they may count different numbers of labels.
        total = call.join(own, dim) if reduction == "none" else call.team.sum(own.sum(dtype=precise(own.dtype)))
    if reduction == "mean":
        total = total / (counts if weight is None else weight[target.masked_fill(~counts, 0)] * counts).sum()
    return total.to(precise(input.dtype) if is_autocasting(input) else input.dtype)


def _over_divided_classes(call: Call, target: torch.Tensor, smoothing: float) -> torch.Tensor:
    scores = call.lead.to(precise(call.lead.dtype))
    wanted = scores.gather(1, target.unsqueeze(1)).squeeze(1)
    if smoothing:
        wanted = wanted * (1 - smoothing) + scores.mean(1) * smoothing
    return scores.logsumexp(1) - wanted if call.function is F.cross_entropy else -wanted
