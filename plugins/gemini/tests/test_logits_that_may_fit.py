"""Budgets of a few times the logits, in which they are deferred at first and then made if the loss seems to fit."""

import gc

import pytest
import torch
from torch.testing import assert_close

from activation_support import ways
from logits_support import LOGITS, LOSSES, Model, batch, cross_entropy, each_of, entropy, gradients
from support import prepared, sgd, spawn_on_sim
from zcore_zoo import simdevice, spawn

OF_TWO_TERMS = {
    "z-loss": lambda x, t: cross_entropy(x, t) + 0.01 * x.logsumexp(-1).square().mean(),
    "entropy": lambda x, t: cross_entropy(x, t) - 0.1 * entropy(x, t),
    "divergence": lambda x, t: cross_entropy(x, t) + LOSSES["divergence"](x, t),
}
WITH_A_LARGE_BACKWARD = {name: LOSSES[name] for name in ("scaled in place", "squared error", "every option")} | {
    "square": lambda x, t: x.square().mean()
}


def trained(loss, copies, holds, steps=1, device="cpu"):
    """What was done in each step, which has the plain gradients. The user `holds` the logits in backward, or not."""

    def step(model, device="cpu"):
        logits = model(batch(device=device))
        value, logits = loss(logits, batch(device=device)), logits if holds else None
        value.backward()
        return gradients(model)

    expected, done = step(Model()), []
    gc.collect()
    if device == "sim":
        simdevice.set_capacity(int(copies * LOGITS))
    settings = {"placement": "auto", "device_memory": int(copies * LOGITS)}
    engine, model, optimizer = prepared(Model(), lambda model: torch.optim.SGD(model.parameters(), 0), **settings)
    with engine:
        for _ in range(steps):
            assert_close(step(model, device), expected)
            optimizer.step()
            optimizer.zero_grad()
            done.append(set(ways(engine)))
    return done


@pytest.mark.parametrize("losses", [OF_TWO_TERMS, WITH_A_LARGE_BACKWARD], ids=["two terms", "a large backward"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("sim", marks=pytest.mark.slow)])
def test_more_memory_is_never_too_little(losses, device):
    def rank():
        gc.freeze()
        for copies in (2.5, 3.5, 4.5, 5.5, 7.5):
            each_of(losses, lambda loss: trained(loss, copies, holds=True, device=device))  # noqa: B023

    (spawn_on_sim if device == "sim" else spawn)(rank, 1)


@pytest.mark.parametrize(("holds", "copies"), [(False, 3.2), (True, 4.2)])
def test_a_loss_that_only_just_fits_is_left_alone(holds, copies):
    """Backward has the log-probabilities, their gradient and that of the logits."""

    def rank():
        for name in ("cross entropy", "shifted", "gather"):
            assert trained(LOSSES[name], copies, holds, steps=2) == [set(), set()]

    spawn(rank, 1)


def test_logits_that_are_held_after_all_are_dropped_and_from_then_on_never_made():
    def rank():
        assert trained(cross_entropy, 3.5, holds=True, steps=3) == [{"recomputed"}, {"tiled"}, {"tiled"}]

    spawn(rank, 1)


@pytest.mark.parametrize(
    "write",
    [
        lambda logits, model: logits.detach()[0].mul_(3),
        lambda logits, model: logits.detach().numpy().__imul__(3),
        lambda logits, model: torch.empty(0).set_(logits.detach()).mul_(3),
        lambda logits, model: model.head.weight.data.mul_(3),
    ],
    ids=["in place", "by numpy", "by an alias", "to the weight"],
)
def test_a_further_term_sees_the_logits_as_they_are_after_a_write(write):
    def terms(model):
        first = cross_entropy(logits := model(batch()), batch())
        write(logits, model)
        return first.detach(), logits.detach().logsumexp(-1), logits.detach().exp().sum(-1)

    def rank():
        expected = terms(Model())
        _, model, _ = prepared(Model(), placement="auto", device_memory=int(4.5 * LOGITS))
        assert_close(terms(model), expected)

    spawn(rank, 1)


def test_logits_that_were_made_are_the_old_ones_after_the_step():
    def rank():
        expected = Model()(batch()).logsumexp(-1).detach()
        _, model, optimizer = prepared(Model(), sgd, placement="auto", device_memory=5 * LOGITS)
        cross_entropy(logits := model(batch()), batch()).backward()
        optimizer.step()
        assert_close(logits.logsumexp(-1), expected)

    spawn(rank, 1)
