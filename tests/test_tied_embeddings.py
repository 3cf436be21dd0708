"""The rows that a large tied embedding looks up are added to the head's gradient in place."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import zcore
from zcore._runtime.exchange.reduction import Reduction
from zcore_zoo import spawn

WORDS, WIDTH = 4099, 257


class Tied(nn.Module):
    def __init__(self, lookup=lambda table, tokens: table(tokens), adapted=False, **options):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.body, self.lookup = nn.Embedding(WORDS, WIDTH, **options), nn.Linear(WIDTH, WIDTH), lookup
        self.adapter = nn.Parameter(torch.zeros(WORDS, WIDTH)) if adapted else None

    def forward(self, tokens):
        hidden = self.body(self.lookup(self.table, tokens))
        head = self.table.weight.T
        return hidden, hidden @ (head if self.adapter is None else head + self.adapter.T)


def batch():
    return torch.tensor([[0, 5, 5, WORDS - 1], [7 + dist.get_rank(), 5, 0, 3]])


def once(model):
    model(batch())[1].square().mean().backward()


def twice(model):
    once(model)
    once(model)


def two_forwards(model):
    (model(batch())[1] * model(batch().flip(1))[1]).mean().backward()


def one_graph_twice(model):
    hidden, logits = model(batch())
    logits.square().mean().backward(retain_graph=True)
    hidden.square().mean().backward()


def doubled_by_a_hook(model):
    model.table.weight.register_hook(lambda gradient: 2 * gradient)
    once(model)


def halved_by_a_hook_on_the_node(model):
    def hook(module, tokens, rows):
        rows.grad_fn.register_hook(lambda gradients, _: (gradients[0] / 2,))

    model.table.register_forward_hook(hook)
    once(model)


def after_autograd_grad(model):
    (gradient,) = torch.autograd.grad(model(batch())[1].square().mean(), model.table.weight)
    (model(batch())[1].square().mean() * gradient[5].norm()).backward()


def with_a_penalty(model):
    (gradient,) = torch.autograd.grad(model(batch())[1].square().mean(), model.table.weight, create_graph=True)
    gradient.square().sum().backward()


CASES = {  # the model's options, its passes, and how many lookups' rows are added in place
    "plain": ({}, once, 1),
    "padded": ({"padding_idx": 0}, once, 1),
    "looked up twice": ({"lookup": lambda table, tokens: table(tokens) + table(tokens.flip(0))}, once, 2),
    "micro-batches": ({}, twice, 2),
    "two forwards": ({}, two_forwards, None),
    "the head unused": ({}, one_graph_twice, 1),
    "scaled by frequency": ({"scale_grad_by_freq": True}, once, 0),
    "checkpointed": ({"lookup": lambda table, tokens: checkpoint(table, tokens, use_reentrant=False)}, once, 0),
    "hooked": ({}, doubled_by_a_hook, 0),
    "hooked on the node": ({}, halved_by_a_hook_on_the_node, 0),
    "sharing its gradient's memory": ({"adapted": True}, once, 1),
    "autograd.grad": ({}, after_autograd_grad, None),
    "second order": ({}, with_a_penalty, None),
}


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("stage", [1, 3])
def test_the_gradients_are_plain_pytorchs(stage, monkeypatch):
    def rank():
        engine, taken, hold_rows = zcore.launch(stage=stage, device="cpu"), [], Reduction.hold_rows
        monkeypatch.setattr(Reduction, "hold_rows", lambda *arguments: taken.append(hold_rows(*arguments)))
        for name, (options, passes, in_place) in CASES.items():
            expected, (model, _) = Tied(**options), engine.prepare(Tied(**options))
            taken.clear()
            passes(expected), passes(model)
            assert in_place in (len(taken), None), name
            for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
                dist.all_reduce(theirs.grad)
                assert_close(ours.grad.clone(), theirs.grad / 2, msg=lambda text, name=name: f"{name}: {text}")

    spawn(rank, 2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_low_precision_the_rows_are_scaled_as_the_rest_is(precision):
    def rank():
        engine = zcore.launch(precision=precision, device="cpu")
        model, _ = engine.prepare(Tied())
        expected = Tied().to(model.table.weight.dtype)
        (expected(batch())[1].float().mean() * engine.loss_scale).backward()
        engine.backward(model(batch())[1].float().mean())
        gradient = expected.table.weight.grad
        assert_close((model.table.weight.grad * engine.loss_scale).to(gradient.dtype), gradient)

    spawn(rank, 1)
