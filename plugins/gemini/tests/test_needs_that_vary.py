"""A step that has fitted does not vouch for the next one of the same shape, if something else decides its need."""

import pytest
from torch import nn
from torch.testing import assert_close

from activation_support import BUDGET, ROWS, WIDTH, Block, batch, net, ways
from support import prepared, sgd
from zcore_zoo import spawn


class Varying(nn.Module):
    """Its steps are light until it is told otherwise."""

    def __init__(self):
        super().__init__()
        self.blocks, self.is_light = net(), True

    def become_heavy(self):
        self.is_light = False


class Unfreezing(Varying):
    def __init__(self):
        super().__init__()
        self.blocks[:-3].requires_grad_(False)

    def become_heavy(self):
        self.requires_grad_(True)

    def forward(self, x):
        return self.blocks(x)


class DroppingLayers(Varying):
    def forward(self, x):
        return self.blocks[: 3 if self.is_light else None](x)


class Routed(Block):
    rows = ROWS // 4

    def forward(self, x):
        chosen = x[:, 0].topk(self.rows).indices
        return x.index_add(0, chosen, super().forward(x[chosen]) / WIDTH)


class Routing(Varying):
    def __init__(self):
        super().__init__()
        self.blocks = net(Routed)

    def become_heavy(self):
        for block in self.blocks:
            block.rows = ROWS

    def forward(self, x):
        return self.blocks(x)


@pytest.mark.parametrize("build", [Unfreezing, DroppingLayers, Routing])
def test_a_heavy_step_after_light_ones_is_fitted(build):
    def steps(model, optimizer):
        for step in range(5):
            if step == 4:
                model.become_heavy()
            model(batch(step)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            yield

    def rank():
        list(steps(reference := build(), sgd(reference)))
        engine, model, optimizer = prepared(build(), placement="auto", device_memory=BUDGET)
        assert [bool(ways(engine)) for _ in steps(model, optimizer)] == [False] * 4 + [True]
        assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 1)
