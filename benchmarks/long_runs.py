"""Long runs: what a save in the background costs, runs that are killed or pre-empted, and the room for LoRA's series.

Files go to the temporary folder, which TMPDIR sets.
"""

import argparse
import contextlib
import functools
import os
import random
import shutil
import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpoints import timed, trained, with_fsdp2
from jobs import build
from process import peak_resident
from torch.distributed.checkpoint.state_dict import get_state_dict

import zcore
from zcore_zoo import spawn

ROUNDS, STEPS_AFTER = 5, 2
KILLS, PREEMPTIONS, STEPS, SAVE_EVERY = 50, 20, 24, 2


def step(model: Any, optimizer: Any, length: int = 128) -> None:
    tokens = torch.randint(model.config.vocab_size, (1, length))
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def time_lost(job: tuple[Any, Any], start: Callable[[], Any], waited: Callable[[], float]) -> dict[str, float]:
    """In all, it is the seconds by which the call, some steps and the wait for the save exceed those steps alone."""
    futures: list[Any] = []
    waits: list[float] = []

    def steps() -> None:
        for _ in range(STEPS_AFTER):
            step(*job)
            waits.append(waited())

    before = timed(steps)
    call = timed(lambda: futures.append(start()))
    rest = timed(steps) + timed(futures[0].result)
    dist.all_reduce(longest := torch.tensor(sum(waits)), dist.ReduceOp.MAX)
    lost = call + rest - (before + timed(steps)) / 2
    return {"the call": call, "with the steps' waits": call + longest.item(), "lost in all": lost}


def time_both(folder: Path) -> dict[str, list[float]]:
    engine = zcore.launch(device="cpu", offload="host")
    ours = trained(lambda model: engine.prepare(model, torch.optim.AdamW(model.parameters())))
    theirs, group = trained(with_fsdp2), dist.new_group()  # its thread must not use the group that training does
    objects = {"model": ours[0], "optimizer": ours[1]}

    def start_save() -> Any:
        return engine.start_save(folder / "saved", **objects)

    def async_save() -> Any:
        state = dict(zip(objects, get_state_dict(*theirs), strict=True))
        return dcp.async_save(state, checkpoint_id=folder / "saved", process_group=group)

    def clear() -> None:
        if engine.rank == 0:
            shutil.rmtree(folder / "saved")
            os.sync()

    ways: dict[str, Any] = {
        "start_save": (ours, start_save, lambda: engine.report()["time"]["disk"]),
        "async_save": (theirs, async_save, lambda: 0.0),
    }
    seconds: dict[str, list[float]] = {}
    step(*ours)
    step(*theirs)
    for round_ in range(ROUNDS):
        seconds.setdefault("engine.save", []).append(timed(lambda: engine.save(folder / "saved", **objects)))
        clear()
        for name in list(ways)[:: (-1) ** round_]:
            for label, value in time_lost(*ways[name]).items():
                seconds.setdefault(f"{name}, {label}", []).append(value)
            clear()
    return seconds


def speed(folder: Path) -> None:
    print("The standard job, whose checkpoint is 1.5 GB")
    for label, seconds in sorted(spawn(functools.partial(time_both, folder), 2, timeout=1800)[0].items()):
        print(f"  {label:36}{statistics.median(seconds):5.2f} s  ({min(seconds):.2f} to {max(seconds):.2f})")


def in_a_budget(folder: Path, budget: str) -> str:
    engine = zcore.launch(device="cpu", placement="auto", offload="nvme", host_memory=budget)
    with engine.init():
        model = build("gpt2")
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
    step(model, optimizer)
    step(model, optimizer)
    before = peak_resident()
    for _ in range(2):
        engine.start_save(folder / budget, model=model, optimizer=optimizer)
        step(model, optimizer, 8)
        step(model, optimizer)
    engine.close()
    return f"  host_memory={budget}: a rank's peak is {before / 1e9:.3f} GB, and {peak_resident() / 1e9:.3f} with saves"


