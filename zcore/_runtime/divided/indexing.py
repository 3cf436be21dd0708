"""Rules for functions that pick elements."""

from typing import Any

import torch
import torch.nn.functional as F

from zcore._kernel.axes import Cut
from zcore._runtime.divided.call import Call, dims_in, require, rule_for
from zcore._runtime.divided.cuts import moved


def _consumed(entry: object) -> int:
    """The number of dimensions that an entry of an index stands for."""
    if isinstance(entry, torch.Tensor) and entry.dtype in (torch.bool, torch.uint8):
        return entry.ndim
    require(isinstance(entry, torch.Tensor | slice) or type(entry) is int or entry is None or entry is ...)
    return int(entry is not None and entry is not ...)


def _spelled_out(index: Any, ndim: int) -> list[Any]:
    """With an entry for every dimension, and no ellipsis."""
    entries = list(index) if isinstance(index, tuple) else [index]
    missing = ndim - sum(map(_consumed, entries))
    places = [place for place, entry in enumerate(entries) if entry is ...] or [len(entries)]
    require(missing >= 0 and len(places) == 1)
    entries[places[0] : places[0] + 1] = [slice(None)] * missing
    return entries


def _local_index(call: Call, index: Any) -> tuple[tuple[Any, ...], Cut]:
    """The index into this rank's piece, and the cut of the result, with its dimension counted from the end."""
    entries, cut, dim = _spelled_out(index, call.lead.ndim), call.cut, 0
    for place, entry in enumerate(entries):  # noqa: B007
        if (dim := dim + _consumed(entry)) > cut.dim:
            break
    later = entries[place + 1 :]
    require(isinstance(entry, slice) and not any(isinstance(each, torch.Tensor) for each in later))
    start, stop, step = entry.indices(length := call.lead.shape[cut.dim])
    if (start, stop, step) != (0, length, 1):
        require(step == 1 and cut.repeats == 1 and stop - start > 1)
        first = cut.bounds[call.team.index]
        entry = slice(max(start - first, 0), max(stop - first, 0))
        cut = Cut(cut.dim, tuple(min(max(bound, start), stop) - start for bound in cut.bounds))
    from_the_end = -1 - sum(type(each) is not int for each in later)
    return (*map(call.whole, entries[:place]), entry, *later), moved(cut, from_the_end)


@rule_for("__getitem__")
def _getitem(call: Call, input: torch.Tensor, index: Any) -> Any:
    if index is call.lead and input is not call.lead and index.dtype in (torch.int32, torch.int64):
        return call.join(call.whole(input)[call.piece])  # a lookup in a table
    require(input is call.lead)
    index, cut = _local_index(call, index)
    result = call.piece[index]
    return call.team.join(result, moved(cut, cut.dim % result.ndim))


@rule_for("__setitem__")
def _setitem(call: Call, input: torch.Tensor, index: Any, value: Any) -> None:
    require(input is call.lead)
    index, cut = _local_index(call, index)
    require(cut.bounds == call.cut.bounds)  # or else a rank might have nothing to write
    call.piece[index] = call.along(value, cut.dim)


@rule_for("narrow")
def _narrow(call: Call, input: torch.Tensor, dim: int, start: Any, length: int) -> Any:
    require(isinstance(start, int) and 0 <= start <= start + length <= input.shape[dim])
    return input[(slice(None),) * (dim % input.ndim) + (slice(start, start + length),)]


@rule_for("index_select")
def _index_select(call: Call, input: torch.Tensor, dim: int, index: torch.Tensor) -> Any:
    require(dims_in(dim, input) != [call.cut.dim])
    return call.join(call.only(input, index).index_select(dim, index))


@rule_for("gather")
def _gather(call: Call, input: torch.Tensor, dim: int, index: torch.Tensor, **options: Any) -> Any:
    cut = call.cut
    require(input.ndim == index.ndim and not any(options.values()))
    if dims_in(dim, input) != [cut.dim]:
        require(input.shape[cut.dim] == index.shape[cut.dim])
        return call.join(call.along(input, cut.dim).gather(dim, call.along(index, cut.dim)))
    piece = call.only(input, index)
    places, is_here = _places_here(call, cut, index)
    return call.team.sum(piece.gather(dim, places).masked_fill(~is_here, 0))


@rule_for("scatter scatter_ scatter_add scatter_add_")
def _scatter(call: Call, input: torch.Tensor, dim: int, index: torch.Tensor, *rest: Any, **options: Any) -> Any:
    own, in_place = call.cut.dim, call.name.endswith("_")
    tensors = [each for each in (input, index, *rest, *options.values()) if isinstance(each, torch.Tensor)]
    require(all(each.ndim == call.lead.ndim and each.shape[own] == call.lead.shape[own] for each in tensors))
    require(dims_in(dim, input) != [own] and (input is call.lead or not in_place))
    pieces = [call.along(each, own) for each in (input, dim, index, *rest)]
    result = call.function(*pieces, **{name: call.along(each, own) for name, each in options.items()})
    return input if in_place else call.join(result)


@rule_for("", F.one_hot)
def _one_hot(call: Call, input: torch.Tensor, num_classes: int = -1) -> Any:
    require(num_classes > 0)
    return call.join(F.one_hot(call.piece, num_classes))


@rule_for("", F.embedding)
def _embedding(
    call: Call, input: torch.Tensor, weight: torch.Tensor, padding_idx: int | None = None, **options: Any
) -> Any:
    require(options.get("max_norm") is None and not options.get("scale_grad_by_freq"))
    if input is call.lead:
        return call.join(F.embedding(call.piece, call.whole(weight), padding_idx, **options))
    if call.cut.dim == 1:  # every layer that follows would need the result whole
        return call.team.whole(call.join(F.embedding(input, call.piece, padding_idx, **options), -1))
    rows, is_here = _places_here(call, call.cut, input)
    start, stop = call.cut.bounds[call.team.index : call.team.index + 2]
    padding = -1 if padding_idx is None else padding_idx % weight.shape[0]
    found = F.embedding(rows, call.piece, padding - start if start <= padding < stop else None, **options)
    return call.team.sum(found.masked_fill(~is_here.unsqueeze(-1), 0))


def _places_here(call: Call, cut: Cut, index: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices into the cut dimension as ones into this rank's piece, and which of them it really has."""
    require(cut.repeats == 1)
    start, stop = cut.bounds[call.team.index : call.team.index + 2]
    # One that no rank has must be an error, as in plain PyTorch, and on all of them.
    F.embedding(index, torch.empty(cut.bounds[-1], 1, dtype=torch.uint8, device=index.device))
    is_here = (index >= start) & (index < stop)
    return (index - start).masked_fill(~is_here, 0), is_here
