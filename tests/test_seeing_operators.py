"""Which operators an activation strategy and a placement's watcher are shown, and in what form."""

import collections

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import zcore
from support import prepared, sgd, stack, train
from zcore_zoo import spawn

aten = torch.ops.aten


class Watching(zcore.Watcher):
    intercepts = True

    def __init__(self, sees_views=True):
        self.sees_views, self.seen, self.kinds = sees_views, collections.Counter(), set()

    def run(self, op, args, kwargs):
        self.seen[op] += 1
        self.kinds |= {type(each) for each in args if isinstance(each, torch.Tensor)}
        return op(*args, **kwargs)

    def before_step(self):
        return False

    def reserved(self):
        return {}


class Following(zcore.ActivationStrategy):
    def __init__(self, watcher, sees_views=True, way="declines"):
        self.watcher, self.sees_views, self.way = watcher, sees_views, way
        self.seen, self.with_weights = collections.Counter(), collections.Counter()

    def setup(self, memory, stash, watcher):
        self.stash = stash
        return self.watcher

    def follows(self, module, inputs):
        return True

    def run(self, op, args, kwargs):
        self.seen[op] += 1
        self.with_weights[op] += any(self.stash.is_weight(each) for each in args if isinstance(each, torch.Tensor))
        if self.way == "declines":
            return NotImplemented
        return self.stash.run(op, args, kwargs) if self.way == "by the stash" else op(*args, **kwargs)


@pytest.mark.parametrize("way", ["declines", "by the stash", "calls it"])
def test_each_sees_a_product_once_the_strategy_with_its_weights_and_the_watcher_with_their_values(way):
    def rank():
        strategy = Following(watcher := Watching(), way=way)
        _, model, optimizer = prepared(stack(3), activations=strategy)
        train(model, optimizer)
        assert strategy.seen[aten.addmm.default] == strategy.with_weights[aten.addmm.default] == 3
        assert watcher.seen[aten.addmm.default] == 3
        assert watcher.kinds <= {torch.Tensor, torch.nn.Parameter}
        train(plain := stack(3), sgd(plain))
        assert_close(model.state_dict(), plain.state_dict())

    spawn(rank, 1)


@pytest.mark.parametrize("strategy_sees", [True, False])
@pytest.mark.parametrize("watcher_sees", [True, False])
def test_views_are_shown_to_whichever_asks_for_them(strategy_sees, watcher_sees):
    def rank():
        strategy = Following(watcher := Watching(watcher_sees), strategy_sees)
        _, model, _ = prepared(stack(3), activations=strategy)
        output = model(torch.ones(2, 8))
        assert_close(output.permute(1, 0), stack(3)(torch.ones(2, 8)).T)
        assert bool(watcher.seen[aten.permute.default]) == watcher_sees
        assert bool(strategy.seen[aten.permute.default]) == strategy_sees

    spawn(rank, 1)


def test_the_strategies_of_two_engines_both_see_an_operator_on_a_weight():
    def rank():
        strategies = [Following(Watching()), Following(Watching())]
        models = [prepared(stack(1), activations=strategy)[1] for strategy in strategies]
        for model in models:
            model(torch.ones(2, 8))
        for model in models:
            model[0][0].weight.cos()
        assert [strategy.with_weights[aten.cos.default] for strategy in strategies] == [2, 2]

    spawn(rank, 1)


def test_views_that_one_engine_does_without_reach_another_engines_watcher():
    def rank():
        strategies = [Following(Watching(sees_views), sees_views=False) for sees_views in (True, False)]
        models = [prepared(stack(1), activations=strategy)[1] for strategy in strategies]
        for model in models:
            output = model(torch.ones(2, 8))
        output.unsqueeze(0)
        assert [strategy.watcher.seen[aten.unsqueeze.default] for strategy in strategies] == [1, 0]

    spawn(rank, 1)


@pytest.mark.parametrize("intercepts", [True, False])
def test_a_function_that_is_traced_while_a_pass_is_followed_keeps_its_views(intercepts):
    def function(x):
        return x.t().sin()

    def rank():
        watcher = Watching(sees_views=False)
        watcher.intercepts = intercepts
        _, model, _ = prepared(stack(1), activations=Following(watcher, sees_views=False))
        model(torch.ones(2, 8))
        example, other = torch.randn(2, 3, 4)
        assert_close(make_fx(function)(example)(other), function(other))

    spawn(rank, 1)


def test_a_watcher_needs_only_the_members_that_the_first_release_had():
    class Unrelated:
        intercepts = True
        __init__, run, before_step, reserved = Watching.__init__, Watching.run, Watching.before_step, Watching.reserved

        def enter(self, period):
            pass

    def rank():
        del (watcher := Unrelated()).sees_views
        _, model, optimizer = prepared(stack(3), activations=Following(watcher))
        train(model, optimizer)
        assert watcher.seen[aten.addmm.default] == 3 and watcher.seen[aten.t.default]

    spawn(rank, 1)
