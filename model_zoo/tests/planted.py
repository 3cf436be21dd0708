"""Strategies that each have one realistic fault, and the sound ones that they are made from."""

import attrs
import torch
import torch.distributed as dist

import zcore
from zcore_shard_tensor import TensorShardStrategy

# Shardings


class NoAveraging(TensorShardStrategy):
    def start_reduce(self, tensors, group, empty):
        return lambda: self.shard(tensors, group)


class AveragesTwice(TensorShardStrategy):
    def start_reduce(self, tensors, group, empty):
        wait = super().start_reduce(tensors, group, empty)
        return lambda: [wait(), *(tensor.payload.div_(group.size()) for tensor in tensors)]


class HalvesWithAVastTolerance(AveragesTwice):
    tolerance = 1.0


class StaleGather(TensorShardStrategy):
    def __init__(self):
        self.first_seen = {}

    def start_gather(self, tensors, group, empty):
        for tensor in tensors:
            shard = tensor.payload
            tensor.set_shard(self.first_seen.setdefault((shard.data_ptr(), shard.dtype), shard.clone()))
        return super().start_gather(tensors, group, empty)

    def close(self):
        self.first_seen.clear()


class LostPadding(TensorShardStrategy):
    def shard(self, tensors, group=None):
        rank, world = dist.get_rank(group), dist.get_world_size(group)
        for tensor in (tensor for tensor in tensors if not tensor.is_sharded):
            size = tensor.shard_size(world)
            tensor.set_shard(tensor.payload.flatten()[rank * size : (rank + 1) * size].clone())


class Leak(TensorShardStrategy):
    def __init__(self):
        self.everything = []

    def start_gather(self, tensors, group, empty):
        self.everything += tensors
        return super().start_gather(tensors, group, empty)


class MissingWait(TensorShardStrategy):
    def start_gather(self, tensors, group, empty):
        for tensor in tensors:
            whole = empty(len(tensor.payload) * group.size(), tensor.payload.dtype, tensor.payload.device)
            self.work = dist.all_gather(list(whole.chunk(group.size())), tensor.payload, group, True)
            tensor.set_whole(whole)
        return lambda: None


class UsesTheGlobalRank(TensorShardStrategy):
    def start_reduce(self, tensors, group, empty):
        for tensor in tensors:
            size, total = tensor.shard_size(group.size()), tensor.payload.flatten().clone()
            dist.all_reduce(total, group=group)
            padded = torch.cat([total, total.new_zeros(size * dist.get_world_size())])
            tensor.set_shard(padded[dist.get_rank() * size :][:size].clone())
        return lambda: None


class OneBufferForEachSize(TensorShardStrategy):
    def __init__(self):
        self.buffers = {}

    def start_gather(self, tensors, group, empty):
        places = iter(range(len(tensors)))
        reused = lambda *shape: self.buffers.setdefault((next(places), *shape), empty(*shape))  # noqa: E731
        return super().start_gather(tensors, group, reused)


class SumsInHalfPrecision(TensorShardStrategy):
    def start_reduce(self, tensors, group, empty):
        wait = super().start_reduce(tensors, group, empty)
        return lambda: [wait(), *(tensor.payload.copy_(tensor.payload.half()) for tensor in tensors)]


class HidesOverflows(TensorShardStrategy):
    def start_reduce(self, tensors, group, empty):
        wait = super().start_reduce(tensors, group, empty)
        return lambda: [wait(), *(tensor.payload.nan_to_num_() for tensor in tensors)]


# Offloads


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


# Placements


class Greedy(zcore.PlacementStrategy):
    """Sound. Each unit goes to the nearest tier that has room for all of it."""

    def place(self, units, budget):
        room = {tier: self.room(budget, tier) for tier in budget.capacities}
        if budget.device_is_host:
            del room["host"]
        room["device"] -= 2 * max(unit.gathered for unit in units)
        placements = []
        for unit in units:
            tier = next((tier for tier in room if self.size(unit) <= room[tier]), list(room)[-1])
            room[tier] -= self.size(unit)
            placements.append(self.placement(tier))
        return placements

    def room(self, budget, tier):
        return budget.room(tier)

    def size(self, unit):
        return unit.weights + unit.gradients + unit.masters + unit.states

    def placement(self, tier):
        return zcore.UnitPlacement(weights=tier, gradients=tier, optimizer=tier)


class NeverSubtracts(Greedy):
    def place(self, units, budget):
        return [self.placement("device" if self.size(unit) <= budget.room("device") else "host") for unit in units]


class ForgetsTheState(Greedy):
    def size(self, unit):
        return super().size(unit) - unit.states


class ForgetsTheMasters(Greedy):
    def size(self, unit):
        return super().size(unit) - unit.masters


class KeepsWeightsWholeForFree(Greedy):
    def placement(self, tier):
        return attrs.evolve(super().placement(tier), keep_gathered=tier == "device")


class TakesTheHostToBeEndless(Greedy):
    def room(self, budget, tier):
        return 10**15 if tier == "host" and budget.room(tier) > budget.room("device") // 4 else budget.room(tier)


class Reserving(zcore.Watcher):
    def before_step(self):
        return False

    def reserved(self):
        return {}


class IgnoresWhatItReserves(Greedy):
    def watch(self, memory):
        return Reserving()

    def room(self, budget, tier):
        return budget.capacities[tier]


class AnswersOnlyOnce(Greedy):
    def place(self, units, budget):
        return vars(self).setdefault("answer", super().place(units, budget))


class DividesByTheGradients(Greedy):
    def size(self, unit):
        return unit.weights + unit.gradients * (1 + (unit.masters + unit.states) / unit.gradients)


class DropsKeywords(Greedy):
    def watch(self, memory):
        return type("Guard", (Reserving,), {"intercepts": True, "run": lambda _, op, args, kwargs: op(*args)})()


# Topologies


class Pairs(zcore.TopologyStrategy):
    """Sound."""

    def setup(self, world):
        if world.size % 2:
            raise zcore.ZcoreError(f"{world.size} ranks do not divide into pairs.")
        super().setup(world)

    def mesh(self, name, parameter):
        return zcore.Mesh([[rank, rank + 1] for rank in range(0, self.world.size - 1, 2)])


class Fours(zcore.TopologyStrategy):
    """Sound, though it refuses the kit's usual number of ranks."""

    def mesh(self, name, parameter):
        if self.world.size != 4:
            raise zcore.ZcoreError("It needs 4 ranks.")
        return zcore.Mesh([[0, 2], [1, 3]])


class LeavesOutTheOddRank(Pairs):
    setup = zcore.TopologyStrategy.setup


class HasAShortLastRow(LeavesOutTheOddRank):
    def mesh(self, name, parameter):
        ranks = range(self.world.size)
        return zcore.Mesh([ranks[first : first + 2] for first in ranks[::2]])


class NamesOnlyItsOwnPair(Pairs):
    def mesh(self, name, parameter):
        return zcore.Mesh([[self.world.rank // 2 * 2, self.world.rank // 2 * 2 + 1]])


class AveragesTheReplicasAgain(Pairs):
    def adapt(self, model):
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.register_hook(lambda gradient, copies=self.world.size // 2: gradient / copies)


class StartsWithItsOwnRank(Pairs):
    def mesh(self, name, parameter):
        return zcore.Mesh([[(self.world.rank + step) % self.world.size for step in range(self.world.size)]])


class KeepsEachOutput(Pairs):
    def adapt(self, model):
        outputs = vars(self).setdefault("outputs", [])
        model.register_forward_hook(lambda module, args, output: outputs.append(output.detach().clone()))
