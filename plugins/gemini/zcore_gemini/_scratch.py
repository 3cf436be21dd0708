"""What a CPU kernel allocates inside itself, where no mode sees it.

These are estimates, from the growth of a process's resident memory during each kernel of torch 2.13.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from zcore_gemini import _convolutions, _products
from zcore_gemini import _torch_private as private
from zcore_gemini._fused_attention import FUSED_ATTENTION, size_inside

_Rule = Callable[[Sequence[Any], Mapping[str, Any], int], int]
"""Is given an operator's arguments, and the bytes of its results."""

_LOSSES = ["mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"]
_TAKE_A_MASK = {"masked_fill", "masked_fill_"}
_SCATTERS = ["scatter", "scatter_", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_"]
_ON_IMAGES = ("_pool", "_pad1d", "_pad2d", "_pad3d", "upsample_")  # parts of their names
_BUFFERED = ("allgather", "reduce_scatter")  # likewise, of collectives
_RANKED = 16  # bytes of a value beside its position, while they are put in order


def size_of_scratch(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    """Beyond its `results`. It is 0 for all but those few operators that are known to need much."""
    rule = _rule_for(op)
    if rule is None or not all(_is_known(each, op) for each in private.operands(args, kwargs)):
        return 0
    try:
        return rule(args, kwargs, results)
    except Exception:  # the operator itself will say what is wrong with its arguments
        return 0


def _is_known(tensor: torch.Tensor, op: Any) -> bool:
    """Whether the operator's rule holds for such a tensor."""
    is_dense = tensor.layout is torch.strided and (not tensor.is_nested or op in FUSED_ATTENTION)
    return tensor.is_cpu and is_dense and tensor.numel() > 0


@functools.cache
def _rule_for(op: Any) -> _Rule | None:
    name = private.name_of(op)
    if op in FUSED_ATTENTION:
        return lambda args, kwargs, results: size_inside(op, args)
    if getattr(op, "namespace", "") == "c10d" and any(part in str(op) for part in _BUFFERED):
        return _copied_by_gloo
    if name in _RULES:
        return _RULES[name]
    if name and name not in _TAKE_A_MASK and torch.Tag.pointwise in op.tags:
        return functools.partial(_promoted, name)
    return _laid_out_as_images if any(part in name for part in _ON_IMAGES) else None


def _copied_by_gloo(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    """It works on a copy of the whole tensor, which is the larger of the first two arguments."""
    return max(sum(each.nbytes for each in private.tensors_in(argument)) for argument in args[:2])


def _times_the_input(copies: float) -> _Rule:
    return lambda args, kwargs, results: int(copies * args[0].nbytes)


def _made_contiguous(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    return sum(each.nbytes for each in private.operands(args, kwargs) if not each.is_contiguous())


def _widened_unless_dense(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    return 0 if _lies_as_an_image(args[0]) else _widened(args, kwargs, results)


def _widened(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    return args[0].numel() * torch.float32.itemsize * (args[0].dtype in _products.NARROW)


def _laid_out_as_images(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    return sum(each.nbytes for each in private.operands(args, kwargs) if not _lies_as_an_image(each))


def _lies_as_an_image(x: torch.Tensor) -> bool:
    """With no gaps, and with its channels either first or last."""
    return x.is_contiguous() or (x.dim() > 3 and x.movedim(1, -1).is_contiguous())


def _flattened(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    """Unless it is given a dimension."""
    return _made_contiguous(args, kwargs, results) * (len(args) == 1 or args[1] is None)


def _ranked_whole(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    """That covers the results too, whose size only the work itself tells."""
    return sum(each.numel() * (_RANKED + 2 * each.itemsize) for each in private.operands(args, kwargs))


def _ranked_by_rows(place: int) -> _Rule:
    """Each thread takes one row, along the dimension that is the argument in that place."""

    def rule(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
        row = args[0].size(args[place] if place < len(args) else kwargs.get("dim", -1))
        return min(args[0].numel(), row * torch.get_num_threads()) * _RANKED

    return rule


def _copied_with_positions(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    return args[0].nbytes + args[0].numel() * torch.int64.itemsize


def _reduced_afterwards(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    return args[0].nbytes * (results < args[0].nbytes)


def _promoted(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    """An element-wise kernel first casts its operands to one dtype. Integers may become floats for it."""
    tensors = [each for each in private.operands(args, kwargs) if each.dim()]
    if not tensors:
        return 0
    dtype = functools.reduce(torch.promote_types, {each.dtype for each in tensors})
    if dtype.is_complex and name in ("abs", "angle"):
        return tensors[0].nbytes  # the result is complex at first
    if not (dtype.is_floating_point or dtype.is_complex) and results:
        elements = torch.Size(torch.broadcast_shapes(*(each.shape for each in tensors))).numel()
        has_a_float = name == "div" or any(isinstance(each, float) for each in args)
        if (itemsize := results // elements) > dtype.itemsize or has_a_float:
            return sum(each.numel() for each in tensors) * max(itemsize, torch.float32.itemsize)
    return sum(each.numel() * dtype.itemsize for each in tensors if each.dtype != dtype)


def _cast_to_accumulate(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    x = args[0]
    dtype = kwargs.get("dtype") or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    return x.numel() * dtype.itemsize * (dtype != x.dtype)


def _summed(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    if cast := _cast_to_accumulate(args, kwargs, results):
        return cast
    return 0 if _is_one_run(args[0], args[1] if len(args) > 1 else None) else _widened(args, kwargs, results)


def _is_one_run(x: torch.Tensor, dims: Sequence[int] | None) -> bool:
    """Whether a single stride steps through those dimensions. None stands for all."""
    spans = sorted((x.stride(dim), x.size(dim)) for dim in dims or range(x.dim()) if x.size(dim) > 1)
    return all(stride * size == following for (stride, size), (following, _) in itertools.pairwise(spans))


def _averaged(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    """It sums in at least fp32."""
    dtype = torch.promote_types(kwargs.get("dtype") or args[0].dtype, torch.float32)
    return _cast_to_accumulate(args, {"dtype": dtype}, results)


def _drawn_as_integers(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    has_one_probability = len(private.operands(args, kwargs)) == 1
    return args[0].numel() * torch.int32.itemsize * has_one_probability


def _positions_of_masks(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    indices = [index for index in args[1] if index is not None]
    if len(indices) == 1 and len(args) > 2 and args[2].numel() == 1 and not any(args[3:]):
        return 0  # torch fills through the mask itself
    masks = [index for index in indices if index.dtype == torch.bool]
    return sum(int(mask.count_nonzero()) * mask.dim() * torch.int64.itemsize for mask in masks)


def _attention_backward(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    """The kernel wants the gradient with its tokens before its heads."""
    return args[0].nbytes * (not args[0].transpose(1, 2).is_contiguous())


def _recurrent(inputs: int, outputs: int, weights: int) -> _Rule:
    """That many copies of each. Its weights are those for the input and for the hidden state."""

    def rule(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
        x, for_input, for_hidden, *_ = args
        output = x.nbytes // x.shape[-1] * for_hidden.shape[-1]
        return inputs * x.nbytes + outputs * output + weights * (for_input.nbytes + for_hidden.nbytes)

    return rule


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(["mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"], _products.product),
    "_grouped_mm": _products.grouped_product,
    "convolution": _convolutions.forward,
    "convolution_backward": _convolutions.backward,
    "mkldnn_rnn_layer": _recurrent(inputs=2, outputs=10, weights=1),
    "mkldnn_rnn_layer_backward": _recurrent(inputs=3, outputs=9, weights=2),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "_safe_softmax": _times_the_input(0.25),
    "binary_cross_entropy_with_logits": _times_the_input(2),
    "logsumexp": _times_the_input(1),
    "_ctc_loss_backward": lambda args, kwargs, results: args[6].nbytes,
    **dict.fromkeys(["_fft_r2c", "_fft_c2r"], lambda args, kwargs, results: results),
    **dict.fromkeys(["native_batch_norm", "native_batch_norm_backward"], _widened_unless_dense),
    "bernoulli_": _drawn_as_integers,
    "sum": _summed,
    "mean": _averaged,
    **dict.fromkeys(["cumsum", "cumprod"], _cast_to_accumulate),
    "where": lambda args, kwargs, results: _promoted("where", args[1:], kwargs, 0),
    "roll": lambda args, kwargs, results: results * (len(args[1]) > 1),  # one dimension at a time
    "multinomial": _times_the_input(1),
    "masked_scatter_backward": _times_the_input(2),
    **dict.fromkeys(_SCATTERS, _widened),
    "gather": lambda args, kwargs, results: 2 * results * (args[0].dtype in _products.NARROW),
    "sort": _ranked_by_rows(1),
    "topk": _ranked_by_rows(2),
    **dict.fromkeys(["kthvalue", "median", "nanmedian"], _copied_with_positions),
    **dict.fromkeys(["_unique2", "unique_dim", "unique_consecutive", "isin"], _ranked_whole),
    **dict.fromkeys(["argmax", "argmin"], _flattened),
    "embedding_dense_backward": _made_contiguous,
    **dict.fromkeys(_LOSSES, _reduced_afterwards),
    **dict.fromkeys(["index", "index_put", "index_put_"], _positions_of_masks),
    **dict.fromkeys(["native_layer_norm", "native_layer_norm_backward"], _made_contiguous),
    **dict.fromkeys(["_softmax", "_softmax_backward_data"], _made_contiguous),
    **dict.fromkeys(["_log_softmax", "_log_softmax_backward_data"], _made_contiguous),
}
