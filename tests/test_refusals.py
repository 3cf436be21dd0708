"""What cannot be right is refused by name, on every rank, and nothing is lost."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import zcore
from support import prepared, sgd, stack, train
from zcore import ZcoreError
from zcore_zoo import spawn

X = torch.ones(8)


def first(model):
    return model[0][0].weight


def write_through_a_pointer(model):
    torch.from_dlpack(first(model).detach()).zero_()
    model(X)


def alias_from_a_plain_tensor(model):
    torch.ones(8, 8).data = first(model).data


def differentiate_the_gradient(model):
    model(X).square().sum().backward(create_graph=True)


AFTER_PREPARE = {
    "a random write": (lambda m, rank: first(m).data.add_(torch.full((8,), rank)), "a write to 0.0.weight: .* rank 1"),
    "a scalar that differs": (lambda m, rank: first(m).data.mul_(1 + rank), "disagree at a write to 0.0.weight"),
    "another target": (lambda m, rank: m[rank][0].bias.data.zero_(), "rank 1 waits for a write to 1.0.bias"),
    "data that differs": (lambda m, rank: setattr(first(m), "data", torch.eye(8) * rank), "0.0.weight.data: .* differ"),
    "a local gradient": (lambda m, rank: setattr(first(m), "grad", torch.eye(8) * rank), "0.0.weight.grad: .* differ"),
    "a cast": (lambda m, rank: m.double(), "0.0.weight cannot become torch.float64"),
    "a transpose in place": (lambda m, rank: torch.no_grad()(first(m).t_)(), r"t_\(\) cannot change"),
    "a resize": (lambda m, rank: first(m).data.resize_(3), r"resize_\(\) cannot change"),
    "shared memory": (lambda m, rank: m.share_memory(), "share_memory_"),
    "assign": (lambda m, rank: m.load_state_dict(stack().state_dict(), assign=True), "assign=True"),
    "a raw write": (lambda m, rank: write_through_a_pointer(m), "0.0.weight was changed through its raw pointer"),
    "an alias": (lambda m, rank: alias_from_a_plain_tensor(m), "cannot become an alias"),
    "create_graph": (lambda m, rank: differentiate_the_gradient(m), r"torch\.autograd\.grad"),
    "a second engine": (lambda m, rank: zcore.launch().prepare(m), "belongs to another engine"),
}


@pytest.mark.slow(keep=5)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", AFTER_PREPARE)
def test_after_prepare(name):
    action, message = AFTER_PREPARE[name]

    def rank(rank):
        reference, (_, model, optimizer) = stack(), prepared()
        with pytest.raises(ZcoreError, match=message):
            action(model, rank)
        optimizer.zero_grad()
        train(model, optimizer)
        train(reference, sgd(reference))
        assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 2)


class Exotic(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


def overlapping():
    model = stack()
    model[1][0].bias.data = first(model).data[2]
    return model, None


def with_optimizer(cls, update=None, **options):
    model = stack()
    optimizer = cls(list(model.parameters()), **options)
    optimizer.zcore_update = update
    return model, optimizer


AT_PREPARE = {
    "lazy": (lambda: (nn.LazyLinear(3), None), "weight is lazy"),
    "sparse": (lambda: (nn.ParameterList([torch.eye(2).to_sparse()]), None), "not a dense tensor"),
    "subclass": (lambda: (nn.ParameterList([Exotic(torch.eye(2))]), None), "is a Exotic"),
    "overlap": (overlapping, "0.0.weight and 1.0.bias share memory"),
    "swapped": (lambda: with_optimizer(torch.optim.SGD)[::-1], "takes a torch.nn.Module first"),
    "SparseAdam": (lambda: with_optimizer(torch.optim.SparseAdam), "SparseAdam needs sparse gradients"),
    "differentiable": (lambda: with_optimizer(torch.optim.SGD, differentiable=True), "differentiable=True"),
    "declaration": (lambda: with_optimizer(torch.optim.SGD, "sharded"), "zcore_update='sharded'"),
}


@pytest.mark.parametrize("name", AT_PREPARE)
def test_at_prepare_even_if_only_one_rank_is_at_fault(name):
    build, message = AT_PREPARE[name]

    def rank(rank):
        engine = zcore.launch()
        with pytest.raises(ZcoreError, match=message):
            engine.prepare(*(build() if rank else (stack(), None)))
        engine.prepare(stack())

    spawn(rank, 2)


def test_a_new_layer_is_refused_until_the_model_is_prepared_again():
    def rank():
        reference, (engine, model, _) = stack(), prepared()
        for each in (reference, model):
            torch.manual_seed(1)
            each[3][0] = nn.Linear(8, 2)
        with pytest.raises(ZcoreError, match=r"3\.0\.\w+ was added or replaced after prepare"):
            model(X)
        train(*engine.prepare(model, sgd(model)), steps=2)
        train(reference, sgd(reference), steps=2)
        assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 2)


def test_a_parameter_outside_any_prepared_model_is_refused_at_the_step():
    def rank():
        temperature = nn.Parameter(torch.ones(1))
        _, model, optimizer = prepared(optimizer=lambda model: torch.optim.SGD([*model.parameters(), temperature]))
        (model(X) * temperature).sum().backward()
        with pytest.raises(ZcoreError, match=r"shape \[1\] that this engine has not prepared"):
            optimizer.step()

    spawn(rank, 2)


@pytest.mark.parametrize(("mistake", "message"), [("lr", "on lr of group 0"), ("zero_grad", "which gradients")])
def test_a_step_that_differs_between_ranks_is_refused(mistake, message):
    def rank(rank):
        _, model, optimizer = prepared()
        model(X).sum().backward()
        if rank and mistake == "lr":
            optimizer.param_groups[0]["lr"] = torch.tensor(0.5)
        if rank and mistake == "zero_grad":
            optimizer.zero_grad()
        with pytest.raises(ZcoreError, match=message):
            optimizer.step()
        assert_close(model.state_dict(), stack().state_dict())

    spawn(rank, 2)


def test_rates_are_compared_by_value_whatever_their_types():
    def rank(rank):
        plain, (_, model, optimizer) = stack(), prepared()
        reference = sgd(plain)
        for rates in [(0, 0.0), (np.float64(0.1), 0.1), (torch.tensor(0.5), np.float32(0.5))]:
            optimizer.param_groups[0]["lr"], reference.param_groups[0]["lr"] = rates[rank], float(rates[0])
            train(model, optimizer)
            train(plain, reference)
        assert_close(model.state_dict(), plain.state_dict())
        optimizer.param_groups[0]["lr"] = np.float32(0.5 + rank)
        with pytest.raises(ZcoreError, match="on lr of group 0"):
            train(model, optimizer)

    spawn(rank, 2)


def test_optimizer_state_of_another_model_is_refused():
    def rank():
        other = stack(width=4)
        train(other, plain := sgd(other), width=4)
        _, model, optimizer = prepared()
        train(model, optimizer)
        before = optimizer.state_dict()["state"]
        with pytest.raises(ZcoreError, match=r'"momentum_buffer" of 0.0.weight has shape \[4, 4\]'):
            optimizer.load_state_dict(plain.state_dict())
        assert_close(optimizer.state_dict()["state"], before)

    spawn(rank, 2)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_closed_engine_says_so(stage):
    def rank():
        engine, model, optimizer = prepared(stage=stage)
        engine.close()
        assert "closed engine" in repr(first(model))
        for use in (lambda: model(X), model.state_dict, optimizer.step, lambda: engine.prepare(stack())):
            with pytest.raises(ZcoreError, match="engine is closed"):
                use()

    spawn(rank, 2)


def test_a_graph_from_before_prepare_is_refused_by_name():
    def rank():
        model = stack()
        loss = model(torch.ones(2, 8)).sum()
        prepared(model)
        with pytest.raises(ZcoreError, match="built before prepare"):
            loss.backward()

    spawn(rank, 2)


def test_a_hook_that_prepare_would_lose_is_refused_by_name():
    def rank():
        model = stack()
        node = torch.autograd.graph.get_gradient_edge(model[1][0].bias).node
        handle = node.register_prehook(lambda gradients: None)
        with pytest.raises(ZcoreError, match=r"1.0.bias has a hook on its AccumulateGrad node"):
            prepared(model)
        handle.remove()
        prepared(model)

    spawn(rank, 2)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_a_copy_of_a_prepared_model_can_be_scripted():
    def rank():
        _, model, _ = prepared()
        for plain in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert_close(torch.jit.script(plain)(torch.ones(8)), stack()(torch.ones(8)))

    spawn(rank, 2)
