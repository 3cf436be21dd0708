"""Under fp16: the checks of this rank's shards of the gradients for overflow.

A check leaves a flag on the device that made it, and the step reads all of a device's flags at once. To move each flag
would take a blocking copy, and one that a deputy thread had put on the device would belong to that thread's stream.
"""

import collections
from collections.abc import Iterable

import torch

from zcore._runtime.storage.stores import SinceCheck
from zcore._runtime.storage.units import Weight


def check_for_overflow(weight: Weight, on_host: bool = False) -> None:
    """What it finds holds until the step, unless the user clears the gradient."""
    assert weight.grad is not None
    if weight.grad.since_check is SinceCheck.CLEARED:
        weight.finite.clear()
    values, weight.grad.since_check = weight.grad.shard.read(), SinceCheck.UNCHANGED
    finite = (values.cpu() if on_host else values).isfinite().all()
    if (earlier := weight.finite.get(finite.device)) is not None:
        finite &= earlier
    weight.finite[finite.device] = finite


def take_overflowed(weights: Iterable[Weight]) -> list[str]:
    """The names of those whose gradient had overflowed after any backward, or has now. The checks start afresh."""
    flags: dict[torch.device, dict[Weight, torch.Tensor]] = collections.defaultdict(dict)
    for weight in weights:
        if weight.grad is None:
            continue
        if not weight.finite or weight.grad.since_check is not SinceCheck.UNCHANGED:
            check_for_overflow(weight)
        for device, flag in weight.finite.items():
            flags[device][weight] = flag
        weight.finite.clear()
    overflowed = []
    for on_device in flags.values():
        finite = torch.stack(list(on_device.values())).tolist()
        overflowed += [weight.name for weight, good in zip(on_device, finite, strict=True) if not good]
    return overflowed
