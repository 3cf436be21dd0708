"""Budgets of a few times the logits, in which they are deferred at first and then made if the loss seems to fit."""

import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import zcore
from activation_support import ways
from logits_support import LOGITS, LOSSES, VOCABULARY, WIDTH, Model, batch, cross_entropy, each_of, entropy, gradients
from support import prepared, sgd, spawn_on_sim
from zcore_zoo import simdevice, spawn

OF_TWO_TERMS = {
    "z-loss": lambda x, t: cross_entropy(x, t) + 0.01 * x.logsumexp(-1).square().mean(),
    "entropy": lambda x, t: cross_entropy(x, t) - 0.1 * entropy(x, t),
    "divergence": lambda x, t: cross_entropy(x, t) + LOSSES["divergence"](x, t),
}
WITH_A_LARGE_BACKWARD = {name: LOSSES[name] for name in ("scaled in place", "squared error", "every option")} | {
    "square": lambda x, t: x.square().mean(),
    "erf": lambda x, t: cross_entropy(x.erf(), t),
}
ON_SOME_ROWS = {
    "a mask": lambda x, t: F.cross_entropy(x[t % 2 > 0], t[t % 2 > 0]),
    "a mask after a cap": lambda x, t: x.tanh()[t % 4 > 0].mean(),
    "a completion": lambda x, t: -(x / 0.7).log_softmax(-1)[:, 96:].gather(-1, t[:, 96:, None]).mean(),
    "a completion after a square": lambda x, t: cross_entropy(x.square()[:, 96:], t[:, 96:]),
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


def test_nor_is_it_for_a_loss_on_some_of_the_rows():
    def rank():
        gc.freeze()
        for copies in (2.3, 2.7, 3.3):
            each_of(ON_SOME_ROWS, lambda loss: trained(loss, copies, holds=False))  # noqa: B023

    spawn(rank, 1)


def in_chunks(logits, tokens):
    return sum(map(cross_entropy, logits.chunk(16, 1), tokens.chunk(16, 1))) / 16


@pytest.mark.parametrize(("loss", "budgets"), [(OF_TWO_TERMS["z-loss"], (3.3, 3.45, 3.6, 3.75)), (in_chunks, (2.5,))])
def test_nor_is_it_where_each_term_has_a_gradient_of_a_large_head(loss, budgets):
    def step(model):
        loss(model(batch() % 8), batch()).backward()
        return gradients(model)

    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(8, 128), nn.Linear(128, VOCABULARY))  # a quarter of the logits

    def rank():
        gc.freeze()
        expected = step(model())
        for copies in budgets:
            gc.collect()
            engine, wide, _ = prepared(model(), placement="auto", device_memory=int(copies * LOGITS))
            with engine:
                assert_close(step(wide), expected)
            del engine, wide

    spawn(rank, 1)


def test_every_loss_trains_where_it_is_rehearsed():
    def rank():
        gc.freeze()
        each_of(LOSSES, lambda loss: trained(loss, 7.5, holds=False))

    spawn(rank, 1)


def test_a_loss_that_cannot_be_rehearsed_is_tiled():
    def loss(logits, tokens):
        return cross_entropy(logits * (logits.detach().long() % (tokens[..., None] + 1) == 0), tokens)

    assert spawn(lambda: trained(loss, 7.5, holds=False), 1) == [[{"tiled"}]]


@pytest.mark.parametrize(("holds", "copies"), [(False, 3.2), (True, 4.2)])
def test_a_loss_that_only_just_fits_is_left_alone(holds, copies):
    """Backward has the log-probabilities, their gradient and that of the logits."""

    def rank():
        for name in ("cross entropy", "shifted", "gather", "masked columns", "a factor for each sample"):
            assert trained(LOSSES[name], copies, holds, steps=2) == [set(), set()]

    spawn(rank, 1)


