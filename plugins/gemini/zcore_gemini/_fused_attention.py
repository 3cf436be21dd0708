"""The kernels that torch's own attention layers use in evaluation. On the CPU they make all of the scores at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from zcore_gemini import _torch_private as private

aten = torch.ops.aten
FUSED_ATTENTION = {aten._native_multi_head_attention.default, aten._transformer_encoder_layer_fwd.default}
_COPIES_OF_THE_INPUT = 8  # queries, keys and values, twice; the heads' results, and those joined
_PART = 8  # one part in this many of the device is for some samples' scores


def size_inside(op: Any, args: Sequence[Any]) -> int:
    """What such a kernel allocates besides its results. It pads a nested tensor first."""
    named, tokens = _named(op, args), args[0]
    length = max(len(sample) for sample in tokens.unbind()) if tokens.is_nested else tokens.size(1)
    has_a_mask = tokens.is_nested or named.get("mask") is not None
    scores = (named.get("num_head") or named["num_heads"]) * length * (2.25 if has_a_mask else 1)
    wide = 2 * len(named["ffn_weight_1"]) if "ffn_weight_1" in named else 0
    return int(tokens.size(0) * length * (scores + wide + _COPIES_OF_THE_INPUT * named["embed_dim"]) * tokens.itemsize)


def can_be_divided(op: Any, args: Sequence[Any]) -> bool:
    return op in FUSED_ATTENTION and args[0].is_cpu and not args[0].is_nested and args[0].numel() > 0


def in_parts(op: Any, args: Sequence[Any], capacity: int, run: Callable[..., Any]) -> Any:
    """Its result, from a few samples at a time. `run` is `zcore.Stash.run`."""
    tokens, named = args[0], _named(op, args)
    divided = [tokens, named["mask"]] if named.get("mask_type") else [tokens]  # a mask of type 0 is for all samples
    at_once = max(len(tokens) * (capacity // _PART) // size_inside(op, args), 1)
    parts = []
    for start in range(0, len(tokens), at_once):
        pieces = {id(each): each[start : start + at_once] for each in divided}
        parts.append(run(op, [pieces.get(id(each), each) for each in args], {}))
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)
    return tuple(None if results[0] is None else torch.cat(results) for results in zip(*parts, strict=True))


def _named(op: Any, args: Sequence[Any]) -> dict[str, Any]:
    return {formal.name: each for formal, each in zip(private.schema_of(op).arguments, args, strict=False)}
