"""`offload="host"`: optimizer state lives in host memory, and Adam runs there on the native kernel."""

from collections.abc import Sequence

import torch

from zcore import OffloadStrategy, ShardUpdate, Slot, Step
from zcore_optim_nvme._adam import adam_update
from zcore_optim_nvme._optimizers import CPUAdam, HybridAdam

_ADAMS = (torch.optim.Adam, torch.optim.AdamW, CPUAdam, HybridAdam)
_BEYOND_THE_KERNEL = ("amsgrad", "capturable", "differentiable")


class HostOffload(OffloadStrategy):
    """Any other optimizer, and any option that the kernel lacks, runs on the host as it is."""

    state_tier = "host"

    def update(self, step: Step) -> None:
        update_in_memory(step, step.shards)


def update_in_memory(step: Step, shards: Sequence[ShardUpdate], threaded: bool = True) -> None:
    is_adam = type(step.optimizer) in _ADAMS
    others = []
    for shard in shards:
        weight = shard.weight.read() if is_adam else None
        if weight is None or weight.dtype != torch.float32 or any(map(shard.options.get, _BEYOND_THE_KERNEL)):
            others.append(shard)
        else:
            _adam(shard, weight.cpu(), threaded)
    step.run(others)


def _adam(shard: ShardUpdate, weight: torch.Tensor, threaded: bool) -> None:
    options, state = shard.options, shard.state
    if not state:
        state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        state["exp_avg"], state["exp_avg_sq"] = (shard.tier.zeros(shard.numel, weight.dtype) for _ in range(2))
    state["step"] = state["step"] + 1
    moments: list[Slot] = [state["exp_avg"], state["exp_avg_sq"]]
    exp_avg, exp_avg_sq = (slot.read() for slot in moments)
    low = None if shard.working is None else shard.working.read()
    if low is not None and not low.is_cpu:  # cast in the same pass, and send half the bytes
        low = torch.empty_like(low, device="cpu")
    adam_update(
        weight,
        shard.grad.read().cpu(),
        exp_avg,
        exp_avg_sq,
        step=int(state["step"]),
        lr=options["lr"],
        betas=options["betas"],
        eps=options["eps"],
        weight_decay=options["weight_decay"],
        decoupled=options["decoupled_weight_decay"],
        bias_correction=options.get("bias_correction", True),
        maximize=options["maximize"],
        grad_scale=float(shard.grad_scale),
        low=low,
        threaded=threaded,
    )
    for slot, values in zip([shard.weight, *moments, shard.working], [weight, exp_avg, exp_avg_sq, low], strict=True):
        if slot is not None and values is not None:
            slot.write(values)
