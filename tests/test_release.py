"""`engine.release`."""

import gc
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import zcore
from checkpoint_support import OPTIMIZERS
from interrupt_support import Reference, adam, backward
from support import prepared, spawn_on_sim, stack
from zcore import ZcoreError
from zcore_zoo import simdevice, spawn

SETTINGS = [{"stage": 3}, {"stage": 1, "precision": "bf16"}, {"placement": "auto"}, {"offload": "host", "stage": 2}]


def trial(engine, optimizer=OPTIMIZERS["adamw"], width=64):
    """Leaves gradients behind, as a trial that is cut short does."""
    model = nn.Sequential(nn.Linear(8, width), nn.Linear(width, width), nn.Linear(width, 8))
    model, optimizer = engine.prepare(model, optimizer(model.parameters()))
    for number in range(2):
        backward(model, number)
        optimizer.step()
    return model, optimizer


@pytest.mark.sample(4)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_device_gets_all_its_memory_back_while_the_user_still_holds_the_model(settings, optimizer):
    def rank():
        engine, kept = zcore.launch(device="sim", **settings), []
        for _ in range(3):
            kept.append(trial(engine, OPTIMIZERS[optimizer]))
            assert simdevice.used() > 0
            engine.release(kept[-1][0])
            gc.collect()
            assert simdevice.used() == 0

    spawn_on_sim(rank, 2)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("settings", [{}, {"sharding": "tensor"}, {"stage": 1}], ids=str)
def test_the_hosts_memory_does_not_grow_with_the_trials(settings):
    def resident():
        fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        return sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem")) * 1024

    def rank():
        engine, width, kept, sizes = zcore.launch(**settings), 3072, [], []
        for _ in range(5):
            kept.append(trial(engine, width=width))
            engine.release(kept[-1][0])
            sizes.append(resident())
        assert sizes[-1] - sizes[1] < width * width * 4  # the other rank may still hold a buffer of half of that

    spawn(rank, 2)


def test_the_engine_lets_go_of_the_objects():
    def rank():
        engine = zcore.launch()
        references = [weakref.ref(each) for each in trial(engine)]
        engine.release(references[0]())
        gc.collect()
        assert [reference() for reference in references] == [None, None]

    spawn(rank, 2)


@pytest.mark.parametrize("settings", [{"stage": 3}, {"stage": 1}, {"placement": "auto"}], ids=str)
def test_models_from_before_and_after_train_on_and_are_saved(settings, tmp_path):
    def rank():
        engine = zcore.launch(unit_size=0, **settings)
        first, _ = trial(engine)
        early = engine.prepare(model := stack(), adam(model))
        last, _ = trial(engine)
        backward(early[0], 0)
        engine.release(first)
        early[1].step()
        engine.release(last)
        late = engine.prepare(model := stack(), adam(model))
        for (model, optimizer), numbers in ((early, [1]), (late, [0, 1])):
            for number in numbers:
                optimizer.zero_grad()
                backward(model, number)
                optimizer.step()
        engine.save(tmp_path, model=early[0], optimizer=early[1])
        other, model, optimizer = prepared(optimizer=adam)
        other.load(tmp_path, model=model, optimizer=optimizer)
        for each in (early[0], late[0], model):
            assert_close(each.state_dict(), Reference(2).step(0).step(1).model.state_dict())

    spawn(rank, 2)


def test_a_layer_that_another_model_uses_stays():
    def rank():
        engine, model, _ = prepared(unit_size=0)
        other, _ = engine.prepare(nn.Sequential(model[0], nn.Linear(8, 8)))
        engine.release(model)
        backward(other, 0)
        assert_close(other[0].state_dict(), stack()[0].state_dict())

    spawn(rank, 2)


def test_a_submodule_that_was_prepared_on_its_own_stays():
    def rank():
        engine, base = zcore.launch(), stack()
        engine.prepare(base)
        for _ in range(2):
            model, _ = engine.prepare(nn.Sequential(base, nn.Linear(8, 8)))
            backward(model, 0)
            engine.release(model)
        assert_close(base(torch.ones(8)), stack()(torch.ones(8)))

    spawn(rank, 2)


def test_every_use_of_a_released_model_says_so(tmp_path):
    def rank():
        engine = zcore.launch()
        model, optimizer = trial(engine)
        loss = model(torch.ones(8)).sum()
        engine.release(model)
        for use in (
            lambda: model(torch.ones(8)),
            lambda: model[0].weight.sum(),
            lambda: model[0].weight.data.zero_(),
            lambda: setattr(model[0].bias, "data", torch.ones(64)),
            lambda: setattr(model[0].bias, "grad", torch.ones(64)),
            loss.backward,
            model.state_dict,
            optimizer.step,
            lambda: engine.prepare(model),
            lambda: engine.save(tmp_path, model=model),
            lambda: engine.save(tmp_path, optimizer=optimizer),
        ):
            with pytest.raises(ZcoreError, match="has been released"):
                use()
        assert "released" in repr(model[0].weight)
        trial(engine)

    spawn(rank, 2)


def test_a_wrong_model_is_refused_on_every_rank_and_nothing_is_lost():
    def rank(rank):
        engine, model, _ = prepared()
        other, _ = engine.prepare(stack())
        with pytest.raises(ZcoreError, match="takes a model that this engine has prepared"):
            engine.release(stack() if rank else model)
        with pytest.raises(ZcoreError, match="Release the same on every rank"):
            engine.release(other if rank else model)
        assert_close([model.state_dict(), other.state_dict()], [stack().state_dict()] * 2)

    spawn(rank, 2)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_optimizer_whose_state_is_gone_gives_no_empty_state_dict(optimizer):
    def rank():
        with zcore.launch() as engine:
            (model, released), (_, closed) = (trial(engine, OPTIMIZERS[optimizer]) for _ in range(2))
            engine.release(model)
            with pytest.raises(ZcoreError, match="has been released"):
                released.state_dict()
            assert closed.state_dict()["state"]
        with pytest.raises(ZcoreError, match="is closed"):
            closed.state_dict()

    spawn(rank, 2)


def test_an_optimizer_gives_what_state_a_release_leaves_it_and_refuses_only_if_it_has_lost_all():
    def rank():
        with zcore.launch() as engine:
            frozen, kept = (engine.prepare(stack(1).requires_grad_(is_trained))[0] for is_trained in (False, True))
            engine.prepare(model := nn.Sequential(frozen, kept, stack(1)))
            emptied = torch.optim.Adam([*frozen.parameters(), *model[2].parameters()])
            partial, stateless = torch.optim.Adam(model.parameters()), torch.optim.SGD(model.parameters())
            backward(model, 0)
            for optimizer in (emptied, partial, stateless):
                optimizer.step()
            engine.release(model)
            with pytest.raises(ZcoreError, match="has been released"):
                emptied.state_dict()
            assert list(partial.state_dict()["state"]) == [2, 3]
        assert stateless.state_dict() == torch.optim.SGD(stack(3).parameters()).state_dict()

    spawn(rank, 1)
