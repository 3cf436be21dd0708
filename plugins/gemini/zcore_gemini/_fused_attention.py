"""The kernels that torch's own attention layers use in evaluation. On the CPU they make all of the scores at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from zcore_gemini import _torch_private as private
from zcore_gemini._sizes import size_of_results

aten = torch.ops.aten
FUSED_ATTENTION = {aten._native_multi_head_attention.default, aten._transformer_encoder_layer_fwd.default}
_COPIES_OF_THE_INPUT = 8  # queries, keys and values, twice; the heads' results, and those joined
_PART = 8  # one part in this many of the device is for some samples' scores


def size_inside(op: Any, args: Sequence[Any]) -> int:
    """What such a kernel allocates besides its results. It pads a nested tensor first."""
    named, tokens = _named(op, args), args[0]
    length = max(len(sample) for sample in tokens.unbind()) if tokens.is_nested else tokens.size(1)
    has_a_mask = tokens.is_nested or named.get("mask") is not None
    are_a_result = named.get("need_weights", True) and not named.get("average_attn_weights", True)
    scores = (named.get("num_head") or named["num_heads"]) * length * ((2.25 if has_a_mask else 1) - are_a_result)
    wide = 2 * len(named["ffn_weight_1"]) if "ffn_weight_1" in named else 0
    return int(tokens.size(0) * length * (scores + wide + _COPIES_OF_THE_INPUT * named["embed_dim"]) * tokens.itemsize)


def size_with_results(op: Any, args: Sequence[Any]) -> int:
    return size_inside(op, args) + size_of_results(op, args, {})


def can_be_divided(op: Any, args: Sequence[Any]) -> bool:
    return op in FUSED_ATTENTION and args[0].is_cpu and not args[0].is_nested and args[0].numel() > 0


def in_parts(op: Any, args: Sequence[Any], capacity: int, run: Callable[..., Any]) -> Any:
    """Its result, from a few samples at a time. `run` is `zcore.Stash.run`."""
    tokens, named = args[0], _named(op, args)
    divided = [tokens, named["mask"]] if named.get("mask_type") else [tokens]  # a mask of type 0 is for all samples
    at_once = max(len(tokens) * (capacity // _PART) // size_with_results(op, args), 1)
    results: list[torch.Tensor | None] = []
    for start in range(0, len(tokens), at_once):
        samples = slice(start, start + at_once)
        pieces = {id(each): each[samples] for each in divided}
        returned = run(op, [pieces.get(id(each), each) for each in args], {})
        parts = [returned] if isinstance(returned, torch.Tensor) else returned
        results = results or [None if part is None else part.new_empty(len(tokens), *part.shape[1:]) for part in parts]
        for result, part in zip(results, parts, strict=True):
            if result is not None:
                result[samples] = part
    return results[0] if len(results) == 1 else tuple(results)


def _named(op: Any, args: Sequence[Any]) -> dict[str, Any]:
    return {formal.name: each for formal, each in zip(private.schema_of(op).arguments, args, strict=False)}
