"""`engine.start_save` holds the step at which it was called, whatever training does next."""

import contextlib
import gc
import os
import resource
import signal
import sys
import threading

import pytest
import torch
from torch.testing import assert_close

import zcore
from checkpoint_support import Job
from interrupt_support import Tripwire, interrupt
from support import prepared, run, spawn_on_strict_sim, stack, train
from zcore import ZcoreError
from zcore._builtin.checkpoints.places import LocalPlace
from zcore_zoo import live_bytes, spawn

EXACTLY = {"rtol": 0, "atol": 0}


@contextlib.contextmanager
def slow_disk(seconds=30):
    """No other thread writes a file until the block ends, or that time is up. Gives whether it is."""
    write, free = LocalPlace.write, threading.Event()

    def held_up(*args):
        if threading.current_thread() is not threading.main_thread():
            free.wait(seconds)
            free.set()
        write(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalPlace, "write", held_up)
        yield free.is_set
    free.set()


def leave_no_room():
    import zcore._runtime.storage.snapshot as module

    module.peak_resident_bytes = lambda: 1 << 60


def limit_files_to(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("room", [True, False], ids=["room", "no room"])
@pytest.mark.parametrize(
    ("settings", "optimizer"),
    [
        ({}, "adamw"),
        ({"stage": 1, "precision": "bf16", "sharding": "tensor"}, "adamw"),
        ({"offload": {"name": "nvme", "state": "8bit"}}, "adamw"),
        ({"offload": {"name": "host", "overlap": True}, "stage": 2}, "adamw"),
        ({"offload": "nvme"}, "adafactor"),
        ({}, "whole"),
    ],
    ids=str,
)
def test_steps_that_follow_do_not_reach_the_checkpoint(settings, optimizer, room, tmp_path):
    def rank():
        room or leave_no_room()
        job = Job(settings, optimizer).train(2, randomly=True).save(tmp_path / "blocking")
        job.objects["notes"]["count"] = torch.zeros(3)
        with slow_disk(30 if room else 0.3) as has_waited:
            saved = job.engine.start_save(tmp_path / "background", **job.objects)
            job.objects["notes"]["count"] += 1
            assert not has_waited()
            job.train(2, randomly=True)
            assert has_waited() is not room
        assert saved.result() is None and saved.done()
        ours, expected = (Job(settings, optimizer, seed=1).load(tmp_path / name) for name in ("background", "blocking"))
        assert_close(ours.state(), expected.state(), **EXACTLY)
        assert ours.objects["notes"]["count"].tolist() == [0, 0, 0]
        assert_close(ours.train(2, randomly=True).state(), job.state(), **EXACTLY)

    spawn(rank, 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_nor_does_any_other_change(ranks, tmp_path):
    def rank():
        job, other = Job({"stage": 1}).train(1), Job({}, seed=1).train(2).save(tmp_path / "other")
        changes = [
            lambda: job.model.frozen.weight.data.mul_(2),
            lambda: job.model.turned.data[0].zero_(),
            lambda: job.optimizer.state[job.model.turned]["exp_avg"].fill_(7),
            lambda: setattr(job.model.gain, "data", torch.tensor(9.0)),
            lambda: job.model.load_state_dict(other.model.state_dict()),
            lambda: job.optimizer.load_state_dict(other.optimizer.state_dict()),
            lambda: job.load(tmp_path / "other"),
            lambda: job.engine.release(job.model),
        ]
        for index, change in enumerate(changes):
            expected = Job({}).load(job.save(tmp_path / "blocking") and tmp_path / "blocking").state()
            with slow_disk(30 if index < 6 else 0.2):
                saved = job.engine.start_save(tmp_path / "run", **job.objects)
                change()
            saved.result()
            assert_close(other.load(tmp_path / "run").state(), expected, **EXACTLY)
            other.load(tmp_path / "other")

    spawn(rank, ranks)


def test_nor_does_backward_where_an_optimizer_keeps_a_gradient(tmp_path):
    def rank():
        job = Job({})
        job.engine.backward(job.model(torch.arange(3)).sum())
        job.optimizer.step()
        gradient = job.optimizer.state[job.model.turned]["last"] = job.model.turned.grad.mul_(1)
        expected = gradient.tolist()
        with slow_disk():
            job.engine.start_save(tmp_path, **job.objects)
            job.engine.backward(job.model(torch.arange(3)).sum())
            assert gradient.tolist() != expected
        assert job.load(tmp_path).optimizer.state[job.model.turned]["last"].tolist() == expected

    spawn(rank, 2)


def test_a_state_dict_that_writes_to_weights_does_not_wait_for_its_own_save(tmp_path):
    class Averaging(torch.nn.Module):
        def get_extra_state(self):
            self.weights[0].data.fill_(3)

    def rank():
        leave_no_room()
        job, later = Job({}), Averaging()
        later.weights = [job.model.turned]
        job.engine.start_save(tmp_path, model=job.model, then=later)
        job.engine.load(tmp_path, model=job.model)
        assert (job.model.turned == 3).all()

    spawn(rank, 1)


def test_a_rank_that_finishes_too_late_is_told_so_at_once(tmp_path):
    def rank(rank):
        engine = zcore.launch()
        if rank == 0:
            engine._peers.tasks._timeout = 0
        with slow_disk(30 * rank):
            saved = engine.start_save(tmp_path, notes={})
            rank or saved.exception()
            torch.distributed.barrier()
        assert "rank 1 did not finish" in str(saved.exception(10))

    spawn(rank, 2)


def test_nothing_is_copied_before_it_changes_and_no_step_waits_for_frozen_weights(tmp_path):
    def rank():
        leave_no_room()
        frozen = stack(4, 256).requires_grad_(False)
        engine, model, optimizer = prepared(torch.nn.Sequential(frozen, torch.nn.Linear(256, 1)))
        train(model, optimizer, width=256)
        with slow_disk() as has_waited:
            before = live_bytes()
            saved = engine.start_save(tmp_path, frozen=frozen)
            train(model, optimizer, width=256)
            assert not has_waited() and live_bytes() - before < 256 * 256
        saved.result()

    spawn(rank, 2)


def test_other_tensors_that_have_no_room_are_written_before_it_returns(tmp_path):
    def rank():
        leave_no_room()
        engine, table = zcore.launch(), {"large": torch.zeros(100_000)}
        with slow_disk() as has_waited:
            engine.start_save(tmp_path, table=table)
            table["large"] += 1
            engine.load(tmp_path, table=table)
            assert not has_waited() and not table["large"].any()

    spawn(rank, 2)


@pytest.mark.parametrize("call", ["result", "save", "start_save", "close"])
def test_one_ranks_failure_is_raised_once_on_all_and_the_last_checkpoint_is_kept(call, tmp_path):
    def rank(rank):
        job = Job({}).train(1).save(tmp_path).train(1)
        limit_files_to(500 if rank == 1 else -1)
        saved = job.engine.start_save(tmp_path, **job.objects)
        job.train(1)
        calls = {"result": saved.result, "close": job.engine.close}
        with pytest.raises(ZcoreError, match=r"The save to .* failed: rank 1: .*File too large"):
            calls.get(call, lambda: getattr(job.engine, call)(tmp_path, **job.objects))()
        limit_files_to(-1)
        assert len(os.listdir(tmp_path)) == 2
        assert_close(Job({}).load(tmp_path).state(), Job().train(1).state())
        if call != "close":
            job.save(tmp_path).engine.close()

    spawn(rank, 2)


ENDING = """
import resource, signal, sys, time, torch, zcore
from zcore._builtin.checkpoints.places import LocalPlace

write = LocalPlace.write
LocalPlace.write = lambda *args: (time.sleep(0.3), write(*args))
if sys.argv[1] == "a full disk":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, -1))
zcore.launch().start_save("run", notes={"step": 1})
assert sys.argv[1] != "an error"
"""


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("ending", ["a full disk", "an error", "the last line"])
def test_the_process_waits_for_it_and_fails_with_it(ending, tmp_path):
    done = run([sys.executable, "-c", ENDING, ending], cwd=tmp_path, check=False)
    assert done.returncode == (ending != "the last line")
    assert ("File too large" in done.stderr) is (ending == "a full disk") is not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"placement": "host", "offload": "host", "precision": "bf16"}], ids=str)