@pytest.mark.parametrize(
    "loss",
    [entropy, OF_TWO_TERMS["entropy"], *map(LOSSES.get, ("a distribution", "squared error", "argmax"))],
    ids=["entropy", "two terms", "a distribution", "squared error", "argmax"],
)
def test_any_loss_is_left_alone_just_above_its_plain_peak(loss):
    def rank():
        gc.freeze()
        with torch.profiler.profile(profile_memory=True) as profile:
            loss(Model()(batch()), batch()).backward()
        changes = sorted((each.start_ns(), each.nbytes()) for each in profile.profiler.kineto_results.events())
        peak = max(itertools.accumulate(size for _, size in changes))
        assert trained(loss, peak / LOGITS + 0.2, holds=False, steps=2) == [set(), set()]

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


@pytest.mark.parametrize("copies", [4.5, 5.5])
def test_room_is_kept_for_a_loss_in_fp32_on_logits_in_bf16(copies):
    def step(model):
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(batch())
        (loss := OF_TWO_TERMS["z-loss"](logits.float(), batch())).backward()
        return loss.detach()

    def rank():
        expected = step(Model())
        assert_close(step(prepared(Model(), placement="auto", device_memory=int(copies * LOGITS))[1]), expected)

    spawn(rank, 1)


def kept_for_after_the_step(model, optimizer):
    loss, accuracy = cross_entropy(logits := model(batch()), batch()), logits.argmax(-1)
    last, probabilities = logits.detach()[:, -1].clone(), logits.detach().softmax(-1)
    loss.backward()
    optimizer.step()
    return accuracy, last, probabilities.amax(-1), logits.detach().amax(-1)


def gradient_after_an_accuracy(model, optimizer):
    loss, _ = cross_entropy(logits := model(batch()), batch()), logits.argmax(-1)
    return torch.autograd.grad(loss, logits)[0].amax(-1)


def operand_that_numpy_fills_again(model, optimizer):
    prior = torch.ones(VOCABULARY).numpy()
    scaled = model(batch()).detach() * torch.from_numpy(prior)
    prior *= 2
    return scaled.amax(-1)


def head_frozen_for_a_further_term(model, optimizer):
    first = cross_entropy(logits := model(batch()), batch())
    model.head.requires_grad_(False)
    second = logits.logsumexp(-1).mean()
    model.head.requires_grad_(True)
    (first + second).backward()
    return gradients(model)


def data_overwritten(model, optimizer):
    logits = model(batch())
    logits.data.copy_(logits.data * 2)
    cross_entropy(logits, batch()).backward()
    return gradients(model)


def assigned_to_a_weight(model, optimizer):
    model.head.bias.data = model(batch()).data[0, 0]
    return model.head.bias.detach().clone()


@pytest.mark.parametrize(
    "use",
    [
        kept_for_after_the_step,
        gradient_after_an_accuracy,
        operand_that_numpy_fills_again,
        head_frozen_for_a_further_term,
        data_overwritten,
        assigned_to_a_weight,
    ],
)
def test_they_can_be_used_as_plain_ones(use):
    def rank():
        expected = use(reference := Model(), sgd(reference))
        _, model, optimizer = prepared(Model(), placement="auto", device_memory=int(5.5 * LOGITS))
        assert_close(use(model, optimizer), expected)

    spawn(rank, 1)


def test_a_head_that_is_a_block_is_left_alone_too():
    def rank():
        body = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Tanh())
        head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
        engine, model, optimizer = prepared(nn.Sequential(body, head), placement="auto", device_memory=5 * LOGITS)
        cross_entropy(model(batch()), batch()).backward()
        optimizer.step()
        assert not ways(engine)

    spawn(rank, 1)


def test_an_assignment_to_or_from_their_data_is_an_error():
    def rank():
        _, model, _ = prepared(Model(), placement="auto", device_memory=5 * LOGITS)
        logits = model(batch())
        with pytest.raises(zcore.ZcoreError, match=r"assignment to `\.data`"):
            logits.data = logits.data * 2
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            torch.empty(0).data = logits.data

    spawn(rank, 1)
