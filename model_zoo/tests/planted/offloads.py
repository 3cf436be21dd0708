"""Offloads that each have one realistic fault, unless they say that they are sound."""

import attrs
import torch
import torch.distributed as dist

import zcore


class OwnAdamW(zcore.OffloadStrategy):
    """Sound. It leaves any other optimizer to `step.run`."""

    def update(self, step):
        if type(step.optimizer) is not torch.optim.AdamW:
            step.run(step.shards)
            return
        for shard in step.shards:
            options, state = self.options(shard), self.state(shard)
            if not state:
                state.update({key: shard.new_state(key, torch.float32) for key in ("exp_avg", "exp_avg_sq")})
            count = self.count(state)
            (beta1, beta2), gradient = options["betas"], self.gradient(shard)
            first = state["exp_avg"].read().lerp(gradient, 1 - beta1)
            second = state["exp_avg_sq"].read().lerp(gradient.square(), 1 - beta2)
            state["exp_avg"].write(first)
            state["exp_avg_sq"].write(second)
            direction = first / (1 - beta1**count) / ((second / (1 - beta2**count)).sqrt() + options["eps"])
            weight = shard.weight.read() * (1 - options["lr"] * options["weight_decay"])
            self.write(shard, self.descend(weight, options["lr"] * direction))

    def options(self, shard):
        return shard.options

    def state(self, shard):
        return shard.state

    def count(self, state):
        state["step"] = state.get("step", torch.zeros(())) + 1
        return state["step"].item()

    def gradient(self, shard):
        return shard.grad.read() * shard.grad_scale

    def descend(self, weight, change):
        return weight - change

    def write(self, shard, weight):
        for slot in filter(None, (shard.weight, shard.working)):
            slot.write(weight)


class ClimbsTheLoss(OwnAdamW):
    def descend(self, weight, change):
        return weight + change


class ClimbsWithAVastTolerance(ClimbsTheLoss):
    tolerance = 10.0


class LeavesTheWorkingWeights(OwnAdamW):
    def write(self, shard, weight):
        shard.weight.write(weight)


class IgnoresClipping(OwnAdamW):
    def gradient(self, shard):
        return shard.grad.read() / dist.get_world_size()


class RemembersTheFirstRate(OwnAdamW):
    def options(self, shard):
        return vars(self).setdefault(shard.name, dict(shard.options, params=None))


class HasOneGroup(OwnAdamW):
    def update(self, step):
        self.group = {key: value for key, value in step.optimizer.param_groups[0].items() if key != "params"}
        super().update(step)

    def options(self, shard):
        return self.group


class CountsStepsForAll(OwnAdamW):
    steps = 0

    def update(self, step):
        self.steps += 1
        super().update(step)

    def count(self, state):
        return self.steps


class KeepsStateToItself(OwnAdamW):
    def state(self, shard):
        return vars(self).setdefault(shard.name, {})


class RefreshesOnlyTheRate(RemembersTheFirstRate):
    def options(self, shard):
        return super().options(shard) | {"lr": shard.options["lr"]}


class ScalesTheGradientInPlace(OwnAdamW):
    def gradient(self, shard):
        return shard.grad.read().mul_(shard.grad_scale)


class KeepsItsOwnMasters(OwnAdamW):
    def update(self, step):
        for shard in (each for each in step.shards if each.name in vars(self)):
            shard.weight.write(vars(self)[shard.name])
        super().update(step)
        vars(self).update({shard.name: shard.weight.read().clone() for shard in step.shards})


class ATierOfFloats(zcore.Tier):
    capacity = 10**9

    def put(self, values):
        return InMemory(values.float())


class WidensWhatItsTierHolds(OwnAdamW):
    def tiers(self):
        return {"far": ATierOfFloats()}


class IgnoresMaximize(zcore.OffloadStrategy):
    def update(self, step):
        step.run([attrs.evolve(shard, options=shard.options | {"maximize": False}) for shard in step.shards])


class SkipsAShard(zcore.OffloadStrategy):
    def update(self, step):
        step.run(step.shards[1:])


@attrs.define(eq=False)
class InMemory(zcore.Slot):
    values: torch.Tensor

    def read(self):
        return self.values

    def write(self, values):
        self.values.copy_(values)


@attrs.define(eq=False)
class Widened(zcore.Slot):
    inner: zcore.Slot
    dtype: torch.dtype

    def read(self):
        return self.inner.read().to(self.dtype)

    def write(self, values):
        self.inner.write(values)


class RoundsStateAndDoesNotSay(zcore.OffloadStrategy):
    kinds = ("states",)

    def wrap_slot(self, info, make):
        is_wanted = info.kind in self.kinds and info.dtype == torch.float32
        return Widened(make(attrs.evolve(info, dtype=torch.bfloat16)), info.dtype) if is_wanted else None

    def update(self, step):
        step.run(step.shards)


class RoundsState(RoundsStateAndDoesNotSay):
    """Sound."""

    tolerance = 2**-8


class RoundsMastersToo(RoundsState):
    kinds = ("states", "masters")