def test_it_holds_its_step_on_an_accelerator(settings, tmp_path):
    def rank():
        job = Job(settings).train(2).save(tmp_path / "blocking")
        saved = job.engine.start_save(tmp_path / "background", **job.objects)
        job.train(2)
        saved.result()
        assert_close(job.load(tmp_path / "background").state(), Job(settings).load(tmp_path / "blocking").state())

    spawn_on_strict_sim(rank, 2)


def test_a_format_that_knows_no_background_saves_at_once():
    class Remembering(zcore.CheckpointFormat):
        load = codec = None

        def save(self, state, path, objects):
            self.saved = path

    def rank():
        engine = zcore.launch(checkpoints=(own := Remembering()))
        assert engine.start_save("there", notes={}).done() and own.saved == "there"
        with pytest.raises(ZcoreError, match="Remembering keeps no series"):
            engine.checkpoints("there")

    spawn(rank, 1)


@pytest.mark.parametrize("call", ["close", "load"])
def test_it_is_still_waited_for_after_ctrl_c_in_a_wait_for_it(call, tmp_path):
    def rank():
        engine, model, _ = prepared()
        work = engine.close if call == "close" else lambda: engine.load(tmp_path, model=model)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with slow_disk(0.3):
            with slow_disk():
                saved = engine.start_save(tmp_path, model=model)
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, 0.1)
                    work()
            work()
            saved.result(timeout=0)
        engine, model, _ = prepared()
        engine.load(tmp_path, model=model)
        assert_close(model.state_dict(), stack().state_dict())

    spawn(rank, 1)


