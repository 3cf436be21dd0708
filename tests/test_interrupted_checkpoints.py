"""After Ctrl-C at any line of a save or a load, the checkpoint is whole, and so is what was loaded."""

import contextlib
import gc
import re

import pytest
import torch
from torch.testing import assert_close

from interrupt_support import (
    MANY,
    STOPPED,
    Reference,
    Tripwire,
    adam,
    backward,
    interrupt,
    interrupted,
    lines_of,
    seeded_lines,
    state_of,
)
from support import prepared, stack
from zcore import ZcoreError
from zcore._builtin.checkpoints import drafts
from zcore._runtime.engine import training_state
from zcore._runtime.optimizer import joint
from zcore_zoo import spawn


@pytest.mark.slow
@pytest.mark.parametrize("call", ["save", "load"])
def test_an_interrupted_save_or_load_leaves_the_checkpoint_whole(tmp_path, call):
    def job(steps):
        engine, model, optimizer = prepared(stack(), adam)
        for number in range(steps):
            backward(model, number)
            optimizer.step()
            optimizer.zero_grad()
        return engine, {"model": model, "optimizer": optimizer}

    def is_among(objects, allowed):
        state = state_of(**objects)
        return any(all(torch.equal(state[0][key], value) for key, value in each.items()) for each in allowed)

    def rank():
        allowed = [job(steps)[1]["model"].state_dict() for steps in (1, 2)]

        def trial(line):
            engine, objects = job(1)
            engine.save(tmp_path / "run", **objects)
            engine, objects = job(2)
            work = lambda: getattr(engine, call)(tmp_path / "run", **objects)  # noqa: E731
            if line is None:
                return lines_of(work)
            where = interrupted(line, work)
            try:
                assert is_among(objects, allowed), where
            except ZcoreError:
                with pytest.raises(ZcoreError, match=STOPPED):
                    raise
            engine, objects = job(0)
            engine.load(tmp_path / "run", **objects)
            assert is_among(objects, allowed), where
            return None

        for line in seeded_lines(trial(None), 20 * MANY):
            trial(line)

    spawn(rank, 1, timeout=180 * MANY)


@pytest.mark.slow
def test_a_save_can_be_repeated_after_an_interrupt_while_its_folder_is_locked_or_unlocked(tmp_path):
    def rank():
        def trial(line):
            engine, model, _ = prepared(stack(1))
            with engine:
                caught = None
                try:
                    with Tripwire(line, interrupt, only=drafts.__file__) as wire:
                        engine.save(tmp_path, model=model)
                except KeyboardInterrupt as error:
                    caught = error  # a notebook keeps the last error, and with it every frame
                assert (caught is None) == (wire.where is None)
            engine, model, _ = prepared(stack(1))
            with engine:
                engine.save(tmp_path, model=model)
                engine.load(tmp_path, model=model)
                assert_close(model.state_dict(), stack(1).state_dict())
            return wire.lines

        trial(None)
        gc.freeze()  # since each tripwire collects
        for line in range(1, trial(None) + 1):
            trial(line)

    spawn(rank, 1)


@pytest.mark.slow
@pytest.mark.parametrize("module", [training_state, joint], ids=["as the shards begin to change", "in the optimizer"])
def test_an_interrupted_load_is_whole_or_undone_or_stops_the_engine(tmp_path, module):
    def job(steps):
        engine, model, optimizer = prepared(optimizer=adam)
        for number in range(steps):
            backward(model, number)
            optimizer.step()
            optimizer.zero_grad()
        return engine, {"model": model, "optimizer": optimizer}

    def trial(line):
        engine, objects = job(2)
        progress = {"steps": 2}
        with engine:
            with contextlib.suppress(KeyboardInterrupt), Tripwire(line, interrupt, only=module.__file__) as wire:
                engine.load(tmp_path, **objects, progress=progress)
            plain = Reference().step(0) if progress["steps"] == 1 else Reference().step(0).step(1)
            try:
                state = state_of(**objects)
                assert_close(state, state_of(plain.model, plain.optimizer), msg=lambda text: f"{wire.where}: {text}")
            except ZcoreError as error:
                assert re.search(STOPPED, str(error))
        return wire.lines

    def rank():
        engine, objects = job(1)
        engine.save(tmp_path, **objects, progress={"steps": 1})
        gc.freeze()  # since each tripwire collects
        for line in range(1, trial(None) + 1):
            trial(line)

    spawn(rank, 1)


def test_load_weights_puts_the_buffers_back_if_it_is_interrupted_before_the_shards_change(tmp_path):
    def normalized(value):
        model = torch.nn.BatchNorm1d(8)
        for tensor in model.state_dict().values():
            tensor.fill_(value)
        return model

    def rank():
        engine, model, _ = prepared(normalized(1))
        engine.save(tmp_path, model=normalized(2))
        with pytest.raises(KeyboardInterrupt), Tripwire(1, interrupt, "EngineState.overwrite"):
            engine.load_weights(model, tmp_path)
        assert_close(model.state_dict(), normalized(1).state_dict())

    spawn(rank, 1)
