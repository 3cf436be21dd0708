"""Work on an update that starts in backward, through `OffloadStrategy.anticipate`."""

import gc
import logging
import threading
import time
import weakref

import pytest
import torch
from torch.testing import assert_close

import zcore
from interrupt_support import backward
from support import Evicting, prepared, sgd, stack, train
from zcore_zoo import spawn

SHARDS = 8  # of `stack()`


class Foreseeing(zcore.OffloadStrategy):
    """Notes each gradient that it is shown in backward, and which of those the step finds unchanged."""

    anticipates = True

    def __init__(self, meanwhile=lambda shard: None):
        self.meanwhile, self.seen, self.unchanged = meanwhile, {}, None
        self.shown = threading.Semaphore(0)

    def anticipate(self, optimizer, shards):
        for shard in shards:
            self.meanwhile(shard)
            self.seen[shard.parameter] = shard.version, shard.grad.read() * shard.grad_scale
            self.shown.release()

    def wait(self):
        assert all(self.shown.acquire(timeout=20) for _ in range(SHARDS))

    def update(self, step):
        seen, self.seen = self.seen, {}
        same = [shard for shard in step.shards if seen.get(shard.parameter, [None])[0] == shard.version]
        for shard in same:
            assert_close(seen[shard.parameter][1], shard.grad.read() * shard.grad_scale)
        self.unchanged = {shard.parameter for shard in same}
        step.run(step.shards)


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("settings", [{}, {"stage": 2}, {"topology": {"name": "hybrid", "size": 1}}], ids=str)
def test_from_the_second_step_each_gradient_is_shown_once_and_complete(settings, batches):
    def rank():
        _, model, optimizer = prepared(offload=(offload := Foreseeing()), unit_size=0, **settings)
        for step in range(3):
            for number in range(batches):
                backward(model, batches * step + number)
            if step:
                offload.wait()
            optimizer.step()
            optimizer.zero_grad(set_to_none=bool(step))
            assert len(offload.unchanged) == SHARDS * bool(step)
            assert not offload.shown.acquire(blocking=False)

    spawn(rank, 2, timeout=60)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_dropped_batch_does_not_upset_the_next_guess(set_to_none):
    def rank():
        _, model, optimizer = prepared(offload=(offload := Foreseeing()))
        train(model, optimizer)
        for step in range(3):
            backward(model, step)
            offload.wait()
            if step:
                optimizer.step()
                assert len(offload.unchanged) == SHARDS
            optimizer.zero_grad(set_to_none)

    spawn(rank, 1, timeout=60)


def test_a_version_changes_with_its_own_slots_and_no_others():
    def changes(model, optimizer):
        first, second, state = model[0][0].weight, model[1][0].weight, optimizer.state

        def swap_gradients():
            first.grad, second.grad = second.grad, first.grad

        def swap_states():
            state[first], state[second] = state[second], state[first]

        yield lambda: first.data.add_(1), {"0.0.weight"}
        yield lambda: first.data[0].fill_(1), {"0.0.weight"}
        yield lambda: first.grad.clamp_(-0.001, 0.001), {"0.0.weight"}
        yield lambda: state[second]["momentum_buffer"].add_(1), {"1.0.weight"}
        yield lambda: state[second].update(momentum_buffer=torch.ones(8, 8)), {"1.0.weight"}
        yield swap_gradients, {"0.0.weight", "1.0.weight"}
        yield swap_states, {"0.0.weight", "1.0.weight"}
        yield lambda: backward(model[0], 0), {"0.0.weight", "0.0.bias"}
        yield lambda: first.grad.sum() + first.sum(), set()

    def rank():
        _, model, optimizer = prepared(offload=(offload := Foreseeing()), unit_size=0)
        names = dict(model.named_parameters()).keys()
        train(model, optimizer)
        for change, changed in changes(model, optimizer):
            backward(model, 0)
            offload.wait()
            change()
            optimizer.step()
            assert names - offload.unchanged == changed
            optimizer.zero_grad()
            train(model, optimizer)  # so that the last step had one batch
            while offload.shown.acquire(blocking=False):
                pass

    spawn(rank, 2, timeout=60)


@pytest.mark.parametrize("action", ["a step", "a write", "another batch", "zero_grad", "an eviction", "close"])
def test_what_changes_shards_waits_for_the_unit_at_work_and_drops_the_rest(action):
    def rank():
        began, events = threading.Event(), []

        def slowly(shard):
            began.set()
            time.sleep(0.5)
            events.append(shard.unit)

        offload, placement = Foreseeing(), Evicting()
        engine, model, optimizer = prepared(offload=offload, placement=placement, unit_size=0)
        train(model, optimizer)
        offload.meanwhile = slowly
        backward(model, 0)
        assert began.wait(20)
        {
            "a step": optimizer.step,
            "a write": lambda: model[3][0].weight.data.add_(1),
            "another batch": lambda: backward(model, 1),
            "zero_grad": optimizer.zero_grad,
            "an eviction": lambda: placement.memory.evict(3, "gradients", "host"),
            "close": engine.close,
        }[action]()
        before = list(events)
        time.sleep(0.7)
        assert events == before
        assert 0 < len(events) < SHARDS
        assert len(events) == 2 * len(set(events))

    spawn(rank, 1, timeout=60)


def test_a_write_is_refused_with_a_warning_and_training_goes_on(caplog):
    def rank():
        offload = Foreseeing(lambda shard: shard.weight.write(torch.zeros(shard.numel)))
        _, model, optimizer = prepared(offload=offload)
        train(model, optimizer)
        with caplog.at_level(logging.WARNING, "zcore"):
            backward(model, 0)
            deadline = time.monotonic() + 20
            while not caplog.records and time.monotonic() < deadline:
                time.sleep(0.01)
            optimizer.zero_grad()
            train(model, optimizer, steps=2)
        assert ["cannot be written before the step" in message for message in caplog.messages] == [True]
        train(plain := stack(), sgd(plain), steps=3)
        assert_close(model.state_dict(), plain.state_dict())

    spawn(rank, 2, timeout=60)


def test_an_optimizer_that_was_anticipated_can_be_collected():
    def rank():
        _, model, optimizer = prepared(offload=(offload := Foreseeing()))
        train(model, optimizer)
        backward(model, 0)
        offload.wait()
        optimizer.step()
        gone = weakref.ref(optimizer)
        del optimizer, _
        gc.collect()
        assert gone() is None

    spawn(rank, 1, timeout=60)
