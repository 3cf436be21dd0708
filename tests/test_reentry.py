"""A call of the engine from a signal's handler or a hook is right or refused, and the last checkpoint stays whole."""

import collections
import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from checkpoint_support import Whole
from interrupt_support import Reference, Tripwire, adam, backward, batch, seeded_lines, state_of
from support import prepared
from zcore import ZcoreError
from zcore_zoo import spawn

MANY = int(os.environ.get("ZCORE_TEST_INTERRUPTS", 1))
REFUSED = "Refused .* in the middle of"


def whole(model):
    return Whole(model.parameters(), lr=0.1, momentum=0.9)


def iteration(engine, model, optimizer, number):
    backward(model, number)
    engine.clip_grad_norm_(model, 1e6)
    optimizer.step()
    optimizer.zero_grad()


def assert_among(actual, allowed, where):
    errors = []
    for expected in allowed:
        try:
            return assert_close(actual, expected)
        except AssertionError as error:
            errors.append(error)
    raise AssertionError(f"{where}: {errors}")


def saved_state(path, make):
    engine, model, optimizer = prepared(optimizer=make)
    with engine:
        engine.load(path, model=model, optimizer=optimizer)
        return copy.deepcopy(state_of(model, optimizer))


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("call", "make"),
    [("save", adam), ("save", whole), ("state_dict", adam), ("forward", adam)],
)
def test_a_handler_sees_the_state_before_or_after_a_step_or_is_refused(tmp_path, call, make):
    """Reads in the step of an optimizer that runs whole are left out. They see half of it, as in plain PyTorch."""

    def rank():
        plain, (engine, model, optimizer) = Reference(optimizer=make), prepared(optimizer=make, unit_size=0)

        def view(model, optimizer):
            if call == "forward":
                with torch.no_grad():
                    return model(batch(7))
            return copy.deepcopy(state_of(model, optimizer))

        def handler():
            try:
                if call == "save":
                    engine.save(tmp_path, model=model, optimizer=optimizer)
                seen.append(None if call == "save" else view(model, optimizer))
            except ZcoreError:
                with pytest.raises(ZcoreError, match=REFUSED):
                    raise

        optimizer.register_step_pre_hook(lambda *_: starts.append(wire.lines))
        starts = []
        for number in range(2):
            view(model, optimizer)  # a state dict adds lines to the next step
            with Tripwire() as wire:
                iteration(engine, model, optimizer, number)
            plain.step(number)
        lines = seeded_lines(wire.lines, 20 * MANY)
        lines += [starts[-1] + line for line in seeded_lines(wire.lines - starts[-1], 20 * MANY)]
        outcomes = collections.Counter()
        for number, line in enumerate(lines, 2):
            engine.save(tmp_path, model=model, optimizer=optimizer)
            seen, before = [], view(plain.model, plain.optimizer)
            with Tripwire(line, handler) as wire:
                iteration(engine, model, optimizer, number)
            after = view(plain.step(number).model, plain.optimizer)
            assert_among(view(model, optimizer), [after], wire.where)
            for each in [saved_state(tmp_path, make)] if call == "save" else seen:
                assert_among(each, [before, after], wire.where)
            outcomes["right" if seen else "refused"] += 1
            if number % 20 == 0:  # so that rounding does not add up
                plain.model.load_state_dict(model.state_dict())
        return outcomes

    assert spawn(rank, 1, timeout=180 * MANY)[0].keys() == {"right", "refused"}


@pytest.mark.slow
def test_a_save_from_a_handler_on_two_ranks_never_hangs_or_tears_the_checkpoint(tmp_path):
    """A scheduler signals all ranks at about the same time, so each is at a line of its own."""

    def trial(rank, lines):
        engine, model, optimizer = prepared(optimizer=adam, unit_size=0, timeout=3)
        iteration(engine, model, optimizer, 0)
        engine.save(tmp_path, model=model, optimizer=optimizer)
        wire = Tripwire(lines[rank], lambda: engine.save(tmp_path, model=model, optimizer=optimizer))
        try:
            with engine, wire:
                iteration(engine, model, optimizer, 1)
        except ZcoreError:
            pass
        dist.barrier()
        plain = Reference(2).step(0)
        before = copy.deepcopy(state_of(plain.model, plain.optimizer))
        assert_among(saved_state(tmp_path, adam), [before, state_of(plain.step(1).model, plain.optimizer)], wire.where)
        return wire.lines

    def rank(rank):
        total = torch.tensor(trial(rank, [None, None]))
        dist.all_reduce(total, dist.ReduceOp.MIN)
        for pair in zip(*(seeded_lines(int(total), 12 * MANY, seed) for seed in (0, 1)), strict=True):
            trial(rank, pair)

    spawn(rank, 2, timeout=180 * MANY)


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_hook"])
def test_a_save_from_a_hook_on_every_rank_is_right(tmp_path, hook):
    def rank():
        engine, model, optimizer = prepared(optimizer=adam, unit_size=0, timeout=20)
        iteration(engine, model, optimizer, 0)
        handle = getattr(model[2], hook)(lambda *_: engine.save(tmp_path, model=model, optimizer=optimizer))
        iteration(engine, model, optimizer, 1)
        handle.remove()
        plain = Reference(2).step(0)
        assert_close(saved_state(tmp_path, adam), state_of(plain.model, plain.optimizer))
        assert_close(state_of(model, optimizer), state_of(plain.step(1).model, plain.optimizer))

    spawn(rank, 2)


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("call", ["save", "load", "release", "close", "step", "prepare"])
def test_an_operation_inside_a_save_is_refused_and_the_save_goes_on(tmp_path, call):
    def rank():
        engine, model, optimizer = prepared(optimizer=adam)
        iteration(engine, model, optimizer, 0)
        calls = {
            "save": lambda: engine.save(tmp_path, model=model),
            "load": lambda: engine.load(tmp_path, model=model),
            "release": lambda: engine.release(model),
            "close": engine.close,
            "step": optimizer.step,
            "prepare": lambda: engine.prepare(torch.nn.Linear(1, 1)),
        }

        class Meddler(torch.optim.lr_scheduler.ConstantLR):
            def state_dict(self):
                with pytest.raises(ZcoreError, match=f"Refused .*{call}.* in the middle of engine.save"):
                    calls[call]()
                return {}

        engine.save(tmp_path, model=model, optimizer=optimizer, meddler=Meddler(optimizer, 1.0))
        plain = Reference(2).step(0)
        assert_close(saved_state(tmp_path, adam), state_of(plain.model, plain.optimizer))

    spawn(rank, 2)


def test_a_save_between_two_writes_of_load_state_dict_is_refused(tmp_path):
    def rank():
        engine, model, _ = prepared()
        model[2].register_load_state_dict_pre_hook(lambda *_: engine.save(tmp_path, model=model))
        with pytest.raises(ZcoreError, match=r"Refused engine\.save in the middle of load_state_dict"):
            model.load_state_dict(model.state_dict())

    spawn(rank, 2)
