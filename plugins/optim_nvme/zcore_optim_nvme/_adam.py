"""One Adam update of one tensor: on the native kernel where it applies, and on torch's code everywhere else."""

import ctypes
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam as torch_adam

from zcore import ZcoreError
from zcore_optim_nvme import _layout, _library, _threads
from zcore_optim_nvme._small_state import Form, decode, encode, extent

# At this step both bias corrections are exactly 1: the way to turn them off in torch's code.
UNBIASED_STEP = 2.0**100

_NARROW = {torch.bfloat16: _library.Format.BF16, torch.float16: _library.Format.FP16}
_FORMATS = {torch.float32: _library.Format.FP32, **_NARROW}
# Below this many elements, waking threads costs more than it saves.
_THREADED_SIZE = 1 << 15
# torch's code needs temporaries. Working in pieces keeps them small, whatever the size of the tensor.
_PIECE_SIZE = 1 << 21


class Rule(NamedTuple):
    """The numbers that decide one step of Adam."""

    step: float
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    decoupled: bool
    grad_scale: float
    dither: int
    """The step's own number, by which small moments are rounded."""

    @staticmethod
    def of(
        step: int,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        decoupled: bool,
        bias_correction: bool,
        maximize: bool,
        grad_scale: float,
    ) -> "Rule":
        beta1, beta2 = map(float, betas)
        if not step >= 1:
            raise ZcoreError(f"Adam: step={step}, but steps count from 1. Increment the count before the update.")
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise ZcoreError(f"Adam: betas={betas} is out of range. Each must be at least 0 and below 1.")
        count = float(step) if bias_correction else UNBIASED_STEP
        scale = -float(grad_scale) if maximize else float(grad_scale)
        return Rule(count, float(lr), beta1, beta2, float(eps), float(weight_decay), decoupled, scale, int(step))

    def scaled(self, factor: float) -> "Rule":
        """For a gradient that is to be multiplied by this too."""
        return self._replace(grad_scale=self.grad_scale * factor)


