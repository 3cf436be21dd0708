"""Makes a function give a view of a divided tensor only where plain PyTorch would.

A piece may be contiguous where the whole would not be, and `contiguous()` or `reshape` would then give a view in the
place of a copy. So each view function also runs on an *outline*: a tensor on the meta device with the whole's strides.
"""

from collections.abc import Callable
from typing import Any

import torch

from zcore._runtime.divided.call import named
from zcore._runtime.divided.lending import shares_memory
from zcore._runtime.divided.tensor import DividedTensor, cuts_of, local_of
from zcore._torch.layout import Layout
from zcore._torch.modes import unobserved
from zcore._torch.tensors import storage_id, tree_leaves

VIEW_FUNCTIONS = set(
    named("""
        view reshape contiguous flatten unflatten squeeze unsqueeze ravel transpose swapaxes swapdims permute movedim
        moveaxis t T mT expand broadcast_to __getitem__ select unbind chunk split split_with_sizes tensor_split
        detach data real imag view_as_real view_as_complex
    """)
)


def outline_of(tensor: DividedTensor) -> torch.Tensor:
    """One that is no view is dense, with its dimensions in the order of its piece's."""
    if tensor._zcore_outline is None:
        local = local_of(tensor)
        strides = Layout.in_order(tensor.shape, Layout(local.shape, local.stride()).order()).strides
        with unobserved():
            tensor._zcore_outline = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="meta")
    return tensor._zcore_outline


def as_plain_pytorch_aliases(result: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Take the result that a rule has given for one of the `VIEW_FUNCTIONS`."""
    source, rest = args[0] if args else None, args[1:]
    if not isinstance(source, DividedTensor) or any(map(torch.is_tensor, tree_leaves((rest, kwargs)))):
        return result
    whole = outline_of(source)
    try:
        with unobserved():
            outlines = function(whole, *rest, **kwargs)
    except RuntimeError:  # a kernel might have given the whole other strides, which allow this view
        return result

    def follow(tensor: torch.Tensor, outline: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, DividedTensor):
            return tensor
        if storage_id(outline) == storage_id(whole):
            tensor._zcore_outline, tensor._zcore_lent = outline, source._zcore_lent
        elif shares_memory(local_of(tensor), local_of(source)):
            return DividedTensor(local_of(tensor).clone(memory_format=torch.contiguous_format), cuts_of(tensor))
        return tensor

    return follow(result, outlines) if torch.is_tensor(result) else tuple(map(follow, result, outlines))
