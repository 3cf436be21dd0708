"""After Ctrl-C while a model is built or prepared, it trains as in plain PyTorch or says why it cannot."""

import contextlib
import gc

import pytest
import torch
from torch.testing import assert_close

import zcore
from interrupt_support import STOPPED, Tripwire, adam, backward, interrupt
from support import stack
from zcore import ZcoreError
from zcore._runtime.training import initializer
from zcore_zoo import spawn


def stepped(model, optimizer):
    backward(model, 0)
    optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("function", ["swap_contents", "ModuleCalls.hook", "Module.register_forward_pre_hook"])
def test_a_model_that_is_half_prepared_says_so(function):
    def rank():
        with zcore.launch() as engine:
            model = stack(1)
            with pytest.raises(KeyboardInterrupt), Tripwire(2, interrupt, function):
                engine.prepare(model)
            for use in (model.state_dict, lambda: backward(model, 0)):
                with pytest.raises(ZcoreError, match="half prepared"):
                    use()
            with pytest.raises(ZcoreError, match=STOPPED):
                engine.prepare(model)

    spawn(rank, 1)


def test_an_optimizer_that_is_half_prepared_takes_no_step():
    def rank():
        engine, optimizer = zcore.launch(), adam(model := stack(1))
        with pytest.raises(KeyboardInterrupt), Tripwire(1, interrupt, "Optimizer.register_state_dict_post_hook"):
            engine.prepare(model, optimizer)
        with pytest.raises(ZcoreError, match=STOPPED):
            stepped(model, optimizer)

    spawn(rank, 1)


@pytest.mark.parametrize("only", ["Initializer.building", "Writer.commit_draft", "ExitStack.__exit__"])
def test_init_ends_after_an_interrupt_and_keeps_the_last_write(only):
    def build():
        model = stack(1)
        model[0][0].weight.data.mul_(2)
        return model

    def trial(line):
        with zcore.launch() as engine:
            built = []
            with contextlib.suppress(KeyboardInterrupt), Tripwire(line, interrupt, only) as wire, engine.init():
                built.append(build())
            assert type(torch.nn.Linear(2, 2).weight) is torch.nn.Parameter, wire.where
            with engine.init():
                built.append(build())
            for model in built:
                assert initializer.is_early(model[0][0].weight), wire.where
                assert_close(stepped(*engine.prepare(model, adam(model))), expected)
        return wire.lines

    def rank():
        gc.freeze()  # since each tripwire collects
        lines = trial(None)
        for line in range(1, min(lines, 20) + 1):
            trial(line)

    expected = stepped(plain := build(), adam(plain))
    spawn(rank, 1, timeout=60)
