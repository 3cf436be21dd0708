"""Checkpoints behind a URL. The test's own process never touches the store, since its children could not then."""

import os
import shutil
import sys
import threading
import time
from pathlib import Path

import fsspec
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import zcore
from checkpoint_support import Job
from s3_support import Server
from support import prepared
from zcore import ZcoreError
from zcore._builtin.checkpoints.tensorfile import Content
from zcore._cli import main
from zcore_zoo import spawn


@pytest.fixture
def server(tmp_path_factory, monkeypatch):
    if shutil.which("weed") is None:
        pytest.skip("needs SeaweedFS")
    server = Server(tmp_path_factory.mktemp("s3"))
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    server.start()
    try:
        spawn(lambda: fsspec.filesystem("s3").mkdir("bucket"), 1)
        yield server
    finally:
        server.kill()


def large(seed):
    """Each rank's half takes several parts to upload."""
    torch.manual_seed(seed)
    return prepared(nn.Sequential(nn.Linear(2048, 2600), nn.Linear(200, 200).requires_grad_(False)), timeout=120)


def listed(path):
    """SeaweedFS shows an empty folder for a while."""
    files = fsspec.filesystem("s3", use_listings_cache=False).find(path)
    return sorted({name.removeprefix(f"{path}/").partition("/")[0] for name in files})


@pytest.mark.slow
def test_s3_takes_saves_a_series_and_exports_and_loses_nothing_when_its_server_is_killed(server, tmp_path):
    """It is one test, because the server takes seconds to start."""

    def everything(rank):
        job = Job({}).train(1).save("s3://bucket/one").train(1).save(Path("S3://bucket/one/"))
        assert_close(Job({}, seed=1).load("s3://bucket/one").state(), job.state(), rtol=0, atol=0)
        assert len(listed("bucket/one")) == 2
        engine, model, _ = large(0)
        series, write, uploads = engine.checkpoints("s3://bucket/run [1]", keep=2), Content.write_to, []
        Content.write_to = lambda self, file, **options: uploads.append(file.name) or write(self, file, **options)
        assert series.resume(model=model) is None
        for step in (1, 2, 3):
            series.start_save(step, model=model).result()
        assert listed("bucket/run [1]") == ["step-2", "step-3"] and sum("frozen" in name for name in uploads) == 1
        with pytest.raises(ZcoreError, match="A save replaces only a checkpoint"):
            engine.save("s3://bucket", model=model)
        if rank == 0:
            assert main(["export", "s3://bucket/run [1]/step-3", "s3://bucket/out", "--max-file-size", "1MB"]) == 0
            assert main(["export", "s3://bucket/one", str(tmp_path / "out")]) == 0
        dist.barrier()
        assert_close(load_file(tmp_path / "out/model.safetensors"), job.model.state_dict())
        engine, other, _ = large(1)
        assert engine.load_weights(other, "s3://bucket/out") == ([], [])
        assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)

    def interrupted():
        """Two saves have each uploaded a part when the server is killed. Only one waits for it to come back."""
        remote, chunks, saves = zcore._builtin.checkpoints.remote, Content._chunks, []

        def pausing(self, is_last):
            for index, chunk in enumerate(chunks(self, is_last)):
                if index == 10 and not (tmp_path / "killed").exists():
                    (tmp_path / f"uploading {os.getpid()} {id(self)}").touch()
                    wait_until((tmp_path / "killed").exists)
                yield chunk

        Content._chunks = pausing
        for folder, remote.PATIENCE in {"run [1]": 0.1, "patient": 60}.items():
            engine, model, _ = large(4)
            saves.append(engine.checkpoints(f"s3://bucket/{folder}", keep=1).start_save(4, model=model))
        assert "cannot be written" in str(saves[0].exception()) and saves[1].result() is None
        for folder, step, seed in (("run [1]", 3, 0), ("patient", 4, 4)):
            engine, model, _ = large(9)
            assert engine.checkpoints(f"s3://bucket/{folder}").resume(model=model) == step
            assert_close(model.state_dict(), large(seed)[1].state_dict(), rtol=0, atol=0)

    def kill_and_restart():
        wait_until(lambda: len(list(tmp_path.glob("uploading*"))) == 4)
        server.kill()
        (tmp_path / "killed").touch()
        server.start()

    spawn(everything, 2)
    (killer := threading.Thread(target=kill_and_restart)).start()
    try:
        spawn(interrupted, 2)
    finally:
        killer.join()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)


class Flaky(LocalFileSystem):
    """Local files, but each fifth request fails while `error` is set."""

    protocol, error, requests = "flaky", None, 0

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + str(path).removeprefix("flaky://").strip("/")

    def invalidate_cache(self, path=None):
        Flaky.requests += 1
        if Flaky.error and Flaky.requests % 5 == 0:
            raise Flaky.error


def test_passing_errors_are_retried_and_a_denial_is_no_reason_to_pass_a_checkpoint_over(tmp_path):
    def rank():
        fsspec.register_implementation("flaky", Flaky)
        time.sleep, Flaky.error = lambda seconds: None, ConnectionResetError()
        job = Job({}).train(1)
        series = job.engine.checkpoints(f"flaky://{tmp_path}")
        series.start_save(1, **job.objects)
        job.train(1)
        assert series.resume(**job.objects) == 1
        assert_close(job.state(), Job().train(1).state())
        Flaky.error = PermissionError("denied")
        with pytest.raises(ZcoreError, match="cannot be read: denied"):
            series.resume(**job.objects)

    spawn(rank, 2)


def test_a_missing_driver_is_named_and_a_file_url_is_a_path(tmp_path):
    def rank():
        os.chdir(tmp_path)
        sys.modules["gcsfs"] = None
        engine = zcore.launch()
        for url, message in (("gs://bucket/run", "driver for fsspec is missing.*gcsfs"), ("s4://run", "not known: s4")):
            with pytest.raises(ZcoreError, match=message):
                engine.save(url, notes={})
        engine.save(f"file://{tmp_path}/run", notes={})

    spawn(rank, 1)
    assert os.listdir(tmp_path) == ["run"]
