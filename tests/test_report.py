"""`engine.report()`. Expected sizes come from arithmetic, or from the simulated device's own counts."""

import inspect
import json
import time

import pytest
import torch

import zcore
from support import SHARDS, prepared, spawn_on_sim, stack, train
from zcore_zoo import simdevice, spawn


def adamw(model):
    return torch.optim.AdamW(model.parameters())


def test_it_counts_the_last_steps_bytes_and_the_memory_by_kind():
    def rank():
        engine, model, optimizer = prepared(None, adamw, unit_size=0, precision="bf16")
        assert "has taken no step yet" in str(engine.report())
        train(model, optimizer, steps=3)
        return engine.report()

    for number, report in enumerate(spawn(rank, 2)):
        assert (report["step"], report["rank"], report["ranks"], report["served"]) == (3, number, 2, [])
        # Backward finds two of the four units still gathered, and needs no weight of the first.
        assert report["bytes"] == {"gather": SHARDS // 2 * 5 // 4, "reduce": SHARDS}
        sizes = {"weights": SHARDS // 2, "masters": SHARDS, "gradients": SHARDS, "states": 2 * SHARDS, "buffers": 0}
        assert list(report["memory"]) == ["host"] and sizes.items() <= report["memory"]["host"].items()
        assert report["seconds"] == pytest.approx(sum(report["time"].values()))
        assert all(report["time"][kind] > 0 for kind in ("compute", "gather", "reduce", "update", "ranks"))
        assert json.loads(json.dumps(report)) == report
        assert f"on rank {number} of 2" in str(report) and "waiting for gathers" in str(report)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_one_rank_alone_learns_which_was_the_slowest(device):
    def rank(rank):
        engine, model, optimizer = prepared(device=device)
        train(model, optimizer, steps=2)
        time.sleep(1.0 * (rank == 2))
        train(model, optimizer)
        report = engine.report() if rank == 1 else None
        train(model, optimizer)
        return report

    report = (spawn if device == "cpu" else spawn_on_sim)(rank, 3)[1]
    assert report["slowest"]["rank"] == 2 and report["slowest"]["busy"] >= 1
    assert "The slowest was rank 2" in str(report)
    assert max(report["time"], key=report["time"].get) == "ranks"


def test_it_names_the_line_that_took_the_served_path():
    def rank():
        engine, model, optimizer = prepared(unit_size=0)
        line, _ = inspect.currentframe().f_lineno, [layer[0].bias.sum() for layer in model]
        train(model, optimizer)
        return line, engine.report()

    for line, report in spawn(rank, 2):
        ((served),) = report["served"]
        assert (served["line"], served["name"], served["count"]) == (f"{__file__}:{line}", "0.0.bias", 4)
        assert report["bytes"]["served"] == 4 * 8 * 4 // 2
        assert f"{__file__}:{line}: 4 times" in str(report)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("weights", "gradients", "optimizer", "backwards"),
    [
        ("host", "host", "host", 2),
        ("device", "host", "host", 1),
        ("device", "device", "host", 1),
        ("host", "device", "device", 1),
    ],
)
def test_its_copies_are_those_that_the_device_counts_and_it_waits_only_when_read(
    weights, gradients, optimizer, backwards
):
    class Fixed(zcore.PlacementStrategy):
        def place(self, units, budget):
            return [zcore.UnitPlacement(weights=weights, gradients=gradients, optimizer=optimizer)] * len(units)

    def rank():
        engine, model, adam = prepared(None, adamw, placement=Fixed(), unit_size=0, precision="bf16", device="sim")
        batch = torch.ones(2, 8, device="sim")
        for _ in range(3):
            before = simdevice.moved()
            for _ in range(backwards):
                model(batch).sum().backward()
            adam.step()
            adam.zero_grad()
        moved, report = simdevice.moved() - before, engine.report()
        assert report["bytes"].get("to host", 0) + report["bytes"].get("to device", 0) == moved > 0
        assert report["memory"][optimizer]["states"] == 4 * SHARDS
        assert report["memory"][gradients]["gradients"] == 2 * SHARDS

    spawn_on_sim(rank, 1)


def test_a_step_on_the_device_does_not_wait_for_it():
    def rank():
        engine, model, optimizer = prepared(device="sim", unit_size=0)
        batch = torch.ones(2, 8, device="sim")
        for _ in range(3):
            before = simdevice.counts()
            model(batch).sum().backward()
            optimizer.step()
        assert simdevice.counts().since(before).waits == 0
        assert engine.report()["seconds"] > 0
        assert simdevice.counts().since(before).waits > 0

    spawn_on_sim(rank, 1)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("make", [adamw, lambda model: torch.optim.Adafactor(model.parameters())])
def test_its_disk_traffic_is_that_of_the_file(make, tmp_path):
    def rank():
        engine, model, optimizer = prepared(stack(2, 1024), make, offload={"name": "nvme", "dir": tmp_path})
        train(model, optimizer, steps=2, width=1024)
        before = engine.offload.bytes_read, engine.offload.bytes_written
        train(model, optimizer, width=1024)
        report = engine.report()
        assert report["bytes"]["from disk"] == engine.offload.bytes_read - before[0] > 0
        assert (
            report["bytes"]["to disk"] == engine.offload.bytes_written - before[1] == report["memory"]["disk"]["states"]
        )
        assert report["time"]["disk"] > 0

    spawn(rank, 1)


def test_two_optimizers_make_one_step_and_the_report_outlives_the_engine():
    def rank():
        engine, model, _ = prepared(None, lambda model: None, unit_size=0)
        optimizers = [torch.optim.SGD(half.parameters(), lr=0.1) for half in (model[:2], model[2:])]
        for _ in range(3):
            model(torch.ones(8)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
        engine.close()
        return engine.report()

    for report in spawn(rank, 2):
        assert (report["step"], report["bytes"]["reduce"], report["memory"]) == (3, SHARDS, {})
        assert "Step 3" in str(report)
