"""After Ctrl-C at any line, training goes on rightly or the engine says that it has stopped."""

import collections
import contextlib
import copy
import gc
import random
import re
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from checkpoint_support import Whole
from interrupt_support import (
    MANY,
    STOPPED,
    Reference,
    Tripwire,
    adam,
    backward,
    batch,
    gradients_of,
    interrupt,
    interrupted,
    lines_of,
    seeded_lines,
    state_of,
)
from support import prepared, spawn_on_sim, stack
from zcore import ZcoreError
from zcore._torch.frames import place_of
from zcore_zoo import spawn

SETTINGS = [
    {"stage": 3, "unit_size": 0},
    {"stage": 2, "sharding": "tensor"},
    {"stage": 1, "offload": "host"},
    {"placement": "auto"},
    {"placement": "host", "unit_size": 0},
    {"placement": "host", "device": "sim"},
    {"precision": "bf16-mixed", "unit_size": 0},
]


def label(settings):
    return "-".join(map(str, settings.values()))


@pytest.mark.parametrize("fails", [False, True])
def test_the_tripwire_like_a_signal_never_skips_the_release_of_a_lock(fails):
    lock = threading.Lock()

    def work():
        with contextlib.suppress(ZeroDivisionError), lock:
            divisor = 0 if fails else 1
            try:
                return 1 / divisor
            finally:
                del divisor

    def rank():
        gc.freeze()  # since each tripwire collects
        for line in range(1, lines_of(work) + 1):
            where = interrupted(line, work)
            assert not lock.locked(), where

    spawn(rank, 1)


@pytest.mark.slow
@pytest.mark.sample(3)
@pytest.mark.parametrize("settings", SETTINGS, ids=label)
def test_a_lone_rank_goes_on_after_an_interrupt_in_a_pass(settings):
    def rank():
        plain = Reference(autocast="precision" in settings)
        _, model, optimizer = prepared(optimizer=adam, **settings)
        for _ in range(2):
            total = lines_of(lambda: backward(model, 0))
        for number, line in enumerate(seeded_lines(total, 120 * MANY)):
            where = interrupted(line, lambda: backward(model, 1000))
            assert not torch.is_autocast_enabled("cpu"), where
            model.zero_grad(set_to_none=bool(number % 3))
            backward(model, number)
            assert_close(gradients_of(model), plain.gradients(number), msg=lambda text, at=where: f"{at}: {text}")
            if number % 10 == 0 and "precision" not in settings:
                optimizer.step()
                plain.optimizer.step()
            optimizer.zero_grad()
        assert_close(model.state_dict(), plain.model.state_dict())

    (spawn_on_sim if "device" in settings else spawn)(rank, 1, timeout=180 * MANY)


def test_a_lone_rank_goes_on_after_an_interrupt_as_the_first_period_of_the_measuring_step_opens():
    def rank():
        expected = Reference().gradients(0)
        for line in range(1, 9):
            engine, model, _ = prepared(placement="auto")
            with engine:
                with pytest.raises(KeyboardInterrupt), Tripwire(line, interrupt, "MemStatsCollector._rebase"):
                    backward(model, 1)
                model.zero_grad()
                backward(model, 0)
                assert_close(gradients_of(model), expected)

    spawn(rank, 1)


@pytest.mark.slow
def test_a_lone_rank_goes_on_after_real_signals():
    def rank():
        plain, (_, model, _) = Reference(), prepared(unit_size=0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        backward(model, 0)
        start, chance = time.perf_counter(), random.Random(0)
        backward(model, 0)
        duration = time.perf_counter() - start
        for number in range(200 * MANY):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, duration))
                backward(model, 1000)
                for _ in range(1000):
                    time.sleep(0.01)
            model.zero_grad()
            backward(model, number)
            assert_close(gradients_of(model), plain.gradients(number))
            model.zero_grad()

    spawn(rank, 1, timeout=180 * MANY)


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
def test_after_an_interrupt_in_the_users_own_code_a_submodules_call_is_a_pass_of_its_own(precision):
    def rank():
        _, model, _ = prepared(precision=precision, unit_size=0)
        hook = model[2].register_forward_pre_hook(lambda *_: interrupt())
        with pytest.raises(KeyboardInterrupt):
            backward(model, 0)
        hook.remove()
        assert_close(model[1](batch(0)), stack()[1].bfloat16()(batch(0).bfloat16()), rtol=0, atol=0)

    spawn(rank, 1)


