"""`engine.stop_requested()`, and a loop that goes on from where it stopped."""

import functools
import os
import signal
import subprocess
import threading
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import zcore
from support import prepared, python_blocks, torchrun, train
from zcore._cli import main
from zcore._runtime.control.peers import Peers
from zcore_zoo import spawn


@pytest.mark.parametrize(("number", "victim"), [(signal.SIGTERM, 0), (signal.SIGUSR1, 2)])
def test_a_signal_to_one_rank_stops_all_after_the_next_step_with_no_further_meeting(number, victim, tmp_path):
    def rank(rank):
        engine, model, optimizer = prepared()
        meet, meetings, answers = Peers.meet, [], []
        Peers.meet = lambda *args: meetings.append(1) or meet(*args)
        train(model, optimizer, steps=2)
        meetings.clear()
        train(model, optimizer)
        usual = len(meetings)
        for step in range(4):
            meetings.clear()
            answers.append(engine.stop_requested())
            train(model, optimizer)
            if (step, rank) == (1, victim):
                os.kill(os.getpid(), number)
            assert len(meetings) == usual
            engine.save(tmp_path, model=model)  # its meetings carry the flag too
        engine.close()
        assert signal.getsignal(number) is signal.SIG_DFL
        return answers

    assert spawn(rank, 3) == [[False, False, False, True]] * 3


def test_the_first_call_needs_the_main_thread():
    def rank():
        engine, answers = zcore.launch(), []

        def ask():
            try:
                answers.append(engine.stop_requested())
            except zcore.ZcoreError as error:
                answers.append(str(error))

        for _ in range(2):
            (thread := threading.Thread(target=ask)).start()
            thread.join()
            ask()
        assert "Only the main thread" in answers[0] and answers[1:] == [False] * 3

    spawn(rank, 1)


@pytest.mark.parametrize("first", ["the call", "the workers"])
def test_a_loaders_workers_survive_a_signal_to_the_process_group_and_other_children_do_not(first):
    def rank():
        os.setpgid(0, 0)
        engine, model, optimizer = prepared()
        if first == "the call":
            engine.stop_requested()
        batches = iter(DataLoader(range(20), num_workers=1))
        next(batches)
        engine.stop_requested()
        if (child := os.fork()) == 0:
            os.killpg(0, signal.SIGTERM)
            time.sleep(30)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        train(model, optimizer)
        assert engine.stop_requested() and len(list(batches)) == 19

    spawn(rank, 1)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_stateful_loader_goes_on_from_any_step(workers, tmp_path):
    def seen(resumed_from=None):
        """Each batch, with a random number that is drawn after it."""
        engine, rows, progress, found = zcore.launch(), range(12), {"epoch": 0}, []
        sampler = StatefulDistributedSampler(rows, engine.world_size, engine.rank)
        loader = StatefulDataLoader(rows, 2, sampler=sampler, num_workers=workers, generator=torch.Generator())
        if resumed_from:
            engine.load(tmp_path / str(resumed_from), loader=loader, progress=progress)
        for progress["epoch"] in range(progress["epoch"], 2):  # noqa: B020
            sampler.set_epoch(progress["epoch"])
            for batch in loader:
                found.append((batch.tolist(), torch.rand(()).item()))
                if not resumed_from:
                    engine.start_save(tmp_path / str(len(found)), loader=loader, progress=progress)
        engine.close()
        return found

    def rank():
        expected = seen()
        assert len(expected) == 6 and all(seen(step) == expected[step:] for step in (1, 3, 4))

    spawn(rank, 2)


@pytest.mark.slow
def test_the_guides_loop_survives_torchruns_sigterm_and_ends_as_an_undisturbed_one(tmp_path, monkeypatch):
    def in_a_rank(folder):
        os.chdir(folder)
        exec(script, {})

    script = python_blocks("docs/long-runs.md")[0]
    (tmp_path / "calm").mkdir()
    spawn(functools.partial(in_a_rank, tmp_path / "calm"), 2)
    pause = "step += 1; step == 33 and (open('paused', 'w').close(), time.sleep(2))"
    (tmp_path / "train.py").write_text("import time\n" + script.replace("step += 1", pause))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with subprocess.Popen(torchrun("train.py"), cwd=tmp_path, stderr=subprocess.PIPE, text=True) as launcher:
        while launcher.poll() is None and not (tmp_path / "paused").exists():
            time.sleep(0.05)
        launcher.terminate()
        errors = launcher.communicate(timeout=60)[1]
    assert sorted(os.listdir(tmp_path / "run")) == ["step-20", "step-30", "step-34"], errors
    spawn(functools.partial(in_a_rank, tmp_path), 2)
    for folder in (tmp_path, tmp_path / "calm"):
        assert main(["export", str(folder / "final"), str(folder / "out")]) == 0
    ours, expected = (load_file(folder / "out/model.safetensors") for folder in (tmp_path, tmp_path / "calm"))
    assert_close(ours, expected, rtol=0, atol=0)
