"""Random models, routes and loops, each fixed by its seed."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from zcore_zoo import Case, compare, spawn

WIDTH = 7
LAYERS = [
    lambda r: nn.Linear(WIDTH, WIDTH, bias=r.random() < 0.5),
    lambda r: nn.Sequential(nn.Linear(WIDTH, hidden := r.randint(1, 12)), nn.GELU(), nn.Linear(hidden, WIDTH)),
    lambda r: nn.LayerNorm(WIDTH),
    lambda r: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.2), nn.PReLU()),
    lambda r: nn.TransformerEncoderLayer(WIDTH, 1, r.randint(2, 9)),
]
USES = [
    lambda layer, x: layer(x),
    lambda layer, x: layer(x),
    lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    lambda layer, x: x * F.softplus(next(layer.parameters()).mean()),
    lambda layer, x: x + torch.no_grad()(layer)(x),
]
OPTIMIZERS = [
    lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.9, nesterov=True),
    lambda p: torch.optim.SGD(p, lr=0.05, weight_decay=0.1, foreach=True),
    lambda p: torch.optim.AdamW(p, lr=0.01, eps=1e-2),
    lambda p: torch.optim.RMSprop(p, lr=0.003, eps=1e-2, centered=True),
]


class Routed(nn.Module):
    def __init__(self, r):
        super().__init__()
        self.layers = nn.ModuleList(r.choice(LAYERS)(r) for _ in range(r.randint(2, 7)))
        self.gain = nn.Parameter(torch.ones(WIDTH))
        square = [m for m in self.modules() if isinstance(m, nn.Linear) and m.weight.shape == (WIDTH, WIDTH)]
        if len(square) > 1 and r.random() < 0.5:
            square[-1].weight = square[0].weight
        for parameter in self.layers.parameters():
            parameter.requires_grad_(r.random() < 0.85)

    def forward(self, x, route):
        x = x * self.gain
        for _ in range(route.randint(0, 8)):
            x = route.choice(USES)(route.choice(self.layers), x).tanh()
        return x


def random_case(seed):
    class Random(Case):
        steps = 4

        def model(self):
            return Routed(random.Random(seed))

        def optimizer(self, model):
            return random.Random(seed).choice(OPTIMIZERS)(model.parameters())

        def loss(self, model, step):
            # A route is the same always, changes with the step, or differs between ranks too.
            route = random.Random(str([seed, step, self.rank, self.pass_number][: 1 + seed % 4]))
            self.pass_number += 1
            return self.criterion(model(self.batch(), route))

        def step(self, trainer, step):
            everyone, mine = random.Random(f"{seed} {step}"), random.Random(f"{seed} {step} {self.rank}")
            self.pass_number = 0
            for _ in range(everyone.randint(1, 2)):
                for _ in range(mine.choice([0, 0, 1, 2])):
                    trainer.backward(self.loss(trainer.model, step), alone=True)
                if mine.random() < 0.3:
                    with torch.no_grad():
                        self.loss(trainer.model, step)
                if everyone.random() < 0.3:
                    dist.barrier()
                loss = self.loss(trainer.model, step)
                trainer.backward(loss)
                everyone.choice(AFTER_BACKWARD)(trainer)
            trainer.step(zero_grad=everyone.random() < 0.8)
            with torch.no_grad():
                everyone.choice(AFTER_STEP)(trainer, everyone.choice(list(trainer.model.parameters())))
            return loss

    return Random


AFTER_BACKWARD = [
    lambda trainer: None,
    lambda trainer: None,
    lambda trainer: trainer.clip(0.1),
    lambda trainer: nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.1),
    lambda trainer: trainer.model.layers[0].zero_grad(),
    lambda trainer: trainer.model.layers[1].zero_grad(set_to_none=False),
]
AFTER_STEP = [
    lambda trainer, p: None,
    lambda trainer, p: p.mul_(0.9),
    lambda trainer, p: p[:1].add_(0.1),
    lambda trainer, p: setattr(p, "data", p.data.flip(0)),
    lambda trainer, p: p.requires_grad_(p is trainer.model.gain or not p.requires_grad),
    lambda trainer, p: trainer.model.load_state_dict(trainer.model.state_dict()),
    lambda trainer, p: trainer.optimizer.load_state_dict(trainer.optimizer.state_dict()),
]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(400 if metafunc.config.getoption("--zcore-all") else 24))


@pytest.mark.slow(keep=5)
@pytest.mark.sample(12)
@pytest.mark.filterwarnings("ignore")
def test_a_random_job_trains_as_plain_pytorch(seed):
    r = random.Random(-seed - 1)
    settings = {
        "stage": r.choice([1, 2, 3, 3]),
        "sharding": r.choice(["bucket", "tensor"]),
        "offload": r.choice(["none", "host"]),
        "unit_size": r.choice([None, 0, 800, 10**6]),
        "init": r.random() < 0.5,
    }
    spawn(lambda: compare(random_case(seed), **settings), r.choice([1, 2, 2, 3]))