def test_an_interrupt_or_a_handler_in_the_search_for_the_users_line_leaves_no_lock_held_and_the_collector_on():
    def search():
        return place_of(threading.current_thread())

    def rank():
        gc.freeze()  # since each tripwire collects
        thresholds = gc.get_threshold()
        for line in range(1, lines_of(search) + 1):
            where = interrupted(line, search)
            with Tripwire(line, search):
                search()
            assert gc.get_threshold() == thresholds, where
            with ThreadPoolExecutor(1) as other:
                assert other.submit(place_of, threading.current_thread()).result()

    spawn(rank, 1, timeout=20)


@pytest.mark.parametrize("fails", [False, True])
def test_another_thread_can_read_after_an_interrupt_at_the_end_of_a_backward(fails):
    def rank():
        expected, (_, model, _) = stack()[0][0].bias + 0, prepared(stack(1), unit_size=0)

        def work():
            inputs = batch(0).requires_grad_()
            inputs.register_hook(lambda _: 1 / 0 if fails else None)
            with contextlib.suppress(ZeroDivisionError):
                model(inputs).sum().backward()

        gc.freeze()  # since each tripwire collects
        for _ in range(2):
            model.zero_grad()
            total = lines_of(work)
        for line in range(total - 100, total + 1):
            model.zero_grad()
            where, seen = interrupted(line, work), []
            other = threading.Thread(target=lambda seen=seen: seen.append(model[0][0].bias + 0), daemon=True)
            other.start()
            other.join(20)
            assert_close(seen, [expected], msg=lambda text, at=where: f"{at}: {text}")

    spawn(rank, 1)


def test_an_interrupt_in_a_finalizer_is_not_lost():
    def rank():
        prepared()
        with pytest.raises(KeyboardInterrupt):
            weakref.finalize(torch.ones(1), interrupt)
            time.sleep(0)

    spawn(rank, 1)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("earlier", ["read", "unread", "zeroed"])
def test_gradients_of_earlier_batches_are_kept_or_refused_after_an_interrupted_read(earlier):
    def rank():
        plain, (_, model, optimizer) = Reference(), prepared(stage=1)
        expected = [a + b for a, b in zip(plain.gradients(0), plain.gradients(1), strict=True)]

        def accumulate():
            optimizer.zero_grad(set_to_none=earlier != "zeroed")
            backward(model, 0)
            if earlier == "read":
                gradients_of(model)
            backward(model, 1)

        for _ in range(2):
            accumulate()
        for line in seeded_lines(lines_of(lambda: gradients_of(model)), 100 * MANY):
            accumulate()
            where = interrupted(line, lambda: gradients_of(model))
            try:
                assert_close(gradients_of(model), expected, msg=lambda text, at=where: f"{at}: {text}")
            except ZcoreError as error:
                assert "Call zero_grad()" in str(error)

    spawn(rank, 1, timeout=180 * MANY)