def adam_update(
    weight: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
    bias_correction: bool = True,
    maximize: bool = False,
    grad_scale: float = 1.0,
    low: Tensor | None = None,
    threaded: bool = True,
) -> None:
    """Update `weight` and its moments in place from `grad * grad_scale`, and copy the new weight to `low`.

    `step` counts from 1. All tensors have one shape and share no memory. The moments have the weight's dtype and
    device; `grad`, which is only read, and `low` may have others.
    """
    rule = Rule.of(step, lr, betas, eps, weight_decay, decoupled, bias_correction, maximize, grad_scale)
    named = {"weight": weight, "grad": grad, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    if low is not None:
        named["low"] = low
    _check_tensors(named)
    tensors = list(named.values())
    if _layout.are_flat(tensors):
        _check_disjoint(named)
        update_flat(rule, threaded, tensors)
    else:
        _update_with_torch(rule, False, *tensors)
    # Writes through a pointer are invisible to autograd, which must refuse a graph that saved the old weight.
    torch.autograd.graph.increment_version([tensor for name, tensor in named.items() if name != "grad"])


def update_flat(rule: Rule, threaded: bool, tensors: Sequence[Tensor]) -> None:
    """`adam_update` without its checks, for plain tensors that each fill a run of memory, in the same order."""
    if not _update_natively(rule, threaded, tensors):
        weight = tensors[0]
        if len(sizes := {tensor.numel() for tensor in tensors}) > 1:
            raise ZcoreError(f"Adam: a weight, its gradient and its state have the lengths {sorted(sizes)}.")
        runs = (tensor.detach().as_strided((weight.numel(),), (1,)) for tensor in tensors)
        for pieces in zip(*(run.split(_PIECE_SIZE) for run in runs), strict=True):
            _update_with_torch(rule, weight.is_cpu or weight.is_cuda, *pieces)


def update_small(rule: Rule, threaded: bool, tensors: Sequence[Tensor], forms: Sequence[Form]) -> None:
    """`update_flat`, where the two moments are the flat data of these forms."""
    weight, grad, *moments = tensors[:4]
    if any(len(data) != extent(form, len(weight)) for data, form in zip(moments, forms, strict=True)):
        raise ZcoreError(f"Adam: a weight of {len(weight)} elements has the state of another.")
    if _update_natively(
        rule, threaded, tensors, _library.Format.BF16 if forms[0] is torch.bfloat16 else _library.Format.CODED
    ):
        return
    for start in range(0, len(weight), _PIECE_SIZE):
        stop = min(start + _PIECE_SIZE, len(weight))
        pieces = [
            (form, data[extent(form, start) : extent(form, stop)]) for data, form in zip(moments, forms, strict=True)
        ]
        values = [decode(*piece).to(weight.device) for piece in pieces]
        _update_with_torch(
            rule, False, weight[start:stop], grad[start:stop], *values, *(low[start:stop] for low in tensors[4:])
        )
        for (form, data), updated in zip(pieces, values, strict=True):
            data.copy_(encode(form, updated, rule.dither))


def _check_tensors(named: dict[str, Tensor]) -> None:
    weight = named["weight"]
    for name, tensor in named.items():
        if tensor.layout != torch.strided:
            raise ZcoreError(f"Adam: {name} has layout {tensor.layout}. Make it dense with .to_dense().")
        if tensor.shape != weight.shape:
            raise ZcoreError(
                f"Adam: {name} has shape {list(tensor.shape)} and weight {list(weight.shape)}. They must be the same."
            )
        if not (tensor.is_complex() if weight.is_complex() else tensor.is_floating_point()):
            raise ZcoreError(f"Adam: {name} is {tensor.dtype}. The tensors must be all floating-point, or all complex.")
        if name.startswith("exp_avg") and (tensor.dtype != weight.dtype or tensor.device != weight.device):
            raise ZcoreError(
                f"Adam: {name} is {tensor.dtype} on {tensor.device} and weight is {weight.dtype} on {weight.device}. "
                "Convert the state together with the weight."
            )
        if _layout.is_plain(tensor) and not _layout.has_memory(tensor):
            raise ZcoreError(f"Adam: the storage of {name} has been freed. Restore it before the update.")


def _check_disjoint(named: dict[str, Tensor]) -> None:
    runs = sorted((tensor.data_ptr(), tensor.nbytes, name) for name, tensor in named.items() if tensor.is_cpu)
    for (start, length, name), (next_start, _, next_name) in itertools.pairwise(runs):
        if start + length > next_start:
            raise ZcoreError(f"Adam: {name} and {next_name} share memory. Give each its own.")


@functools.cache
def _torch_parallel() -> int | None:
    """The address that starts a team in torch's own OpenMP runtime, or None if torch has none."""
    try:
        # A look-up in a library also searches the libraries that it links.
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value
    except (OSError, AttributeError):
        return None


def _update_natively(
    rule: Rule, threaded: bool, tensors: Sequence[Tensor], state: _library.Format = _library.Format.FP32
) -> bool:
    """For tensors that are flat in one order. Returns whether the kernel could take them."""
    weight, grad, exp_avg, exp_avg_sq, *low = tensors
    library, size, addresses = _library.load(), weight.numel(), []
    threads = _threads.count() if threaded and size >= _THREADED_SIZE else 1
    in_fp32 = [weight, exp_avg, exp_avg_sq] if state is _library.Format.FP32 else [weight]
    if any(tensor.numel() != size for tensor in (*in_fp32, grad, *low)):
        return False
    for tensor in tensors:
        # A tensor made from a byte buffer may be misaligned.
        if not tensor.is_cpu or (address := tensor.data_ptr()) % tensor.itemsize:
            return False
        addresses.append(address)
    formats = _FORMATS.get(grad.dtype), _NARROW.get(low[0].dtype) if low else 0
    if library is None or None in formats or any(tensor.dtype is not torch.float32 for tensor in in_fp32):
        return False
    if threads > 1 and _torch_parallel() is None:
        if torch.get_num_threads() > 1:
            return False  # on one thread the kernel would lose to torch's code on many
        threads = 1
    update = _library.Update(*addresses, *[None] * (not low), size, *formats, state, rule.dither, *_constants(rule))
    library.zcore_adam(update, _torch_parallel(), threads)
    return True


@functools.lru_cache(maxsize=16)
def _constants(rule: Rule) -> tuple[float, ...]:
    """The last fields of `_library.Update`, in their order."""
    return (
        rule.grad_scale,
        0.0 if rule.decoupled else rule.weight_decay,
        1 - rule.lr * rule.weight_decay if rule.decoupled else 1.0,
        1 - rule.beta1,
        rule.beta2,
        1 - rule.beta2,
        1 / math.sqrt(1 - rule.beta2**rule.step),
        rule.eps,
        rule.lr / (1 - rule.beta1**rule.step),
    )


@torch.no_grad()
def _update_with_torch(rule: Rule, may_fuse: bool, *tensors: Tensor) -> None:
    weight, grad, exp_avg, exp_avg_sq, *low = tensors
    # The gradient crosses devices in its own, narrower dtype, and is scaled in the wider one.
    grad = grad.to(weight.device)
    if rule.grad_scale != 1:
        grad = grad.to(torch.promote_types(grad.dtype, weight.dtype), copy=True).mul_(rule.grad_scale)
    fused = may_fuse and weight.dtype in (torch.float32, torch.float64)
    # torch increments the count itself.
    count = torch.tensor(rule.step - 1, dtype=torch.float32, device=weight.device if fused else "cpu")
    torch_adam(
        [weight],
        [grad.to(weight.dtype)],
        [exp_avg],
        [exp_avg_sq],
        [],
        [count],
        foreach=False,
        fused=fused,
        has_complex=weight.is_complex(),
        decoupled_weight_decay=rule.decoupled,
        amsgrad=False,
        beta1=rule.beta1,
        beta2=rule.beta2,
        lr=rule.lr,
        weight_decay=rule.weight_decay,
        eps=rule.eps,
        maximize=False,
    )
    if low:
        low[0].copy_(weight)
