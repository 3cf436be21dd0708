"""Topologies that each have one realistic fault, unless they say that they are sound."""

import zcore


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
