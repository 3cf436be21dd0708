"""A save that fails loses nothing, and a load that is refused changes nothing."""

import fcntl
import functools
import itertools
import json
import os
import resource
import shutil
import signal
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import zcore
from checkpoint_support import Job, Net
from zcore import ZcoreError
from zcore_zoo import spawn


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    spawn(lambda: Job({}).train(2).save(folder) and None, 2)
    return folder


def file_of(folder, name="optimizer-00001"):
    return next(folder.glob(f"*/{name}.safetensors"))


def edited(change):
    def edit(folder):
        content = json.loads((folder / "manifest.json").read_text())
        change(content, content["objects"]["model"])
        (folder / "manifest.json").write_text(json.dumps(content))

    return edit


def flip_a_bit(folder):
    data = bytearray(file_of(folder).read_bytes())
    data[-1] ^= 1
    file_of(folder).write_bytes(data)


DAMAGE = {
    r"optimizer-00001.safetensors is missing": lambda folder: file_of(folder).unlink(),
    r"optimizer-00001.safetensors is truncated": lambda folder: os.truncate(file_of(folder), 100),
    r"optimizer-00001.safetensors has been altered": flip_a_bit,
    r"has no manifest.json": lambda folder: (folder / "manifest.json").unlink(),
    r"manifest.json is truncated or altered": lambda folder: os.truncate(folder / "manifest.json", 100),
    r"above the limit of 64MB": lambda folder: os.truncate(folder / "manifest.json", 10**10),
    r"damaged or altered: RecursionError": lambda folder: (folder / "manifest.json").write_text("[" * 10**6),
    r"format version 5, but this zcore reads up to version 4": edited(lambda all, model: all.update(version=5)),
    r"manifest.json has been altered": edited(lambda all, model: model["spreads"][0]["ranks"].reverse()),
    r"outside its folder, to \.\./x": edited(lambda all, model: model["files"][0].update(path="../x")),
    r"outside its folder, to /x": edited(lambda all, model: model["files"][0].update(path="/x")),
    r"claims \d+ bytes of tensors for model": edited(
        lambda all, model: model["tensors"]["model/state/gain"].update(shape=[10**12])
    ),
    r"damaged or altered: KeyError": edited(lambda all, model: model.pop("files")),
}


def test_damage_is_named_on_every_rank_before_anything_changes(saved, tmp_path):
    for number, damage in enumerate(DAMAGE.values()):
        damage(shutil.copytree(saved, tmp_path / str(number)))

    def rank():
        job, expected = Job({}, seed=1).train(1), Job(seed=1).train(2)
        for number, message in enumerate(DAMAGE):
            with pytest.raises(ZcoreError, match=message):
                job.load(tmp_path / str(number))
        assert_close(job.train(1).state(), expected.state())

    spawn(rank, 2)


def test_other_objects_are_named_and_left_as_they_were(saved):
    def wider():
        return Net(width=6)

    def deeper():
        model = Net()
        model.more = nn.Linear(2, 2)
        return model

    class MultiStepLR:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if state and torch.distributed.get_rank() == 1:
                raise ZcoreError("not for me")

    def rank():
        for options, changes, message in [
            ({"make": wider}, {}, r"another model: turned is \[5, 5\] there, and \[6, 6\] here"),
            ({"make": deeper}, {}, "another model: the checkpoint lacks more.bias and 1 more"),
            ({"optimizer": "adafactor"}, {}, "another optimizer: it is AdamW, not Adafactor"),
            ({}, {"modell": {}}, 'has no "modell". Did you mean "model"'),
            ({}, {"notes": nn.Linear(1, 1)}, 'is of the kind "state", not "model"'),
            ({}, {"scheduler": MultiStepLR()}, "not for me"),
            ({}, {"scheduler": torch.amp.GradScaler("cpu")}, "it is MultiStepLR, not GradScaler"),
        ]:
            job = Job({}, seed=1, **options).train(1)
            job.objects["notes"]["kept"] = True
            with pytest.raises(ZcoreError, match=message):
                job.engine.load(saved, **job.objects | changes)
            assert_close(job.train(1).state(), Job(seed=1, **options).train(2).state())
            assert job.objects["notes"] == {"kept": True}

    spawn(rank, 2)


def test_a_save_replaces_only_a_checkpoint_and_keeps_the_users_files_in_one(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "manifest.json").write_text("{}")

    def rank(rank):
        job = Job({})
        for path in (tmp_path, tmp_path / "thesis.txt", tmp_path / "app"):
            with pytest.raises(ZcoreError, match=r"is not a checkpoint.* Give a new path"):
                job.save(path)
        job.save(tmp_path / "a" / "run")
        (tmp_path / "a" / "run" / "notes.txt").write_text("mine")
        job.save(tmp_path / "a" / "run")
        for objects, message in (
            ({"x": 5}, "x is a int"),
            ({"x": {"f": print}}, "x/f is a builtin"),
            ({}, "Name the"),
            ({"x": {"t": job.model.gain}}, "x/t is a Parameter"),
        ):
            with pytest.raises(ZcoreError, match=message):
                job.engine.save(tmp_path / "a" / "run", **objects)
        with pytest.raises(ZcoreError, match="disagree at save, on the checkpoint's name"):
            job.save(tmp_path / f"run{rank}")
        with pytest.raises(ZcoreError, match="Rank 1 does not see rank 0's"):
            job.save(tmp_path / "a" / f"disk{rank}" / "run")
        if rank == 0:
            fcntl.flock(os.open(tmp_path / "a" / "run", os.O_RDONLY), fcntl.LOCK_EX)
        with pytest.raises(ZcoreError, match="Another job is saving"):
            job.save(tmp_path / "a" / "run")

    spawn(rank, 2)
    assert sorted(os.listdir(tmp_path)) == ["a", "app", "thesis.txt"] and not os.listdir(tmp_path / "a" / "disk0")
    assert [name[:6] for name in sorted(os.listdir(tmp_path / "a" / "run"))] == ["manife", "notes.", "zcore-"]


def test_a_disk_that_fills_on_one_rank_leaves_the_last_checkpoint_and_the_engine_working(tmp_path):
    def rank(rank):
        job = Job({}).train(1).save(tmp_path).train(1)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500 if rank == 1 else -1, -1))
        with pytest.raises(ZcoreError, match=r"cannot be written: .*File too large"):
            job.save(tmp_path)
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        assert_close(job.train(1).load(tmp_path).state(), Job().train(1).state())

    spawn(rank, 2)
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("first", [True, False], ids=["the first save", "a later one"])
def test_a_kill_before_any_change_to_the_files_leaves_the_old_checkpoint_or_the_new(first, tmp_path):
    path, outcomes = tmp_path / "run", []

    def save(doomed):
        engine, changes = zcore.launch(), itertools.count()
        if not first:
            engine.save(path, step={"number": 1})

        def count(event, arguments):
            changing = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") or (event == "open" and arguments[1])
            if changing and next(changes) == doomed:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        engine.save(path, step={"number": 2})

    def load():
        zcore.launch().load(path, step=(step := {}))
        return step["number"]

    for doomed in itertools.count():
        shutil.rmtree(path, ignore_errors=first) if first else None
        try:
            spawn(functools.partial(save, doomed), 1)
            break
        except ChildProcessError:
            outcomes.append(spawn(load, 1)[0] if path.exists() else None)
    assert set(outcomes) == ({None} if first else {1, 2}) and len(outcomes) > 5
    assert os.listdir(tmp_path) == ["run"] and len(os.listdir(path)) == 2
