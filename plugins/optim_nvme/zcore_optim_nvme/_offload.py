"""`offload="host"`: optimizer state lives in host memory, and Adam runs there on the native kernel."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from zcore import OffloadStrategy, ShardUpdate, Step
from zcore_optim_nvme._adam import Rule, update_flat
from zcore_optim_nvme._optimizers import CPUAdam, HybridAdam

_ADAMS = (torch.optim.Adam, torch.optim.AdamW, CPUAdam, HybridAdam)
_BEYOND_THE_KERNEL = ("amsgrad", "differentiable")
_ONE = torch.ones((), dtype=torch.float32, device="cpu")  # adding a Python number takes three times as long

_Rules = dict[tuple[int, int, float], Rule]  # by the group, the count of steps and the scale


class HostOffload(OffloadStrategy):
    """Any other optimizer, and any option that the kernel lacks, runs on the host as it is."""

    state_tier = "host"

    def update(self, step: Step) -> None:
        update_in_memory(step, step.shards)


def update_in_memory(step: Step, shards: Sequence[ShardUpdate], threaded: bool = True) -> None:
    if type(step.optimizer) not in _ADAMS:
        step.run(shards)
        return
    rules: _Rules = {}
    others = []
    for unit, members in itertools.groupby(shards, lambda shard: shard.unit):
        with step.events.during("update", unit):
            others += [shard for shard in members if not _update_natively(step.optimizer, shard, rules, threaded)]
    step.run(others)


def _update_natively(optimizer: torch.optim.Optimizer, shard: ShardUpdate, rules: _Rules, threaded: bool) -> bool:
    """Returns whether the kernel could take it."""
    weight = shard.weight.read()
    if weight.dtype != torch.float32 or any(map(shard.options.get, _BEYOND_THE_KERNEL)):
        return False
    key = id(shard.options), _count_step(shard), float(shard.grad_scale)
    if key not in rules:
        rules[key] = _rule(optimizer, shard.options, *key[1:])
    _adam(shard, weight, rules[key], threaded)
    return True


def _count_step(shard: ShardUpdate) -> int:
    state = shard.state
    if not state:
        state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        state.update({key: shard.new_state(key, torch.float32) for key in ("exp_avg", "exp_avg_sq")})
    state["step"] = state["step"] + _ONE
    return int(state["step"].item())


def _rule(optimizer: torch.optim.Optimizer, options: dict[str, Any], step: int, grad_scale: float) -> Rule:
    numbers = (options[key] for key in ("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay"))
    lr, betas, eps, decay, decoupled = numbers
    corrected = options["bias_correction"] if isinstance(optimizer, HybridAdam) else True  # torch's ignores the key
    return Rule.of(step, lr, betas, eps, decay, decoupled, corrected, options["maximize"], grad_scale)


def _adam(shard: ShardUpdate, weight: torch.Tensor, rule: Rule, threaded: bool) -> None:
    first, second, working = shard.state["exp_avg"], shard.state["exp_avg_sq"], shard.working
    tensors = [weight, shard.grad.read(), first.read(), second.read()]
    if working is not None:  # it is cast in the same pass, so half the bytes go to a device
        low = working.read()
        tensors.append(low if low.is_cpu else torch.empty_like(low, device="cpu"))
    tensors = [each if each.is_cpu and each.is_contiguous() else each.cpu().contiguous() for each in tensors]
    update_flat(rule, threaded, tensors)
    shard.weight.write(tensors[0])
    first.write(tensors[2])
    second.write(tensors[3])
    if working is not None:
        working.write(tensors[4])
