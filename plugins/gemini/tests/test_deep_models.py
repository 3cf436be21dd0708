"""With no other tier to move to, each block leaves behind only what cannot be recomputed, and the plan knows what."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zcore
from activation_support import HIDDEN, ROWS, WIDTH, Block, compare, net
from zcore_gemini._plan.job import Job
from zcore_gemini._plan.options import options
from zcore_gemini._plan.recording import record
from zcore_gemini._targets import Target, Workload
from zcore_zoo import spawn

LAYERS = 12


class JointAttention(nn.Module):
    """Its one projection is wide, as an MLP's first is, but the attention kernel needs it whole."""

    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        heads = self.projection(x).view(-1, 8, 6, WIDTH // 2).transpose(1, 2).chunk(3, 1)
        return x + F.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(x.shape)


class Layer(JointAttention):
    """Its MLP's first weight has the shape of the attention's."""

    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 3 * WIDTH), nn.GELU(), nn.Linear(3 * WIDTH, WIDTH))

    def forward(self, x):
        x = super().forward(x)
        return x + self.mlp(x)


class NormAfterwards(Block):
    """Backward needs the MLP's result, which tiles do not leave on the tape."""

    def forward(self, x):
        return self.norm(x + self.down(self.middle(self.up(x))))


class Shuffling(nn.Module):
    """It picks rows by their numbers, as a layer of experts does."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.layer(x[torch.arange(2 * len(x)).flip(0) % len(x)]).view(2, *x.shape).mean(0).tanh()


class ByRootMeanSquare(nn.Module):
    """Unlike LayerNorm's kernel, its norm could work on hidden states that were never made."""

    def __init__(self, adapter=nn.Identity):
        super().__init__()
        self.layer, self.adapter = nn.Linear(WIDTH, WIDTH), adapter()

    def forward(self, x):
        normed = x * x.square().mean(-1, keepdim=True).rsqrt()
        return x + (self.layer(normed).tanh() + self.adapter(normed)) / LAYERS


def through_one_column():
    return nn.Sequential(nn.Linear(WIDTH, 1), nn.Linear(1, WIDTH))


@pytest.mark.parametrize(
    ("block", "left_behind"), [(Block, 1), (JointAttention, 1), (Shuffling, 1), (NormAfterwards, 2)]
)
def test_a_deep_model_trains_in_about_the_least_memory_that_is_planned(block, left_behind):
    def build():
        return net(block, LAYERS)

    def is_planned_to_fit(budget):
        job = Job(device="cpu", capacities={"host": budget}, process_memory=0, optimizer="momentum")
        recording = record(Target("model", lambda: Workload(build(), torch.ones(ROWS, WIDTH), torch.sum)), job)
        return options(recording, job, stages=[3])[-1].fits

    budget = (LAYERS * left_behind + 22) * HIDDEN  # the rest is for the weights and for one block's work
    assert is_planned_to_fit(budget)
    while is_planned_to_fit(int(0.95 * budget)):
        budget = int(0.95 * budget)
    spawn(lambda: compare(build, device_memory=int(1.1 * budget)), 1)
    with pytest.raises(zcore.ZcoreError, match="nothing left to evict"):
        spawn(lambda: compare(build, device_memory=int(0.85 * budget)), 1)


def test_an_adapter_does_not_keep_hidden_states_from_eviction():
    def build():
        return net(lambda: ByRootMeanSquare(through_one_column), LAYERS)

    assert spawn(lambda: compare(build, device_memory=(LAYERS + 10) * HIDDEN), 1)[0].keys() == {"recomputed"}


def test_nor_does_an_input_projection_that_comes_when_the_device_is_full():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.projection = net(ByRootMeanSquare, LAYERS), nn.Linear(2, WIDTH)

        def forward(self, x):
            return self.blocks(self.projection(x[:, :2])) * self.blocks(self.projection(x[:, 2:4]))

    assert spawn(lambda: compare(Twice, device_memory=(2 * LAYERS + 12) * HIDDEN), 1)[0].keys() == {"recomputed"}


def test_an_mlp_is_tiled_beside_a_projection_of_its_shape_that_cannot_be():
    done = spawn(lambda: compare(lambda: net(Layer, 4), device_memory=19 * HIDDEN), 1)[0]
    assert done["tiled"] == 4 * 3 * HIDDEN


def test_a_memory_bank_is_not_copied_for_the_rows_that_are_picked_from_it():
    class Remembering(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("bank", torch.zeros(8 * ROWS, WIDTH), persistent=False)

        def forward(self, x):
            rows = torch.arange(ROWS) * 8
            y = super().forward(x + self.bank[rows])
            self.bank[rows] = x.detach()
            return y

    spawn(lambda: compare(lambda: net(Remembering, 4), device_memory=(4 * 8 + 32) * HIDDEN), 1)
