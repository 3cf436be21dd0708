"""Every optimizer of torch.optim, its state, and its life around `prepare`."""

import copy
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.testing import assert_close

import zcore
from support import prepared, sgd, stack, train
from zcore_zoo import compare, live_bytes, spawn

DECAY = {"weight_decay": 0.1}
SMOOTH = {"lr": 0.01, "eps": 1e-3}
OPTIONS = {
    "Adadelta": [{}, {"foreach": True, "maximize": True, **DECAY}],
    "Adafactor": [{}, {"foreach": True, "maximize": True, "d": 2.0, **DECAY}],
    "Adagrad": [{"initial_accumulator_value": 0.1, "lr_decay": 0.1}, {"fused": True, **SMOOTH}],
    "Adam": [{"amsgrad": True, **SMOOTH, **DECAY}, {"foreach": True, **SMOOTH}, {"fused": True, **SMOOTH}],
    "AdamW": [{"maximize": True, **SMOOTH}, {"fused": True, "eps": 1e-3, "lr": torch.tensor(0.01)}],
    "Adamax": [SMOOTH, {"foreach": True, **SMOOTH, **DECAY}],
    "ASGD": [{"t0": 1}, {"foreach": True, **DECAY}],
    "LBFGS": [],  # it needs a closure: see the zoo's line_search
    "Muon": [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}],
    "NAdam": [SMOOTH, {"decoupled_weight_decay": True, "foreach": True, **SMOOTH, **DECAY}],
    "RAdam": [SMOOTH, {"foreach": True, "betas": (0.5, 0.9), **SMOOTH, **DECAY}],
    "RMSprop": [SMOOTH, {"centered": True, "momentum": 0.5, "foreach": True, **SMOOTH}],
    "Rprop": [{}, {"foreach": True, "etas": (0.3, 1.5)}],
    "SGD": [{"lr": 0.1}, {"momentum": 0.9, "dampening": 0.3, "fused": True}, {"momentum": 0.9, "nesterov": True}],
    "SparseAdam": [],  # refused: see test_refusals.py
}


def make(name, options, parameters):
    return getattr(optim, name)([p for p in parameters if p.dim() == 2 or name != "Muon"], **options)


def test_the_table_has_every_optimizer_of_torch():
    classes = {name for name, value in vars(optim).items() if isinstance(value, type)}
    assert classes - {"Optimizer"} == OPTIONS.keys()


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("name", [name for name, options in OPTIONS.items() if options])
def test_it_gives_the_plain_result(name):
    def rank():
        for options, stage in zip(OPTIONS[name], (3, 1, 2), strict=False):
            compare("custom_simple_net", optimizer=functools.partial(make, name, options), stage=stage)

    spawn(rank, 3)


@pytest.mark.sample(4)
@pytest.mark.parametrize("name", [name for name, options in OPTIONS.items() if options])
def test_its_state_goes_to_plain_pytorch_and_back(name):
    def build(model):
        return make(name, OPTIONS[name][0], model.parameters())

    def model():
        net = stack()
        net.register_parameter("scalar", nn.Parameter(torch.tensor(1.5)))
        net.register_forward_hook(lambda module, args, output: output * module.scalar)
        return net

    def rank(rank):
        reference = model()
        plain = build(reference)
        _, sharded, optimizer = prepared(model(), build)
        for pair in ((reference, plain), (sharded, optimizer)):
            train(*pair, steps=2)
        if rank == 1:  # one rank alone may ask
            state = optimizer.state_dict()
            assert_close(state["state"], plain.state_dict()["state"])
            assert state["param_groups"] == plain.state_dict()["param_groups"]
        dist.barrier()
        _, resumed, optimizer = prepared(copy.deepcopy(reference), build)
        optimizer.load_state_dict(plain.state_dict())
        for pair in ((resumed, optimizer), (reference, plain)):
            train(*pair, steps=2)
        assert_close(resumed.state_dict(), reference.state_dict())

    spawn(rank, 2)


def test_state_from_before_prepare_is_kept():
    def rank():
        reference, model = stack(), stack()
        plain, optimizer = sgd(reference), sgd(model)
        train(model, optimizer)
        zcore.launch().prepare(model, optimizer)
        train(model, optimizer)
        train(reference, plain, steps=2)
        assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 2)


def test_loaded_state_stays_in_fp32_under_mixed_precision():
    def rank():
        reference = stack()
        train(reference, plain := optim.Adam(reference.parameters()))
        _, _, optimizer = prepared(optimizer=lambda model: optim.Adam(model.parameters()), precision="bf16")
        optimizer.load_state_dict(plain.state_dict())
        assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"], rtol=0, atol=0)

    spawn(rank, 2)


