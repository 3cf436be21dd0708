"""The error for a step that does not fit with everything evicted."""

import re

import torch

import zcore
from zcore import format_size
from zcore_gemini._culprits import Culprits, calling_line
from zcore_gemini._evictor import Evictor


class BudgetError(zcore.ZcoreError, torch.OutOfMemoryError):
    """Code that searches for a batch size knows it as torch's error."""


def refusal(
    memory: zcore.Memory, evictor: Evictor, culprits: Culprits, module: str, overhead: int, used: int, asked: int
) -> BudgetError:
    """`used` is all that the device holds, with the process's `overhead`. `asked` is the size of the next tensor."""
    held = memory.holdings("device")
    parts = {"weights": held.weights, "gradients": held.gradients, "optimizer state": held.masters + held.states}
    parts["the process itself"] = overhead
    parts["activations and buffers"] = max(used - sum(parts.values()), 0)
    parts["the next tensor"] = asked
    total, capacity = sum(parts.values()), memory.capacities["device"]
    subject = f"{memory.setting('device')} is too small" if total > capacity else "The device ran out of memory"
    listing = "; ".join(f"{name} {format_size(size)}" for name, size in parts.items() if size)
    sentences = [
        f"{subject}: {module or 'the step'} needs at least {format_size(total)} ({listing}), "
        "with nothing left to evict."
    ]
    if total <= capacity:
        sentences.append("The rest went to that operator's other tensors, or to the allocator.")
    if asked:
        sentences.append(f"The next tensor is from {calling_line()}.")
    if largest := culprits.describe():
        sentences.append(f"The largest that are alive: {largest}.")
    sentences.append(f"Give it more, or use {_remedies(evictor)}. `zcore plan` shows what would fit.")
    return BudgetError(" ".join(sentences))


def _remedies(evictor: Evictor) -> str:
    if evictor.activations is None:
        return 'activations="auto", a smaller batch, a smaller unit_size or more ranks'
    if not evictor.has_a_refuge():
        return 'a disk (offload="nvme"), a smaller batch or shorter sequences'
    return "a smaller batch, shorter sequences or a smaller unit_size"


def size_asked_for(error: torch.OutOfMemoryError) -> int:
    """Only its text has that. It is 0 for an allocator that words it otherwise."""
    asked = re.search(r"(?:asked for|to allocate) ([\d.]+ ?\w+)", str(error))
    return zcore.parse_size("", asked[1].replace("bytes", "B")) if asked else 0
