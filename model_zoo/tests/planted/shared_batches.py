"""Topologies whose pairs of ranks share a batch. Each has one realistic fault, unless it says that it is sound."""

import torch

import zcore


class DividesTheRows(zcore.TopologyStrategy):
    """Sound, and for any model that takes its batch by position."""

    def named_axes(self, hosts):
        return [zcore.Axis("pair", 2)]

    def setup(self, world):
        super().setup(world)
        self.team = world.team("pair")

    def mesh(self, name, parameter):
        return zcore.Mesh([range(self.world.size)])

    def prepared(self, model):
        model.register_forward_pre_hook(self.enter, with_kwargs=True)

    def enter(self, model, args, kwargs):
        return tuple(self.team.divide(tensor, 0) for tensor in args), kwargs


class DividesTheTokens(DividesTheRows):
    """Sound."""

    zoo_tag = "attention"

    def enter(self, model, args, kwargs):
        return (), kwargs | {"tokens": self.team.divide(kwargs["tokens"], 1)}


class SumsOverThePair(DividesTheTokens):
    def adapt(self, model):
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient * 2)


class AttendsToItsOwnTokens(DividesTheTokens):
    def prepared(self, model):
        super().prepared(model)
        forward = model.blocks.forward

        def on_the_piece(x):
            cut = self.team.cut_of(x)
            return self.team.join(forward(self.team.piece(x, cut)), cut)

        model.blocks.forward = on_the_piece


class KeepsItsOwnLoss(DividesTheRows):
    zoo_tag = "attention"

    def enter(self, model, args, kwargs):
        places = torch.arange(kwargs["labels"].size(1))
        others = places * 2 // len(places) != self.team.index
        return (), kwargs | {"labels": kwargs["labels"].masked_fill(others, -100)}


class AveragesTheMeans(KeepsItsOwnLoss):
    def prepared(self, model):
        super().prepared(model)
        model.register_forward_hook(lambda module, args, loss: self.team.sum(loss) / 2)
