"""A moving average of low-precision weights stalls, because each update rounds to nothing. This helps, or warns."""

from collections.abc import Callable, Sequence

import torch

from zcore._runtime.tensor.arguments import tensors_in
from zcore._runtime.tensor.backing import Arguments, Keywords
from zcore._runtime.tensor.paged import PagedTensor, real, whole_store
from zcore._torch.operators import Operator, operator_name

_AVERAGE_IN_PLACE = ("add_", "lerp_")
_SMALL_SHARE = 0.1  # a weight times less than this may well be a term of a moving average


def before_computing(op: Operator, args: Arguments, kwargs: Keywords) -> None:
    """For `average.lerp(weight, share)`, `share * weight`, `average - weight` and `add(..., alpha=share)`."""
    name = operator_name(op)
    if name.endswith("sub"):
        is_likely = any(type(tensor) is torch.Tensor and tensor.itemsize == 2 for tensor in tensors_in(args))
    else:
        is_likely = name.endswith("lerp") or any(map(_is_small_share, [*args[:2], kwargs.get("alpha")]))
    if is_likely:
        _warn(args, kwargs)


def reader_for_a_write(
    targets: Sequence[torch.Tensor], op: Operator, args: Arguments, kwargs: Keywords
) -> Callable[[PagedTensor], torch.Tensor]:
    """How to read the paged operands of a write to plain tensors."""
    if len(targets) != 1:
        return real
    if targets[0].itemsize == 2 and operator_name(op).endswith(_AVERAGE_IN_PLACE):
        _warn(args, kwargs)
    return _real_master if op.namespace == "aten" and targets[0].dtype == torch.float32 else real


def _is_small_share(value: object) -> bool:
    if type(value) is torch.Tensor and value.is_cpu and value.is_floating_point() and not value.dim():
        value = value.item()
    return isinstance(value, float) and 0 < value <= _SMALL_SHARE


def _real_master(tensor: PagedTensor) -> torch.Tensor:
    """An fp32 tensor that follows a low-precision weight follows its master."""
    store, backing = whole_store(tensor), tensor._zcore_backing
    if store is None or backing.in_pass() or store.dtype.itemsize > 2 or not tensor.is_floating_point():
        return real(tensor)
    return store.layout.view(backing.read(store.exact)).float()


def _warn(args: Arguments, kwargs: Keywords) -> None:
    """If, between passes, a share of a trained low-precision weight is going into a tensor of the same precision."""
    for tensor in [each for each in tensors_in([*args, *kwargs.values()]) if isinstance(each, PagedTensor)]:
        store = whole_store(tensor)
        if store is not None and store.exact is not store and not tensor._zcore_backing.in_pass():
            tensor._zcore_backing.warn_once(
                "a stalling average",
                f"{store.name} is being blended in {store.dtype}. If this is a moving average, its small "
                "updates will round to nothing. Keep it in fp32, as p.detach().float() or a copy.deepcopy of the "
                'model, and update it in place: it then follows the fp32 master. Or use precision="bf16-mixed".',
            )
