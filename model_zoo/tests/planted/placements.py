"""Placements that each have one realistic fault, unless they say that they are sound."""

import attrs

import zcore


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