def budget(folder: Path) -> None:
    print("The same job in a budget")
    for size in ("1.2GB", "3GB"):
        print(spawn(functools.partial(in_a_budget, folder, size), 2, timeout=900)[0], flush=True)


def run(folder: Path, blow: tuple[int, int, float] | None) -> tuple[int, float, dict[str, torch.Tensor]]:
    """Train on to the end, unless a blow comes: a signal, a rank and seconds. Gives the step, the time, the weights."""
    engine = zcore.launch(device="cpu")
    engine.stop_requested()
    torch.manual_seed(0)
    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(512, 512), torch.nn.Dropout(0.1))]
    model = torch.nn.Sequential(torch.nn.Linear(512, 512).requires_grad_(False), *layers)
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
    torch.manual_seed(1 + engine.rank)
    series, objects = engine.checkpoints(folder, keep=2), {"model": model, "optimizer": optimizer}
    done, start = series.resume(**objects) or 0, time.perf_counter()
    if blow is not None and blow[1] == engine.rank:
        threading.Timer(blow[2], os.kill, (os.getpid(), blow[0])).start()
    while done < STEPS and not engine.stop_requested():
        model(torch.randn(8, 512)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        done += 1
        if done % SAVE_EVERY == 0 or engine.stop_requested():
            series.start_save(done, **objects)
    seconds, weights = time.perf_counter() - start, model.state_dict()
    engine.close()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return done, seconds, weights


def blows(folder: Path) -> None:
    _, seconds, expected = spawn(functools.partial(run, folder / "calm", None), 2)[0]
    for number, count in ((signal.SIGKILL, KILLS), (signal.SIGTERM, PREEMPTIONS)):
        steps, unfinished = list[int](), 0
        while len(steps) < count:
            shutil.rmtree(path := folder / "run", ignore_errors=True)
            blow = number, random.randrange(2), random.random() * seconds
            with (
                contextlib.suppress(ChildProcessError, zcore.ZcoreError)
                if number == signal.SIGKILL
                else contextlib.nullcontext()
            ):
                (first, *_), (second, *_) = spawn(functools.partial(run, path, blow), 2)
                if first == STEPS:
                    continue  # it came too late
                assert first == second and (first == 0 or (path / f"step-{first}").exists())
            unfinished += any(path.glob(".*"))
            steps.append(max((int(each.name.removeprefix("step-")) for each in path.glob("step-*")), default=0))
            torch.testing.assert_close(spawn(functools.partial(run, path, None), 2)[0][2], expected, rtol=0, atol=0)
        print(f"{count} runs with a {number.name}, {unfinished} of them inside a save, resumed from steps", end=" ")
        print(f"{min(steps)} to {max(steps)} of {STEPS}: each ended bit for bit as an undisturbed one", flush=True)


def save_lora(folder: Path) -> tuple[int, list[float]]:
    engine, model = zcore.launch(device="cpu"), build("llama")
    frozen = sum(parameter.nbytes for parameter in model.parameters())
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
    series, seconds = engine.checkpoints(folder, keep=3), []
    for number in range(5):
        step(model, optimizer, 16)
        seconds.append(timed(functools.partial(series.save, number, model=model, optimizer=optimizer)))
    return frozen, seconds


def lora(folder: Path) -> None:
    frozen, seconds = spawn(functools.partial(save_lora, folder), 2, timeout=900)[0]
    size = sum({(status := file.stat()).st_ino: status.st_size for file in folder.rglob("*.*")}.values())
    print(f"Three LoRA checkpoints of a {frozen / 1e6:.0f} MB model take {size / frozen:.2f} times its size.")
    print(f"The first save takes {seconds[0]:.2f} s, and a later one {statistics.median(seconds[1:]):.2f} s.")


def main() -> None:
    parts = {"speed": speed, "budget": budget, "blows": blows, "lora": lora}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as temporary:
            parts[part](Path(temporary))


if __name__ == "__main__":
    main()
