"""Attention on divided tensors: each rank runs the model's own kernel, on whole sequences and some of the heads."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.weak import WeakIdKeyDictionary

from zcore._kernel.axes import Cut
from zcore._runtime.divided.call import Call, is_autocasting, require, rule_for
from zcore._runtime.divided.cuts import even_cut, lengths_of, moved
from zcore._runtime.divided.divider import Divider, all_whole, first_team
from zcore._runtime.divided.tensor import cuts_of
from zcore._torch.modes import unobserved
from zcore._torch.operators import without_overrides
from zcore._torch.tensors import version_of

_BATCH, _HEADS, _SEQUENCE = range(3)

_MULTI_HEAD = without_overrides(F.multi_head_attention_forward)
_ADDITIVE: Any = WeakIdKeyDictionary()
"""By boolean mask: its additive forms, for as long as autograd keeps them."""

Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Any], torch.Tensor]


def attend_by_heads(
    kernel: Kernel,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Any = None,
    *,
    heads_in_result: int = _HEADS,
    is_random: bool = False,
) -> torch.Tensor:
    """`kernel(query, key, value, mask)`, where those may be divided and the kernel knows nothing of that.

    They are [batch, heads, sequence, width], and several heads may share one of the key's. The kernel must treat all
    heads alike. Its result has them in dimension 1 or 2. A mask of four dimensions may have heads of its own.
    """
    if not cuts_of(query):
        mask = all_whole(mask, "attention") if isinstance(mask, torch.Tensor) else mask
        return kernel(query, all_whole(key, "attention"), all_whole(value, "attention"), mask)
    inner = functools.partial(attend_by_heads, kernel, heads_in_result=heads_in_result, is_random=is_random)
    team, heads = first_team(query), query.shape[_HEADS]
    cut = cuts_of(query)[team]
    is_cut_usefully = cut.dim in (_HEADS, _SEQUENCE) and cut.repeats == 1 and all(lengths_of(cut))
    if not is_cut_usefully:
        return inner(team.whole(query, "attention"), key, value, mask)

    by_heads = cut if cut.dim == _HEADS else even_cut(_HEADS, max(heads, team.size), team.size)
    key, value = (_with_enough_heads(each, heads, by_heads) for each in (key, value))
    tensors = [query, key, value]
    if has_heads := isinstance(mask, torch.Tensor) and mask.ndim == 4 and mask.shape[_HEADS] > 1:
        tensors.append(mask)
    if heads < team.size:  # the spare ranks compute heads of zeros, and so take part in backward
        tensors = [F.pad(tensor, (0, 0, 0, 0, 0, team.size - heads)) for tensor in tensors]
    pieces = team.pieces(tensors, [_scaled(by_heads, tensor.shape[_HEADS]) for tensor in tensors])
    if not has_heads:
        pieces.append(team.whole(mask, "attention") if isinstance(mask, torch.Tensor) else mask)
    with _random_of_its_own(team, query.device) if is_random else contextlib.nullcontext():
        result = team.join(inner(*pieces), moved(by_heads, heads_in_result))
    if cut.dim == _HEADS:
        return result
    by_tokens = moved(cut, _HEADS + _SEQUENCE - heads_in_result)
    return team.join(team.piece(result, by_tokens).narrow(heads_in_result, 0, heads), by_tokens)


def _with_enough_heads(shared: torch.Tensor, heads: int, by_heads: Cut) -> torch.Tensor:
    """Repeat the heads of a key or value as little as will give each rank those that its queries use.

    8 heads that share 2 have groups of 4. Four ranks take 2 heads each, so the groups become ones of 2, with 4 keys.
    """
    group = heads // shared.shape[_HEADS]
    fitting = (each for each in range(group, 0, -1) if not any(count % each for count in (group, *by_heads.bounds)))
    repeats = group // next(fitting)
    return shared if repeats == 1 else shared.repeat_interleave(repeats, _HEADS)


def _scaled(cut: Cut, length: int) -> Cut:
    return Cut(cut.dim, tuple(bound * length // cut.bounds[-1] for bound in cut.bounds))


@contextlib.contextmanager
def _random_of_its_own(team: Divider, device: torch.device) -> Iterator[None]:
    """A kernel's dropout must differ between the ranks' heads, and leave their generators alike."""
    with unobserved():
        seed = int(torch.randint(1 << 62, (), device="cpu")) + team.index
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
        yield


@rule_for("", F.scaled_dot_product_attention)
def _scaled_dot_product(
    call: Call,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    require(query.ndim == key.ndim == value.ndim and query.ndim in (3, 4))
    mask = attn_mask
    if mask is not None and mask.ndim == 3:
        mask = mask.unsqueeze(_HEADS if query.ndim == 3 else _BATCH)
    if query.ndim == 3:  # one head
        query, key, value = (tensor.unsqueeze(_HEADS) for tensor in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, **options).squeeze(_HEADS)
    heads, key_heads = query.shape[_HEADS], key.shape[_HEADS]
    require(key_heads == value.shape[_HEADS] and heads % key_heads == 0)
    require(key_heads in (1, heads) or options.get("enable_gqa"))

    def kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any) -> torch.Tensor:
        is_grouped = query.shape[_HEADS] != key.shape[_HEADS]
        own = options | {"enable_gqa": is_grouped}
        return F.scaled_dot_product_attention(query, key, value, _additive(mask, query), dropout_p, is_causal, **own)

    return attend_by_heads(kernel, query, key, value, mask, is_random=dropout_p > 0)


def _additive(mask: torch.Tensor | None, query: torch.Tensor) -> torch.Tensor | None:
    """The kernel would turn a boolean mask into this, and save one in each layer. No rank has less than all of it."""
    if mask is None or mask.dtype is not torch.bool or mask.is_inference() or not torch.is_grad_enabled():
        return mask
    dtype = query.dtype
    if is_autocasting(query) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
    key, known = (version_of(mask), dtype), _ADDITIVE.setdefault(mask, weakref.WeakValueDictionary())
    if (additive := known.get(key)) is None:
        additive = known[key] = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)
    return additive


@rule_for("", F.multi_head_attention_forward)
def _multi_head(call: Call, *args: Any, **kwargs: Any) -> Any:
    """It is made of functions that have rules."""
    return _MULTI_HEAD(*args, **kwargs)
