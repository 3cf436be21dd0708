"""The functions that take a deferred tensor in tiles: those that reduce over its last dimension.

Each has the signature of the function that it replaces, and returns None for a call that it leaves to that.
"""

import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from zcore_gemini import _torch_private as private
from zcore_gemini._deferred.bypass import bypass
from zcore_gemini._deferred.bypassed import LastStep, SavedVersion, checks_versions
from zcore_gemini._deferred.checkpointed import is_in_forward
from zcore_gemini._deferred.formula import call
from zcore_gemini._deferred.matrix import given
from zcore_gemini._deferred.tensor import Deferred
from zcore_gemini._deferred.tiles import Tiled, TiledSum, exact_sum

_WITHOUT_GRADIENTS = {"argmax", "argmin", "any", "all"}
_ROW_BY_ROW = re.compile(r"(?P<rows>[a-zA-Z.]+)(?P<last>[a-zA-Z]),(?P<both>(?P=rows))?(?P=last)->(?P=rows)")


def _in_tiles(
    function: Callable[..., Any],
    wide: Any,
    rows: Sequence[Any] = (),
    whole: Sequence[torch.Tensor | None] = (),
    summed: bool = False,
    has_a_gradient: bool = True,
    untiled: Callable[..., Any] | None = None,
    is_copied: Sequence[bool] = (),
) -> list[torch.Tensor] | None:
    """`function(wide, *rows, *whole)` on tiles of two dimensions. Each of `rows` has the leading shape of `wide`.

    With `summed`, the result is the sum over all rows, in at least fp32. `untiled` is the call that the user made, if
    that takes other memory than `function`. `is_copied` says which operands that call would copy before it saves them.
    """
    if not isinstance(wide, Deferred) or not wide.dim():
        return None
    room = wide.matrix.room
    if not is_in_forward(run := room.checkpoints.running()):
        return None
    leading, whole = wide.shape[:-1], [each for each in whole if each is not None]
    if any(each.shape[:-1] != leading for each in rows) or any(isinstance(each, Deferred) for each in whole):
        return None
    operands = [each.formula() if isinstance(each, Deferred) else given(each, leading) for each in (wide, *rows)]
    if None in operands:
        return None
    inputs, device = [*filter(None, operands), *map(given, whole)], wide.device.type
    formula = call(last_step := LastStep(_with_this_autocast(function, device)), inputs)
    as_it_is = call(_with_this_autocast(untiled or function, device), inputs)
    needs_gradient = has_a_gradient and torch.is_grad_enabled() and any(t.requires_grad for t in (wide, *rows, *whole))
    is_an_mlp = any(origin.layer for origin in formula.origins)  # made now, its tensors could never be evicted
    if not is_an_mlp and run is None and room.make_if_it_fits(as_it_is, math.prod(leading), needs_gradient):
        return None
    if (bypassed := bypass(formula, [wide, *rows], run)) is None:
        return None
    tiling, small = room.tiling(formula, math.prod(leading)), max(math.prod(leading), formula.widest)
    tiling.bypassed = bypassed
    if needs_gradient and checks_versions() and all(origin.saved is not None for origin in formula.origins):
        last_step.versions = [
            None if copied else SavedVersion.of(each)
            for each, copied in itertools.zip_longest((wide, *rows, *whole), is_copied)
        ]
        bypassed.last_step = last_step
    # A copy of what is small leaves the user free to change it before backward, as a running mean is.
    # What a teacher has computed in inference mode cannot be saved as it is.
    leaves = (each.tensor for each in formula.given.values())
    tensors = [t.clone() if t.numel() <= small or (needs_gradient and t.is_inference()) else t for t in leaves]
    room.tiled(formula, tiling, tensors)
    for origin in formula.origins:
        origin.was_bypassed |= needs_gradient
        origin.was_bypassed_in_its_run |= needs_gradient and run is not None
    # In fp16, gradients vanish unless the loss's scale is known first.
    may_start = summed and needs_gradient and all(each.dtype != torch.float16 for each in tensors)
    if may_start and room.claim_early_gradients(formula, tiling):
        return [TiledSum.apply(tiling, *tensors)]
    with torch.set_grad_enabled(needs_gradient):
        results = Tiled.apply(tiling, *tensors)
    last_step.versions += map(SavedVersion.of, results if bypassed.last_step else ())
    return [exact_sum(each) if summed else each.view((*leading, *each.shape[1:])) for each in results]


def _copied_to_flatten(*operands: torch.Tensor) -> list[bool]:
    """By a product, which makes their leading dimensions one."""
    return [each.dim() > 2 and not each.is_contiguous() for each in operands]


