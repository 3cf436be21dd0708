"""What a CPU kernel allocates inside itself, where no mode sees it.

These are estimates, from the growth of a process's resident memory during each kernel of torch 2.13.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from zcore_gemini import _torch_private as private

_Rule = Callable[[Sequence[Any], Mapping[str, Any], int], int]
"""Is given an operator's arguments, and the bytes of its results."""

_REDUCED_AFTERWARDS = ["logsumexp", "mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"]
_TAKE_A_MASK = {"where", "masked_fill", "masked_fill_"}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def size_of_scratch(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    """Beyond its `results`. It is 0 for all but those few operators that are known to need much."""
    rule = _rule_for(op)
    if rule is None or not all(map(_is_dense, private.operands(args, kwargs))):
        return 0
    try:
        return rule(args, kwargs, results)
    except (RuntimeError, IndexError):  # the operator itself will say what is wrong with its arguments
        return 0


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() > 0


@functools.cache
def _rule_for(op: Any) -> _Rule | None:
    name = private.name_of(op)
    promotes = name and torch.Tag.pointwise in op.tags and name not in _TAKE_A_MASK
    return _RULES.get(name, _promoted if promotes else None)


def _times_the_input(copies: float) -> _Rule:
    return lambda args, kwargs, results: int(copies * args[0].nbytes)


def _made_contiguous(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    return sum(each.nbytes for each in private.operands(args, kwargs) if not each.is_contiguous())


def _promoted(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    """An element-wise kernel first casts its operands to one dtype."""
    tensors = [each for each in private.operands(args, kwargs) if each.dim()]
    dtype = functools.reduce(torch.promote_types, {each.dtype for each in tensors} or {torch.bool})
    return sum(each.numel() * dtype.itemsize for each in tensors if each.dtype != dtype)


def _summed(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    x = args[0]
    dtype = kwargs.get("dtype") or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    return x.numel() * dtype.itemsize * (dtype != x.dtype)


def _averaged(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    """It sums in at least fp32."""
    return _summed(args, {"dtype": torch.promote_types(kwargs.get("dtype") or args[0].dtype, torch.float32)}, results)


def _drawn_as_integers(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    return args[0].numel() * torch.int32.itemsize


def _positions_of_masks(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    masks = [index for index in args[1] if index is not None and index.dtype == torch.bool]
    return sum(int(mask.count_nonzero()) * mask.dim() * torch.int64.itemsize for mask in masks)


def _attention_backward(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    """The kernel wants the gradient with its tokens before its heads."""
    return args[0].nbytes * (not args[0].transpose(1, 2).is_contiguous())


def _recurrent(inputs: int, outputs: int) -> _Rule:
    """That many copies of each. The third argument is the weight that multiplies a hidden state."""

    def rule(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
        x, hidden_size = args[0], args[2].shape[-1]
        return inputs * x.nbytes + outputs * x.nbytes // x.shape[-1] * hidden_size

    return rule


def _convolution(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    x, weight, _, *options = args
    return _convolving(x, weight, options[:6], results, is_backward=False)


def _convolution_backward(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    gradient, x, weight, _, *options = args
    return _convolving(x, weight, options[:6], gradient.nbytes, is_backward=True)


def _convolving(x: torch.Tensor, weight: torch.Tensor, options: Sequence[Any], output: int, is_backward: bool) -> int:
    """oneDNN copies to a layout of its own and back, unless channels come last. torch's own kernel unfolds patches."""
    is_transposed = options[3]
    if private.convolves_by_unfolding(x, weight, options):
        return (x.nbytes if is_transposed else output) // len(weight) * weight.shape[1:].numel()
    order = _CHANNELS_LAST.get(x.dim())
    if order is not None and any(_is_only_in(order, each) for each in (x, weight)):
        return 0 if x.is_contiguous(memory_format=order) else x.nbytes
    larger = max(x.nbytes, output)
    return larger + (x.nbytes if is_backward else larger * is_transposed)


def _is_only_in(order: torch.memory_format, tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous(memory_format=order) and not tensor.is_contiguous()


_RULES: dict[str, _Rule] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "mkldnn_rnn_layer": _recurrent(inputs=0, outputs=10),
    "mkldnn_rnn_layer_backward": _recurrent(inputs=3, outputs=9),
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
    "_safe_softmax": _times_the_input(0.25),
    "binary_cross_entropy_with_logits": _times_the_input(2),
    "bernoulli_": _drawn_as_integers,
    "sum": _summed,
    "mean": _averaged,
    **dict.fromkeys(_REDUCED_AFTERWARDS, _times_the_input(1)),
    **dict.fromkeys(["index", "index_put", "index_put_"], _positions_of_masks),
    **dict.fromkeys(["native_layer_norm", "native_layer_norm_backward"], _made_contiguous),
    **dict.fromkeys(["_softmax", "_softmax_backward_data"], _made_contiguous),
    **dict.fromkeys(["_log_softmax", "_log_softmax_backward_data"], _made_contiguous),
}