OPTIMIZERS = {
    "elementwise": (adam, {}),
    "offloaded": (adam, {"offload": "host", "stage": 2}),
    "per tensor": (lambda model: torch.optim.Adafactor(model.parameters()), {}),
    "whole": (lambda model: Whole(model.parameters(), lr=0.1, momentum=0.9), {}),
}


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_interrupted_step_is_whole_or_not_taken_or_stops_the_engine(kind):
    make, settings = OPTIMIZERS[kind]

    def trial(line):
        engine, model, optimizer = prepared(optimizer=make, **settings)
        backward(model, 0)
        optimizer.step()
        optimizer.zero_grad()
        backward(model, 1)
        if line is None:
            return lines_of(optimizer.step)
        where, possible = interrupted(line, optimizer.step), []
        try:
            optimizer.zero_grad()
            backward(model, 2)
            optimizer.step()
            state = copy.deepcopy(state_of(model, optimizer))
        except ZcoreError as error:
            error.add_note(str(where))
            with pytest.raises(ZcoreError, match=STOPPED):
                raise
            return "stopped"
        finally:
            engine.close()
        for steps in ([0, 1, 2], [0, 2]):
            plain = Reference(optimizer=make)
            for number in steps:
                plain.step(number)
            try:
                assert_close(state, state_of(plain.model, plain.optimizer))
                return "went on"
            except AssertionError as error:
                possible.append(error)
        raise AssertionError(f"{where}: {possible}")

    def rank():
        return collections.Counter(map(trial, seeded_lines(trial(None), 40 * MANY)))

    assert spawn(rank, 1, timeout=180 * MANY)[0].keys() == {"stopped", "went on"}


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("stage", [3, 1])
def test_two_ranks_both_go_on_rightly_or_both_say_that_they_have_stopped(stage):
    def step_anew(model, optimizer):
        optimizer.zero_grad()
        backward(model, 2)
        optimizer.step()

    def trial(rank, line):
        engine, model, optimizer = prepared(optimizer=adam, stage=stage, unit_size=0, timeout=20)
        backward(model, 0)
        optimizer.zero_grad()
        if line is None:
            total = torch.tensor(lines_of(lambda: backward(model, 1)))
            dist.broadcast(total, 0)
            return int(total)
        try:
            where = interrupted(line if rank == line % 2 else None, lambda: backward(model, 1))
            try:
                step_anew(model, optimizer)
            except ZcoreError as error:  # one rank made no backward, so the other cleared gradients alone
                if "which gradients there are" not in str(error):
                    raise
                step_anew(model, optimizer)
            state = model.state_dict()
        except ZcoreError as error:
            assert re.search("KeyboardInterrupt|has died", str(error))  # the other may have closed already
            return "stopped"
        finally:
            engine.close()
        assert_close(state, Reference(2).step(2).model.state_dict(), msg=lambda text: f"{where}: {text}")
        return "went on"

    def rank(rank):
        return [trial(rank, line) for line in seeded_lines(trial(rank, None), 25 * MANY)]

    first, second = spawn(rank, 2, timeout=180 * MANY)
    assert first == second


def test_an_interrupt_at_either_end_of_a_transfer_is_given_as_the_reason_why_two_ranks_have_stopped():
    def rank(rank):
        for line in range(1, 6):
            engine, model, optimizer = prepared(unit_size=0, timeout=20)
            with pytest.raises(ZcoreError, match=r"KeyboardInterrupt|has died"), contextlib.closing(engine):
                with (
                    contextlib.suppress(KeyboardInterrupt),
                    Tripwire(None if rank else line, interrupt, "Pass._working"),
                ):
                    backward(model, 0)
                backward(model, 1)
                optimizer.step()

    spawn(rank, 2)


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(("fault", "ranks"), [(interrupt, [1]), (run_out_of_memory, [1]), (run_out_of_memory, [0, 1])])
def test_no_rank_reads_the_shards_of_two_steps_after_a_fault_between_the_meeting_and_the_update(fault, ranks):
    def rank(rank):
        _, model, optimizer = prepared(optimizer=adam, timeout=20)
        backward(model, 0)
        before = model.state_dict()
        wire = Tripwire(1 if rank in ranks else None, fault, "ShardEditor.keep_for_a_save")
        with contextlib.suppress(KeyboardInterrupt, torch.OutOfMemoryError, ZcoreError), wire:
            optimizer.step()
        dist.barrier()
        if len(ranks) == 2:
            assert_close(model.state_dict(), before, rtol=0, atol=0)
        else:
            with pytest.raises(ZcoreError, match="half-applied"):
                model.state_dict()
        dist.barrier()

    spawn(rank, 2)
