"""The scratch memory of a convolution on the CPU, which may be several times its tensors."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from zcore_gemini import _torch_private as private

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_BLOCK = 16  # channels that oneDNN keeps together
_FEW = 3  # it reads an image of no more channels as it lies
_SMALL = 3  # a depthwise filter that is no wider has a kernel of its own


class _Call(NamedTuple):
    """A convolution, forward or backward."""

    x: torch.Tensor
    weight: torch.Tensor
    options: Sequence[Any]
    """The arguments of `convolution` that follow its bias."""
    output: int
    """Bytes."""
    is_backward: bool = False
    reaches_its_input: bool = False
    """Whether it computes that one's gradient."""

    @property
    def is_transposed(self) -> bool:
        return self.options[3]

    @property
    def is_dilated(self) -> bool:
        return max(self.options[2]) > 1

    @property
    def stride(self) -> int:
        """The largest."""
        return max(self.options[0])

    @property
    def groups(self) -> int:
        return self.options[5]

    @property
    def output_channels(self) -> int:
        return self.weight.shape[1] * self.groups if self.is_transposed else len(self.weight)


def forward(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    x, weight, _, *options = args
    return _scratch(_Call(x, weight, options, results))


def backward(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    gradient, x, weight, _, *options, wanted = args
    return _scratch(_Call(x, weight, options, gradient.nbytes, is_backward=True, reaches_its_input=wanted[0]))


def _scratch(call: _Call) -> int:
    backend = private.convolution_backend(call.x, call.weight, call.options)
    if backend.startswith("Slow"):
        return _unfolded(call, backend)
    weights = call.weight.nbytes * (2 if call.is_backward else 1)
    copies = _as_they_lie(call) if _has_channels_last(call) else _reordered(call)
    if (call.is_backward or call.is_transposed) and (call.groups > 1 or call.is_dilated):  # it too may unfold those
        copies += _patches(call) * min(len(call.x) * call.groups, torch.get_num_threads())
    if call.is_transposed and call.stride > 1 and not call.is_backward:  # it may make each phase of the stride apart
        copies += call.output
    if call.x.itemsize < torch.float32.itemsize:
        copies = 2 * copies + _padded_samples(call)  # it sums in fp32
    return weights + copies


def _unfolded(call: _Call, backend: str) -> int:
    """torch's own kernels unfold the patches into a matrix. Some take one sample at a time."""
    x = call.x
    takes_one = "Dilated" in backend or (call.is_transposed and (call.is_backward or x.dim() == 5))
    matrix = _patches(call) * (1 if takes_one else len(x))
    if backend == "Slow3d":
        matrix *= call.groups  # the others take one group at a time
    if x.itemsize < 4 and (call.is_backward or call.is_transposed):  # it sums a product, and the bias's, in fp32
        matrix += 2 * _patches(call) * min(len(x), torch.get_num_threads()) + 2 * call.output
    return matrix + (x.nbytes + call.output) * (call.groups > 1 or not x.is_contiguous())


def _patches(call: _Call) -> int:
    """The bytes of one group of one sample, unfolded."""
    x, weight = call.x, call.weight
    return (x.nbytes if call.is_transposed else call.output) // (len(x) * len(weight)) * weight.shape[1:].numel()


def _reordered(call: _Call) -> int:
    """oneDNN copies each tensor to a layout of its own, or back from one."""
    x, weight = call.x, call.weight
    is_an_image = x.shape[1] <= _FEW and call.groups == 1 and weight.shape[2:].numel() > 1
    is_plain = is_an_image and not (call.is_transposed or call.reaches_its_input)
    given = x.nbytes if is_plain else _in_blocks(x.nbytes, x.shape[1])
    output = _in_blocks(call.output, call.output_channels)
    return given * (1 + (call.is_backward and not call.is_transposed)) + output * (1 + call.is_transposed)


def _as_they_lie(call: _Call) -> int:
    """With channels last it reads the tensors where they are, but for some strides, groups and narrow dtypes."""
    x = call.x
    is_usual = x.dim() == 4 and not call.is_dilated
    if call.is_backward and x.itemsize < 4 and call.groups > 1 and not is_usual:  # each group is padded by itself
        return _in_blocks(x.nbytes + call.output, x.shape[1] // call.groups)
    is_direct = not (call.is_transposed or (call.is_backward and (x.itemsize < 4 or call.stride > 1)))
    return (0 if is_direct else x.nbytes + call.output) + x.nbytes * (not _lies_channels_last(x))


def _padded_samples(call: _Call) -> int:
    """For a narrow weight's gradient each thread transposes a sample, in which each group is padded by itself."""
    x, groups, width = call.x, call.groups, call.weight.shape[-1]
    is_small_and_depthwise = x.shape[1] == groups == call.output_channels and call.stride <= width <= _SMALL
    if not (call.is_backward and groups > 1 and _has_channels_last(call)) or is_small_and_depthwise:
        return 0
    padded = _in_blocks(x.nbytes, x.shape[1] // groups) + _in_blocks(call.output, call.output_channels // groups)
    return padded // len(x) * min(len(x), torch.get_num_threads())


def _in_blocks(size: int, channels: int) -> int:
    return size // channels * (channels + -channels % _BLOCK)


def _has_channels_last(call: _Call) -> bool:
    """A tensor of one channel is contiguous in both orders. torch then goes by its strides."""
    return any(_lies_channels_last(each) and each.stride(1) == 1 < each.stride(-2) for each in (call.x, call.weight))


def _lies_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.dim() in _CHANNELS_LAST and tensor.is_contiguous(memory_format=_CHANNELS_LAST[tensor.dim()])
