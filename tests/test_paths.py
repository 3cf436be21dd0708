"""A path means what it means to the system, and only checkpoints take a URL."""

import os
from pathlib import Path

import pytest
from torch.testing import assert_close

import zcore
from support import prepared, stack
from zcore import ZcoreError
from zcore._cli import main
from zcore_zoo import spawn


@pytest.mark.parametrize(
    "url", ["s3://bucket/run", "GS://bucket/run", "s3:/bucket", Path("s3://bucket/run"), "zip::file:///run"]
)
def test_a_url_is_refused_wherever_a_local_path_is_taken(url, tmp_path):
    def rank():
        os.chdir(tmp_path / "empty")
        for call in (lambda: zcore.launch(url), lambda: zcore.launch(offload={"name": "nvme", "dir": url})):
            with pytest.raises(ZcoreError, match="cannot be the URL"):
                call()

    (tmp_path / "empty").mkdir()
    spawn(rank, 2)
    assert not os.listdir(tmp_path / "empty")


@pytest.mark.parametrize("name", ["2026-12-26T10:00", "run:1/last", "a b/ü"])
def test_a_colon_or_a_space_does_not_make_a_url(name, tmp_path):
    def rank():
        os.chdir(tmp_path)
        engine, model, _ = prepared()
        engine.save(name, model=model)

    spawn(rank, 1)
    assert (tmp_path / name / "manifest.json").is_file()


def test_two_dots_after_a_link_lead_to_the_parent_of_its_target(tmp_path):
    (tmp_path / "far/deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "far/deep")
    (tmp_path / "far/settings.toml").write_text('sharding = "tensor"')

    def rank():
        os.chdir(tmp_path)
        engine = zcore.launch("link/../settings.toml")
        model, _ = engine.prepare(stack())
        engine.save("link/../run", model=model)
        engine.load(tmp_path / "link/../run", model=model)

    spawn(rank, 2)
    assert main(["export", str(tmp_path / "link/../run"), str(tmp_path / "link/../out")]) == 0
    assert set(os.listdir(tmp_path)) == {"far", "link"}
    assert set(os.listdir(tmp_path / "far")) == {"deep", "settings.toml", "run", "out"}


def test_a_fresh_volume_is_an_empty_folder_and_keeps_its_lost_and_found(tmp_path):
    for volume in ("run", "out"):
        (tmp_path / volume / "lost+found").mkdir(parents=True)

    def rank():
        engine, model, _ = prepared()
        for _ in range(2):
            engine.save(tmp_path / "run", model=model)
        engine.load(tmp_path / "run", model=model)
        assert_close(model.state_dict(), stack().state_dict())

    spawn(rank, 2)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert (tmp_path / "run/lost+found").is_dir() and (tmp_path / "out/lost+found").is_dir()
    assert (tmp_path / "out/model.safetensors").is_file()
