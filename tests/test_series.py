"""`engine.checkpoints`: what a series keeps, removes, shares and resumes from."""

import contextlib
import functools
import itertools
import os
import shutil
import signal
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import zcore
from checkpoint_support import Job
from support import prepared, stack, train
from zcore import ZcoreError
from zcore_zoo import spawn

WIDTH = 256
FROZEN = 4 * 4 * (WIDTH + 1) * WIDTH  # bytes


def with_a_frozen_base(seed=0, **settings):
    torch.manual_seed(seed)
    base = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4))).requires_grad_(False)
    return prepared(nn.Sequential(base, nn.Linear(WIDTH, 2)), **settings)


def on_disk(folder):
    return sum({(status := file.stat()).st_ino: status.st_size for file in folder.rglob("*.*")}.values())


def on_rank_zero(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


@pytest.mark.parametrize("method", ["save", "start_save"])
def test_it_keeps_the_newest_by_number_and_resumes_bit_for_bit(method, tmp_path):
    def rank():
        job = Job({})
        series = job.engine.checkpoints(tmp_path / "new/run", keep=2)
        assert series.resume(**job.objects) is None
        for step in (0, 9, 10, 100):
            getattr(series, method)(step, **job.train(1, randomly=True).objects)
        job.train(2, randomly=True).engine.all_ranks_reach("the end")
        expected = job.state()
        job.engine.close()
        resumed = Job({}, seed=1)
        assert resumed.engine.checkpoints(tmp_path / "new/run").resume(**resumed.objects) == 100
        assert_close(resumed.train(2, randomly=True).state(), expected, rtol=0, atol=0)

    spawn(rank, 2)
    assert sorted(os.listdir(tmp_path / "new/run")) == ["step-10", "step-100"]


def test_it_says_which_it_passed_over_and_does_not_count_those_as_kept(tmp_path):
    def damage():
        os.truncate(next(tmp_path.glob("step-5/*/optimizer-00001.*")), 10)
        (tmp_path / "step-4/manifest.json").unlink()
        (file := next(tmp_path.glob("step-3/*/notes-00000.*"))).write_bytes(file.read_bytes()[:-1] + b"?")

    def rank(rank):
        job = Job({})
        for step in range(1, 6):
            job.engine.checkpoints(tmp_path, keep=None).save(step, **job.train(1).objects)
        on_rank_zero(damage)
        series = job.engine.checkpoints(tmp_path, keep=2)
        told = r"step-5: .*truncated.* step-4: .*no manifest.* step-3: .*altered.* Resuming from .*step-2"
        with pytest.warns(UserWarning, match=told) if rank == 0 else contextlib.nullcontext():
            assert series.resume(model=job.model) == 2
        assert_close(job.model.state_dict(), Job().train(2).model.state_dict())
        series.save(6, **job.objects)
        assert sorted(os.listdir(tmp_path)) == ["step-2", "step-3", "step-5", "step-6"]
        series.save(7, **job.objects)
        assert sorted(os.listdir(tmp_path)) == ["step-6", "step-7"]

    spawn(rank, 2)


def test_it_never_starts_afresh_or_goes_back_because_of_a_mistake(tmp_path):
    def rank():
        engine, model, _ = prepared()
        series = engine.checkpoints(tmp_path / "run")
        series.save(1, model=model, notes={})
        series.save(2, model=model)
        with pytest.raises(ZcoreError, match='step-2 has no "notes"'):
            series.resume(notes={})
        with pytest.raises(ZcoreError, match="step-2 is another model"):
            series.resume(model=stack(2))
        with pytest.raises(ZcoreError, match="step-2 is one checkpoint, not a series"):
            engine.checkpoints(tmp_path / "run/step-2").resume(model=model)
        with pytest.raises(ZcoreError, match="is not a folder"):
            engine.checkpoints(tmp_path / "run/step-2/manifest.json").resume(model=model)
        on_rank_zero(lambda: [os.truncate(file, 5) for file in tmp_path.glob("run/*/manifest.json")])
        with pytest.raises(ZcoreError, match=r"No checkpoint in .* is whole.*step-2.*step-1"):
            series.resume(model=model)
        on_rank_zero(lambda: [file.unlink() for file in tmp_path.glob("run/*/manifest.json")])
        with pytest.raises(ZcoreError, match=r"No checkpoint in .* is whole.*no manifest"):
            series.resume(model=model)
        for keep in (0, -1, 1.5, "3", True):
            with pytest.raises(ZcoreError, match="keep cannot be"):
                engine.checkpoints(tmp_path, keep=keep)
        for step in (-1, 1.0, "1", None):
            with pytest.raises(ZcoreError, match="step cannot be"):
                series.save(step, model=model)
        with pytest.raises(ZcoreError, match="disagree at save, on the checkpoint's name"):
            series.save(3 + engine.rank, model=model)

    spawn(rank, 2)


def test_it_removes_only_what_it_wrote(tmp_path):
    def rank():
        engine = zcore.launch()
        series = engine.checkpoints(tmp_path, keep=1)
        engine.save(tmp_path / "step-1", notes={})
        series.save(2, notes={})
        (tmp_path / "step-0").mkdir()
        for name in ("step-0/mine", "step-2/mine", "step-3.txt"):
            (tmp_path / name).write_text("mine")
        for name in ("best", "step-3"):
            shutil.copytree(tmp_path / "step-2", tmp_path / name)
        assert series.resume(notes={}) == 2
        series.save(torch.tensor(9), notes={})
        with pytest.warns(UserWarning, match="has step 9, which is later than step 8"):
            series.save(8, notes={})
        with pytest.raises(ZcoreError, match="A save replaces only a checkpoint"):
            series.save(0, notes={})

    spawn(rank, 1)
    assert sorted(os.listdir(tmp_path)) == "best step-0 step-1 step-2 step-3 step-3.txt step-8 step-9".split()  # noqa: SIM905
    assert os.listdir(tmp_path / "step-2") == ["mine"] and (tmp_path / "step-3/manifest.json").exists()


@pytest.mark.parametrize("method", ["save", "start_save"])
def test_frozen_weights_are_stored_once_also_after_a_restart_and_each_folder_stands_alone(method, tmp_path):
    def rank(steps):
        engine, model, optimizer = with_a_frozen_base(seed=steps[0])
        series = engine.checkpoints(tmp_path / "run")
        series.resume(model=model, optimizer=optimizer)
        for step in steps:
            train(model, optimizer, width=WIDTH)
            getattr(series, method)(step, model=model, optimizer=optimizer)
        expected = model.state_dict()
        engine.close()
        return expected

    def load(path):
        engine, model, _ = with_a_frozen_base(seed=9)
        engine.load(path, model=model)
        return model.state_dict()

    spawn(functools.partial(rank, [1, 2]), 2)
    expected, _ = spawn(functools.partial(rank, [3, 4]), 2)
    assert len(os.listdir(tmp_path / "run")) == 3 and FROZEN < on_disk(tmp_path / "run") < 1.2 * FROZEN
    shutil.copytree(tmp_path / "run/step-4", tmp_path / "copy", symlinks=True)
    for name in ("step-2", "step-3"):
        shutil.rmtree(tmp_path / "run" / name)
    assert_close(spawn(functools.partial(load, tmp_path / "run/step-4"), 3)[0], expected, rtol=0, atol=0)
    shutil.rmtree(tmp_path / "run")
    assert_close(spawn(functools.partial(load, tmp_path / "copy"), 1)[0], expected, rtol=0, atol=0)


@pytest.mark.parametrize("event", ["a weight is edited", "the file is damaged", "there are no hard links"])
def test_frozen_weights_are_written_again_when_they_cannot_be_shared(event, tmp_path):
    def refuse(*args, **kwargs):
        raise PermissionError

    def rank():
        engine, model, _ = with_a_frozen_base()
        series = engine.checkpoints(tmp_path)
        series.save(1, model=model)
        if event == "a weight is edited":
            model[0][1].weight.data[0, 0] = 5
        elif event == "the file is damaged":
            (file := next(tmp_path.glob("*/*/*frozen*"))).write_bytes(file.read_bytes()[:-1] + b"?")
        else:
            os.link = refuse
        series.save(2, model=model)
        engine, other, _ = with_a_frozen_base(seed=1)
        assert engine.checkpoints(tmp_path).resume(model=other) == 2
        assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)

    spawn(rank, 1)
    assert on_disk(tmp_path) > 2 * FROZEN


@pytest.mark.slow
def test_a_kill_before_any_change_to_the_files_loses_no_step_and_leaves_nothing_for_good(tmp_path):
    def save(folder, doomed):
        engine, changes = zcore.launch(), itertools.count()
        series = engine.checkpoints(folder, keep=1)
        series.save(1, notes={"step": 1})

        def count(event, arguments):
            if event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") and next(changes) == doomed:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        series.start_save(2, notes={"step": 2}).result()

    def resume(folder):
        warnings.simplefilter("error")
        series = zcore.launch().checkpoints(folder, keep=1)
        step = series.resume(notes=(notes := {}))
        series.save(3, notes={})
        assert notes == {"step": step} and [each.name for each in folder.iterdir() if os.listdir(each)] == ["step-3"]
        return step

    outcomes = []
    for doomed in itertools.count():
        try:
            spawn(functools.partial(save, tmp_path / str(doomed), doomed), 1)
            break
        except ChildProcessError:
            outcomes += spawn(functools.partial(resume, tmp_path / str(doomed)), 1)
    assert outcomes == sorted(outcomes) and set(outcomes) == {1, 2}