def _with_this_autocast(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """Backward runs it again, under whatever autocast there is then."""
    if not torch.amp.is_autocast_available(device):
        return function
    dtype, enabled = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def as_then(*operands: torch.Tensor) -> Any:
        with torch.autocast(device, dtype, cache_enabled=False) if enabled else private.no_autocast():
            return function(*operands)

    return as_then


def _with_last(tensor: Any, dim: Any) -> torch.Tensor | None:
    """A deferred tensor with one of its dimensions moved to the end."""
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    if not isinstance(tensor, Deferred) or not isinstance(dim, int) or not -tensor.dim() <= dim < tensor.dim():
        return None
    return tensor if dim % tensor.dim() == tensor.dim() - 1 else tensor.movedim(dim, -1)


def _over_one_dimension(name: str, input: Any, dim: Any = None, keepdim: Any = False, **options: Any) -> Any:
    function, kinds = functools.partial(getattr(torch, name), **options), list[type]()
    if options.keys() - {"dtype"}:
        return None
    if dim is None and not keepdim:
        return _over_everything(name, input, **options)

    def reduce(tile: torch.Tensor) -> Any:
        kinds[:] = [type(result := function(tile, -1))]
        return result

    if (results := _in_tiles(reduce, _with_last(input, dim), has_a_gradient=name not in _WITHOUT_GRADIENTS)) is None:
        return None
    if keepdim:
        results = [each.unsqueeze(dim if isinstance(dim, int) else dim[0]) for each in results]
    return results[0] if len(results) == 1 else kinds[0](results)


def _over_everything(name: str, input: Any, dtype: torch.dtype | None = None) -> Any:
    if name in ("sum", "mean") and input.is_floating_point() and dtype in (None, input.dtype):
        results = _in_tiles(_sum_of_each_row, input, summed=True)
        return results and (results[0] / (input.numel() if name == "mean" else 1)).to(input.dtype)
    # A maximum that several rows reach would have its gradient shared out in another way.
    is_an_extreme = name in ("max", "min", "amax", "amin") and not (input.requires_grad and torch.is_grad_enabled())
    if dtype is not None or not (is_an_extreme or name in ("sum", "any", "all")):
        return None
    name = f"a{name}" if name in ("max", "min") else name
    by_row = _over_one_dimension(name, input, -1)
    return None if by_row is None else getattr(torch, name)(by_row)


def _sum_of_each_row(tile: torch.Tensor) -> torch.Tensor:
    return tile.sum(-1, dtype=torch.promote_types(tile.dtype, torch.float32))


def _topk(input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    results = _in_tiles(lambda tile: tile.topk(k, -1, largest, sorted), _with_last(input, dim))
    return results and torch.return_types.topk((results[0].movedim(-1, dim), results[1].movedim(-1, dim)))


def _gather(input: Any, dim: int, index: torch.Tensor) -> Any:
    wide = _with_last(input, dim)
    if wide is None or index.dim() != wide.dim():
        return None
    results = _in_tiles(lambda tile, places: tile.gather(-1, places), wide, [index.movedim(dim, -1)])
    return results and results[0].movedim(-1, dim)


def _take_along_dim(input: Any, indices: torch.Tensor, dim: int | None = None) -> Any:
    wide = _with_last(input, dim)
    if wide is None or dim is None or indices.dim() != wide.dim():
        return None
    results = _in_tiles(lambda tile, places: tile.take_along_dim(places, -1), wide, [indices.movedim(dim, -1)])
    return results and results[0].movedim(-1, dim)


def _getitem(tensor: Any, index: Any) -> Any:
    """As in `log_probabilities[torch.arange(n), targets]`."""
    if not isinstance(tensor, Deferred) or not isinstance(index, tuple) or len(index) != tensor.dim() or len(index) < 2:
        return None
    if not all(isinstance(each, torch.Tensor) and each.dtype == torch.long and each.dim() for each in index):
        return None
    *rows, columns = torch.broadcast_tensors(*(each.to(tensor.device) for each in index))
    results = _in_tiles(_one_of_each_row, tensor[tuple(rows)], [columns[..., None]])
    return results and results[0]


def _one_of_each_row(tile: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    return tile[torch.arange(len(tile), device=tile.device), columns[:, 0]]


def _classification_loss(
    loss: Callable[..., torch.Tensor],
    input: Any,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    **options: Any,
) -> Any:
    if size_average is not None or reduce is not None or reduction not in ("none", "sum", "mean") or input.dim() < 2:
        return None
    has_probabilities, dtypes = target.shape == input.shape, list[torch.dtype]()

    def by_row(tile: torch.Tensor, targets: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        targets = targets if has_probabilities else targets[:, 0]
        losses = loss(tile, targets, *weights, ignore_index=ignore_index, reduction="none", **options)
        dtypes[:] = [losses.dtype]
        return losses

    targets = target.movedim(1, -1) if has_probabilities else target[..., None]
    has_a_kernel = has_probabilities or input.dim() in (2, 4)  # for any other, torch makes both contiguous
    is_copied = [not (has_a_kernel or each.is_contiguous()) for each in (input, target)]
    results = _in_tiles(by_row, _with_last(input, 1), [targets], [weight], reduction != "none", is_copied=is_copied)
    if results is None:
        return None
    total = results[0]
    if reduction == "mean" and has_probabilities:
        total = total / targets.shape[:-1].numel()
    elif reduction == "mean":
        counted = target.long() != ignore_index  # as a byte, -100 would be class 156
        shares = exact_sum(counted if weight is None else weight[target.long() * counted] * counted)
        # With every target ignored, the mean is NaN and yet its gradients are zero.
        total = total / torch.where(shares == 0, 1, shares) + torch.where(shares == 0, torch.nan, 0)
    return total.to(dtypes[0])


def _elementwise_loss(
    loss: Callable[..., torch.Tensor], input: Any, target: Any, *, reduction: str = "mean", **options: Any
) -> Any:
    divisors = {"sum": 1, "mean": input.numel()} | (
        {"batchmean": len(input)} if loss is F.kl_div and input.dim() else {}
    )
    if reduction not in divisors or target.shape != input.shape:
        return None
    if any(options.get(name) is not None for name in ("size_average", "reduce", "weight")):
        return None
    dtypes = list[torch.dtype]()

    def by_row(tile: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        dtypes[:] = [(terms := loss(tile, targets, reduction="none", **options)).dtype]
        return _sum_of_each_row(terms)

    untiled = functools.partial(loss, reduction="sum", **options)  # mse_loss's result keeps the memory of all terms
    results = _in_tiles(by_row, input, [target], summed=True, untiled=untiled)
    return results and (results[0] / divisors[reduction]).to(dtypes[0])


def _linear(input: Any, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """The way out of an MLP."""
    if weight.dim() != 2 or (bias is not None and bias.dim() != 1) or len(weight) >= weight.shape[1]:
        return None
    results = _in_tiles(F.linear, input, whole=[weight, bias], is_copied=_copied_to_flatten(input))
    return results and results[0]


def _matmul(input: Any, other: torch.Tensor) -> Any:
    if other.dim() == 1:  # as in an expected value
        results = _in_tiles(torch.matmul, input, whole=[other], is_copied=_copied_to_flatten(input))
        return results and results[0]
    return _linear(input, other.t()) if other.dim() == 2 else None


def _mm(input: Any, mat2: torch.Tensor) -> Any:
    return _matmul(input, mat2) if input.dim() == mat2.dim() == 2 else None


def _addmm(input: torch.Tensor, mat1: Any, mat2: torch.Tensor) -> Any:
    return _linear(mat1, mat2.t(), input) if mat2.dim() == 2 else None


def _vecdot(x: Any, y: torch.Tensor, *, dim: int = -1) -> Any:
    if x.shape != y.shape or _with_last(x, dim) is not x:
        return None
    results = _in_tiles(torch.linalg.vecdot, x, [y])
    return results and results[0]


def _einsum(equation: Any, first: Any, second: Any) -> Any:
    """As in an entropy, `btv,btv->bt`, and an expected value, `btv,v->bt`."""
    match = _ROW_BY_ROW.fullmatch(equation.replace(" ", "")) if isinstance(equation, str) else None
    if match is None or second.shape != (first.shape if match["both"] else first.shape[-1:]):
        return None
    names = match["rows"].replace("...", "") + match["last"]
    if len(set(names)) != len(names) or first.dim() < len(names) or ("." not in equation and first.dim() > len(names)):
        return None
    if not match["both"]:
        return _matmul(first, second)
    first, second = (first, second) if isinstance(first, Deferred) else (second, first)
    by_row = functools.partial(torch.einsum, "rv,rv->r")
    results = _in_tiles(by_row, first, [second], is_copied=_copied_to_flatten(first, second))
    return results and results[0]


def _if_it_binds(reduction: Callable[..., Any]) -> Callable[..., Any]:
    """torch's functions have other spellings of their arguments, and `out=`. Those take the plain way."""
    signature = inspect.signature(reduction)

    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            return None
        return reduction(*args, **kwargs)

    return checked


def reductions() -> dict[Any, Callable[..., Any]]:
    names = "logsumexp", "sum", "mean", "argmax", "argmin", "max", "min", "amax", "amin", "any", "all"
    by_name: dict[str, Callable[..., Any]] = {name: functools.partial(_over_one_dimension, name) for name in names}
    by_name |= {"topk": _topk, "gather": _gather, "take_along_dim": _take_along_dim, "addmm": _addmm}
    by_name |= {"matmul": _matmul, "mm": _mm}
    table = {getattr(owner, name): each for name, each in by_name.items() for owner in (torch, torch.Tensor)}
    table |= {loss: functools.partial(_classification_loss, loss) for loss in (F.cross_entropy, F.nll_loss)}
    table |= {loss: functools.partial(_elementwise_loss, loss) for loss in (F.kl_div, F.mse_loss)}
    table |= {
        F.linear: _linear,
        torch.Tensor.__getitem__: _getitem,
        torch.einsum: _einsum,
        torch.linalg.vecdot: _vecdot,
    }
    table |= {torch.Tensor.__matmul__: _matmul, torch.special.logsumexp: by_name["logsumexp"]}
    return {function: _if_it_binds(each) for function, each in table.items()}
