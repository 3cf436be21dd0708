"""transformers' causal language models, shrunk and otherwise unchanged, under a budget that their logits do not fit."""

import collections
import functools
import warnings

import pytest
import torch
from torch.testing import assert_close

import zcore
from causal_support import KINDS, WORDS, build, transformers
from zcore_zoo import model_zoo, spawn

SHAPE = 16, 24
LOGITS = WORDS * SHAPE[0] * SHAPE[1] * 4


def loss_and_gradients(model):
    torch.manual_seed(1)
    tokens = torch.randint(4, WORDS, SHAPE)
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.detach(), {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def within(budget, kind):
    """The result, and the bytes that were tiled. None if it is refused."""
    model = build(kind)
    with zcore.launch(placement="auto", device_memory=budget) as engine:
        try:
            _, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters()))
            result = loss_and_gradients(model)
            optimizer.step()
        except zcore.ZcoreError as error:
            assert "is too small" in str(error)
            return None
        return result, sum(ways.get("tiled", 0) for ways in engine.report()["activations"].values())


def outcome(kind):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    try:
        expected = loss_and_gradients(reference := build(kind))
        assert expected[0].isfinite()
    except Exception:
        return "does not run in plain PyTorch once it is shrunk"
    weights = sum(each.nbytes for each in reference.parameters())
    largest = max(each.abs().max().item() for each in expected[1].values())
    # The first leaves no room for the three copies of the logits that a loss needs, or they would be left alone.
    budgets = weights + 5 * LOGITS // 2, 5 * weights + 2 * LOGITS, 5 * weights + 7 * LOGITS, None
    actual, tiled = next(filter(None, (within(budget, kind) for budget in budgets)))
    assert_close(actual, expected, rtol=1e-4, atol=1e-5 * largest)
    return "tiled" if tiled > LOGITS / 2 else "whole"


@pytest.mark.slow
def test_they_take_the_tiled_loss_and_give_the_plain_result(request):
    everything = request.config.getoption("--zcore-all")
    outcomes = collections.defaultdict(list)
    model_zoo["llama"].preload()
    for kind in KINDS if everything else ["gemma2", "gpt2"]:
        try:
            outcomes[spawn(functools.partial(outcome, kind), 1)[0]].append(kind)
        except Exception as error:
            outcomes["wrong"].append(f"{kind}: {str(error)[:300]}")
    print({name: (len(found), found) for name, found in outcomes.items()})
    assert not outcomes["wrong"]
    assert len(outcomes["tiled"]) >= (140 if everything else 2)
