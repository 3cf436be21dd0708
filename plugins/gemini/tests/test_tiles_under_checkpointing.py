"""torch.utils.checkpoint runs a function twice, and expects both runs to save the same tensors."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import logits_support
from activation_support import HIDDEN, WIDTH, Gated, compare, net, ways
from logits_support import LOGITS, TIGHT, Model, cross_entropy, each_of, gradients
from support import prepared, spawn_on_sim
from zcore_zoo import spawn

WIDE = 32 * HIDDEN
FACTOR = torch.ones(1, 1, requires_grad=True)
once = functools.partial(checkpoint, use_reentrant=False)


class Around(nn.Module):
    def __init__(self, call=once, inner=Gated):
        super().__init__()
        self.inner, self.call = inner(), call

    def forward(self, x):
        return self.call(self.inner, x)


class Logging(Gated):
    """One of its products is only in the first of its two runs."""

    def forward(self, x):
        if torch._C._current_graph_task_id() < 0:
            self.similarity = x.detach()[:4] @ x.detach().T
        return super().forward(x)


def with_dropout():
    return nn.Sequential(nn.Linear(WIDTH, 32 * WIDTH), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32 * WIDTH, WIDTH))


TILED = {
    "each block": (lambda: net(Around, 3), 3 * 2, 2.5),
    "several blocks": (lambda: net(lambda: Around(inner=lambda: net(Gated, 2)), 2), 4 * 2, 2.5),
    "with no early stop": (lambda: net(lambda: Around(functools.partial(once, early_stop=False)), 2), 2 * 2, 2.5),
    "with a product that is not run again": (lambda: net(lambda: Around(inner=Logging), 2), 2 * 2, 2.5),
    "with dropout": (lambda: net(lambda: Around(inner=with_dropout), 2), 2, 3.2),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.slow)])
def test_an_mlp_is_tiled_in_both_runs(device):
    def check(case):
        build, products, copies = case
        assert compare(build, device, device_memory=int(copies * WIDE))["tiled"] == products * WIDE

    (spawn_on_sim if device == "sim" else spawn)(lambda: each_of(TILED, check), 1)


def keeping_products(function, x):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return once(function, x, context_fn=contexts)


class ReadInOneRun(Gated):
    def __init__(self, run):
        super().__init__(self.read)
        self.runs, self.run = 0, run

    def read(self, wide):
        self.runs += 1
        self.deviation = wide.detach().std() if self.runs % 2 == self.run else None
        return wide.relu()


class WritingToItsInput(Gated):
    def forward(self, x):
        wide = nn.functional.linear(x := x + self.down.bias, self.up.weight.detach())
        x *= 0.5
        return x + self.down(wide.relu())


@pytest.mark.parametrize("block", [lambda: ReadInOneRun(0), lambda: ReadInOneRun(1), WritingToItsInput])
def test_the_runs_stay_alike_when_a_wide_tensor_is_needed_whole(block):
    spawn(lambda: compare(lambda: net(lambda: Around(inner=block), 2), device_memory=7 * WIDE), 1)


def test_more_memory_is_never_too_little_for_a_gate_with_a_formula_and_dropout():
    def gelu(x):
        return nn.functional.dropout(0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3))), 0.1)

    def rank():
        for copies in range(9, 16):
            compare(lambda: net(lambda: Around(inner=lambda: Gated(gelu)), 2), device_memory=copies * WIDE)

    spawn(rank, 1)


OTHER_WAYS = {
    "nested": lambda function, x: once(once, function, x),
    "selective": keeping_products,
    "reentrant": lambda function, x: checkpoint(function, x.requires_grad_(), use_reentrant=True),
}


def test_other_ways_to_checkpoint_give_the_plain_result_where_tiles_would_be_chosen():
    def check(call):
        compare(lambda: net(lambda: Around(call), 1), device_memory=int(8.5 * WIDE))

    spawn(lambda: each_of(OTHER_WAYS, check), 1)


AROUND_THE_MODEL = {
    "with its loss": lambda model, tokens: once(lambda: cross_entropy(model(tokens), tokens)),
    "without its loss": lambda model, tokens: cross_entropy(once(lambda: (model(tokens) / 3).tanh()), tokens),
    "after a product": lambda model, tokens: once(
        lambda: (FACTOR @ FACTOR).sum() * cross_entropy(model(tokens), tokens)
    ),
    "with two terms": lambda model, tokens: once(lambda: logits_support.LOSSES["logsumexp"](model(tokens), tokens)),
    "twice": lambda model, tokens: sum(once(lambda t: cross_entropy(model(t), t), t) for t in (tokens, tokens[:1, :4])),
}


@pytest.mark.parametrize("budget", [TIGHT, 4 * LOGITS, 9 * LOGITS])
def test_the_whole_model_may_be_checkpointed(budget):
    def check(loss):
        loss(reference := Model(), logits_support.batch()).backward()
        engine, model, optimizer = prepared(Model(), placement="auto", device_memory=budget)
        with engine:
            loss(model, logits_support.batch()).backward()
            assert_close(gradients(model), gradients(reference))
            optimizer.step()
            assert ways(engine)["tiled"] in {TIGHT: [LOGITS], 9 * LOGITS: [0]}.get(budget, [0, LOGITS])

    spawn(lambda: each_of(AROUND_THE_MODEL, check), 1)
