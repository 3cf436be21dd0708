"""After Ctrl-C while a model is built or prepared, it trains as in plain PyTorch or says why it cannot."""


import pytest

import zcore
from interrupt_support import STOPPED, Tripwire, adam, backward, interrupt
from support import stack
from zcore import ZcoreError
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