class Lion(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
            p.data = p.data - 0.01 * momentum.lerp(p.grad, 0.1).tanh()
            momentum.lerp_(p.grad, 0.01)


def declared(update):
    def build(model):
        optimizer = Lion(model.parameters())
        optimizer.zcore_update = update
        return optimizer

    return build


@pytest.mark.parametrize(
    ("build", "share"),
    [
        (declared("elementwise"), 0.5),
        (declared("per_tensor"), 0.5),
        (declared("whole"), 1),
        (lambda model: optim.Muon(model.parameters()), 0.5),
    ],
    ids=["elementwise", "per_tensor", "whole", "Muon"],
)
def test_state_is_divided_unless_the_optimizer_looks_across_tensors(build, share):
    def rank():
        reference, model = (nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8))) for _ in range(2))
        model.load_state_dict(reference.state_dict())
        train(reference, build(reference), width=64, ranks=[0])
        _, model, optimizer = prepared(model, build)
        model(torch.linspace(-1, 1, 128).view(2, 64)).square().mean().backward()
        assert model[0].weight.grad is not None
        before = live_bytes()
        optimizer.step()
        model(torch.ones(64)).sum().backward(inputs=[model[0].weight])  # lets go of what the step replaced
        assert live_bytes() - before == pytest.approx(share * 8 * 64 * 64 * 4, abs=64 * 64 * 4)
        assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 2)


def test_an_unknown_optimizer_warns_that_its_state_is_whole():
    def rank():
        with pytest.warns(UserWarning, match="Lion .* not divided"):
            prepared(optimizer=lambda model: Lion(model.parameters()))

    spawn(rank, 1)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_scheduler_works_whenever_it_is_made(when):
    def rank():
        warnings.simplefilter("error")
        engine, rates = zcore.launch(offload="host"), []
        model = stack()
        optimizer = optim.AdamW(model.parameters(), lr=1.0)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5) if when == "before" else None
        assert engine.prepare(model, optimizer) == (model, optimizer)
        scheduler = scheduler or optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_pre_hook(lambda own, args, kwargs: rates.append(own.param_groups[0]["lr"]))
        for _ in range(3):
            train(model, optimizer)
            scheduler.step()
        assert rates == [1.0, 0.5, 0.25]
        assert type(optimizer) is optim.AdamW

    spawn(rank, 1)


def test_each_parameter_may_step_inside_backward():
    def run(model):
        optimizers = {p: optim.Adam([p], **SMOOTH) for p in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(lambda p: (optimizers[p].step(), optimizers[p].zero_grad())[1])
        for _ in range(3):
            model(torch.ones(2, 8)).square().mean().backward()
        return model.state_dict()

    spawn(lambda: assert_close(run(zcore.launch().prepare(stack())[0]), run(stack())), 2)


@pytest.mark.parametrize("fused", [False, True])
def test_torchs_own_grad_scaler_works(fused):
    def run(model):
        optimizer, scaler = optim.AdamW(model.parameters(), fused=fused, **SMOOTH), torch.amp.GradScaler("cpu")
        for factor in (1, 1, float("inf"), 1):
            scaler.scale(model(torch.ones(2, 8)).square().mean() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return model.state_dict(), scaler.get_scale()

    spawn(lambda: assert_close(run(zcore.launch().prepare(stack())[0]), run(stack())), 2)


@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 0)], ids=["freezing", "unfreezing"])
def test_state_that_one_rank_keeps_may_be_carried_into_a_new_optimizer(first, second):
    def run(model):
        train(model, old := optim.Adafactor(model[first:].parameters(), 0.1), steps=2)
        model.zero_grad()
        new = optim.Adafactor(model[second:].parameters(), 0.1)
        new.state.update({each: old.state[each] for each in model[second:].parameters() if each in old.state})
        train(model, new, steps=2)
        return model.state_dict()

    spawn(lambda: assert_close(run(zcore.launch().prepare(stack())[0]), run(stack())), 2)


def test_optimizers_of_one_layer_each_spread_their_state_over_the_ranks():
    def rank():
        model, _ = zcore.launch(unit_size=0).prepare(stack())
        optimizers = [optim.Adafactor([layer[0].weight]) for layer in model]
        model(torch.ones(2, 8)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
        return sum(len(optimizer.state) for optimizer in optimizers)

    assert spawn(rank, 2) == [2, 2]


def test_one_optimizer_may_span_two_models():
    def rank():
        engine, reference, model = zcore.launch(), stack(), stack()
        optimizer = sgd(model)
        for part in (model[:2], model[2:]):
            engine.prepare(part, optimizer)
        train(model, optimizer, steps=2)
        train(reference, sgd(reference), steps=2)
        assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 2)
