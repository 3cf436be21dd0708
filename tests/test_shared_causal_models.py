"""Each of transformers' causal language models gives the plain result on ranks that share a batch, or is refused."""

import collections
import functools
import warnings

import pytest
import torch

import zcore
from causal_support import KINDS, WORDS, build, transformers
from zcore_zoo import spawn


def loss_and_gradients(model):
    torch.manual_seed(1)
    tokens = torch.randint(4, WORDS, (2, 13))
    mask = (torch.arange(13) < torch.tensor([[13], [9]])).long()
    loss = model(input_ids=tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100)).loss
    loss.backward()
    return loss.detach(), {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def outcome(topology, model, expected):
    with zcore.launch(topology=topology, timeout=20) as engine:
        try:
            actual = loss_and_gradients(engine.prepare(model)[0])
        except zcore.ZcoreError as error:
            if str(error).startswith(f'topology "{topology}"'):
                return "refused"
            raise
    largest = max(each.abs().max().item() for each in expected[1].values())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5 * largest)
    return "right"


def plain(kind):
    """Without dropout, whose masks inside a fused attention kernel are each rank's own."""
    expected = loss_and_gradients(model := build(kind).eval())
    assert expected[0].isfinite()
    model.zero_grad()
    return model, expected


@pytest.mark.slow
def test_they_give_the_plain_result_or_are_refused(request):
    everything = request.config.getoption("--zcore-all")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    outcomes = collections.defaultdict(list)
    for kind in KINDS if everything else ["gpt2", "phi3", "mamba"]:
        try:
            model, expected = spawn(functools.partial(plain, kind), 1)[0]
        except Exception:
            outcomes["do not run in plain PyTorch once they are shrunk"].append(kind)
            continue
        for topology in ("context", "tensor"):
            try:
                outcomes[topology, spawn(functools.partial(outcome, topology, model, expected), 2)[0]].append(kind)
            except Exception as error:
                outcomes["wrong"].append(f"{kind} under {topology}: {str(error)[:300]}")
    print({name: (len(found), found) for name, found in outcomes.items()})
    assert not outcomes["wrong"]
    assert "mamba" in outcomes["context", "refused"] and {"gpt2", "phi3"} <= set(outcomes["context", "right"])
    assert "phi3" in outcomes["tensor", "right"]
