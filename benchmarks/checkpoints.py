"""Checkpoints: save and load time beside torch.distributed.checkpoint, and kills at random moments of a save.

Files go to the temporary folder, which TMPDIR sets.
"""

import argparse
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

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

import zcore
from zcore_zoo import spawn

ROUNDS, KILLS = 3, 50


def trained(prepare: Callable[[Any], tuple[Any, Any]]) -> tuple[Any, Any]:
    model, optimizer = prepare(GPT2LMHeadModel(GPT2Config(use_cache=False)))
    tokens = torch.randint(50257, (1, 16))
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def with_fsdp2(model: Any) -> tuple[Any, Any]:
    for module in [*model.transformer.h, model]:
        fully_shard(module)
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def timed(action: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - start


def time_both(folder: Path) -> dict[str, list[float]]:
    engine = zcore.launch(device="cpu", offload="host")
    model, optimizer = trained(lambda model: engine.prepare(model, torch.optim.AdamW(model.parameters())))
    theirs = trained(with_fsdp2)

    def dcp_state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(*theirs), strict=True))

    def dcp_load(path: Path) -> None:
        dcp.load(state := dcp_state(), checkpoint_id=path)
        set_state_dict(*theirs, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    trainers: dict[str, tuple[Callable[[Path], object], ...]] = {
        "zcore": tuple(functools.partial(f, model=model, optimizer=optimizer) for f in (engine.save, engine.load)),
        "torch": (lambda path: dcp.save(dcp_state(), checkpoint_id=path), dcp_load),
    }
    seconds: dict[str, list[float]] = {}
    for round_ in range(ROUNDS):
        for name, (save, load) in list(trainers.items())[:: -1 if round_ % 2 else 1]:
            for label, action in (("save", save), ("load, from disk", load), ("load, from the cache", load)):
                for file in folder.rglob("*.*") if "disk" in label else ():
                    with file.open("rb") as opened:
                        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                if action is load:  # as in a job that has just started
                    (optimizer if name == "zcore" else theirs[1]).state.clear()
                seconds.setdefault(f"{label}: {name}", []).append(timed(functools.partial(action, folder / name)))
            if engine.rank == 0:
                shutil.rmtree(folder / name)
                os.sync()
    return seconds


def speed(folder: Path) -> None:
    print("GPT-2 124M with AdamW's state, 1.5 GB, on 2 CPU ranks")
    for label, seconds in sorted(spawn(functools.partial(time_both, folder), 2, timeout=900)[0].items()):
        print(f"  {label:30}{statistics.median(seconds):5.2f} s  ({min(seconds):.2f}-{max(seconds):.2f})")


def save_until_killed(path: Path, victim: int | None, moment: float) -> int:
    """Checks what the last job left, and returns its number. Every weight equals the number of its checkpoint."""
    engine, progress = zcore.launch(device="cpu"), {"number": 0}
    model, _ = engine.prepare(torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, device="meta") for _ in range(4))))

    def save() -> None:
        progress["number"] += 1
        for parameter in model.parameters():
            parameter.data.fill_(progress["number"])
        engine.save(path, model=model, progress=progress)

    if (done := path.with_name("done")).exists():
        engine.load(path, model=model, progress=progress)
        assert all((weights == progress["number"]).all() for weights in model.state_dict().values())
        assert progress["number"] >= int(done.read_text()), "a finished save was lost"
    seconds = timed(save)
    if engine.rank == 0:
        done.write_text(str(progress["number"]))
    dist.barrier()
    if engine.rank == victim:
        threading.Timer(moment * seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()
    while victim is not None:
        save()
    return progress["number"]


def kills(folder: Path) -> None:
    for kill in range(KILLS):
        try:
            spawn(functools.partial(save_until_killed, folder / "run", kill % 2, random.random()), 2)
        except (ChildProcessError, zcore.ZcoreError) as error:
            if "died" not in str(error):
                raise
    saves, _ = spawn(functools.partial(save_until_killed, folder / "run", None, 0), 2)
    print(f"{KILLS} kills during a save: every checkpoint loaded whole, and {saves - KILLS - 1} had been committed")


if __name__ == "__main__":
    parts = {"speed": speed, "kills": kills}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    for part in [parts[chosen]] if chosen else parts.values():
        with tempfile.TemporaryDirectory() as temporary:
            part(Path(temporary))