@pytest.mark.parametrize("only", ["Errand.start", "start_saving"])
def test_after_an_interrupt_as_it_starts_it_is_finished_or_never_begun(only, tmp_path):
    def trial(line):
        engine, model, optimizer = prepared(stack(1))
        with engine:
            engine.save(tmp_path, model=model)
            with slow_disk(), contextlib.suppress(KeyboardInterrupt), Tripwire(line, interrupt, only) as wire:
                engine.start_save(tmp_path, model=model)
            train(model, optimizer)
            engine.load(tmp_path, model=model)
            assert_close(model.state_dict(), stack(1).state_dict())
            engine.save(tmp_path, model=model)
        return wire.lines

    def rank():
        gc.freeze()  # since each tripwire collects
        lines = trial(None)
        for line in (lines - 1, lines):
            trial(line)

    spawn(rank, 1)


def test_an_interrupt_once_its_thread_runs_leaves_it_its_files_and_tensors(tmp_path):
    def rank():
        engine, model, optimizer = prepared()
        writing, start = threading.Event(), threading.Thread.start

        def start_until_writing(thread):
            start(thread)
            writing.wait()
            interrupt()

        with slow_disk(), pytest.MonkeyPatch.context() as patch:
            write = LocalPlace.write
            patch.setattr(LocalPlace, "write", lambda *args: writing.set() or write(*args))
            patch.setattr(threading.Thread, "start", start_until_writing)
            with pytest.raises(KeyboardInterrupt):
                engine.start_save(tmp_path, model=model)
            train(model, optimizer)
        engine.load(tmp_path, model=model)
        assert_close(model.state_dict(), stack().state_dict())

    spawn(rank, 1)
