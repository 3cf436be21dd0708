"""Training state on disk: ten times the budget, the plain result under a tight one, and the update's rate of I/O.

Each part runs in a fresh process, on one CPU rank. Files go to the temporary folder, which TMPDIR sets.
"""

import argparse
import contextlib
import functools
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from process import disk_traffic, peak_resident
from transformers import GPT2Config, GPT2LMHeadModel

import zcore

XL = {"n_embd": 1600, "n_layer": 48, "n_head": 25}
RAW_SETTINGS = [(1 << 20, 8), (4 << 20, 4), (16 << 20, 2)]  # bytes in a block, and threads in each direction


def build(**sizes: int) -> Any:
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(use_cache=False, **sizes))
    model.activation_checkpointing_enable()
    return model.train()


def launch(budget: str, overlap: bool | str = False) -> zcore.Engine:
    offload = {"name": "nvme", "overlap": overlap}
    return zcore.launch(device="cpu", placement="auto", offload=offload, host_memory=budget)


def train(engine: zcore.Engine | None, steps: int, checkpoint: bool = False, **sizes: int) -> tuple[Any, list[float]]:
    """With no engine, in plain PyTorch."""
    if engine is None:
        model = build(**sizes)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    else:
        with engine.init():
            model = build(**sizes)
        model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-5))
    tokens, losses = torch.randint(50257, (1, 64), generator=torch.Generator().manual_seed(1)), []
    for step in range(steps):
        torch.manual_seed(step)
        start, before = time.perf_counter(), disk_traffic()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if engine and checkpoint and step == 1:
            with tempfile.TemporaryDirectory() as folder:
                engine.save(folder, model=model, optimizer=optimizer)
                engine.load(folder, model=model, optimizer=optimizer)
        read, written = ((now - then) / 1e9 for now, then in zip(disk_traffic(), before, strict=True))
        print(
            f"  step {step}: loss {losses[-1]:.5f}, {time.perf_counter() - start:.1f} s, {read:.2f} GB read, "
            f"{written:.2f} GB written, peak RSS so far {peak_resident() / 1e9:.3f} GB",
            flush=True,
        )
    return model, losses


def ten_times(overlap: bool | str = False) -> None:
    print(f'GPT-2 XL with host_memory="2.5GB" and overlap={overlap!r}')
    with raw_rates() as measure:
        before = max(measure())
        model, _ = train(engine := launch("2.5GB", overlap), 5, False, **XL)
        engine.close()  # which waits for the last update
        print(f"  the disk's raw mixed rate was {before / 1e9:.2f} GB/s before, and {max(measure()) / 1e9:.2f} after")
    print(f"  {16 * model.num_parameters() / 1e9:.1f} GB of state in {peak_resident() / 1e9:.3f} GB")


def plain_result() -> None:
    print('GPT-2 124M with host_memory="1.4GB", saved and loaded in step 1; and then in plain PyTorch')
    with tempfile.TemporaryDirectory() as folder:
        with launch("1.4GB") as engine:  # its budget is the whole process's, so it must end before the reference starts
            model, losses = train(engine, steps=3, checkpoint=True)
            for name, weight in model.named_parameters():
                torch.save(weight.detach().clone(), Path(folder, name))
        reference, expected = train(None, steps=3)
        errors = (torch.load(Path(folder, name)) - weight.detach() for name, weight in reference.named_parameters())
        weights = max(error.abs().max().item() for error in errors)
    loss = max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))
    print(f"  the largest difference in a loss is {loss:.1e}, and in a weight {weights:.1e}")


def raw_rate(descriptor: int, size: int, block: int, threads: int) -> float:
    """Bytes a second, when a file is read and written once each, at the same time and with nothing else to do."""

    def work(index: int) -> None:
        write, lane = divmod(index, threads)
        for offset in range(lane * block, size, threads * block):
            (os.pwritev if write else os.preadv)(descriptor, [buffers[index]], (offset + write * size // 2) % size)

    buffers = [mmap.mmap(-1, block, flags=mmap.MAP_PRIVATE) for _ in range(2 * threads)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(block))
    start = time.perf_counter()
    with ThreadPoolExecutor(2 * threads) as pool:
        list(pool.map(work, range(2 * threads)))
    return 2 * size / (time.perf_counter() - start)


@contextlib.contextmanager
def raw_rates() -> Iterator[Callable[[], list[float]]]:
    """Gives a function that measures one for each of `RAW_SETTINGS`."""
    with tempfile.TemporaryDirectory() as folder:
        descriptor, size = os.open(Path(folder, "raw"), os.O_RDWR | os.O_CREAT | os.O_DIRECT), 1 << 30
        os.posix_fallocate(descriptor, 0, size)
        raw_rate(descriptor, size, *RAW_SETTINGS[0])  # so that all of the file has been written
        yield lambda: [raw_rate(descriptor, size, *each) for each in RAW_SETTINGS]
        os.close(descriptor)


def rate() -> None:
    print("The update of GPT-2 124M with AdamW's state on disk, against the disk's raw mixed rate")
    model = build()
    engine = zcore.launch(device="cpu", offload="nvme")
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
    tokens = torch.randint(50257, (1, 64))
    model(input_ids=tokens, labels=tokens).loss.backward()

    def update() -> float:
        start, before = time.perf_counter(), sum(disk_traffic())
        optimizer.step()
        return (sum(disk_traffic()) - before) / (time.perf_counter() - start)

    with raw_rates() as measure:
        update()  # which writes its file
        rounds = [[update(), *measure()] for _ in range(7)]
    ours, *raws = (statistics.median(column) for column in zip(*rounds, strict=True))
    ratios = [each[0] / each[1 + raws.index(max(raws))] for each in rounds]
    print(f"  update {ours / 1e9:.2f} GB/s; raw {[round(raw / 1e9, 2) for raw in raws]} GB/s")
    print(f"  {ours / max(raws):.0%} of the best; by round, {min(ratios):.0%} to {max(ratios):.0%}")


def overlap() -> None:
    print("64 layers of 1,024 x 1,024 on 64 rows, clipped, with one thread: seconds per step")
    torch.set_num_threads(1)

    def trainer(offload: Any) -> Callable[[], float]:
        engine, batch = zcore.launch(device="cpu", offload=offload), torch.randn(64, 1024)
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(64)))
        model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))

        def turn(steps: int = 4) -> float:
            """The first step waits for no update, so it is not timed. Nor does one run into another trainer's turn."""
            ends = []
            for _ in range(1 + steps):
                model(batch).square().mean().backward()
                engine.clip_grad_norm_(model, 1.0)
                optimizer.step()
                optimizer.zero_grad()
                ends.append(time.perf_counter())
            with torch.no_grad():
                model(batch)
            return (ends[-1] - ends[0]) / steps

        return turn

    offloads: dict[str, Any] = {"memory": "host", "disk": "nvme"}
    offloads |= {f"disk, overlap={each!r}": {"name": "nvme", "overlap": each} for each in (True, "backward")}
    turns = list(map(trainer, offloads.values()))
    rounds = [[turn() for turn in turns] for _ in range(6)][1:]
    for index, name in enumerate(offloads):
        seconds, ratios = [each[index] for each in rounds], [each[index] / each[0] for each in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {name}: {statistics.median(seconds):.2f}, {statistics.median(ratios):.2f} of memory's ({spread})")


PARTS: dict[str, Callable[[], None]] = {
    "ten-times": ten_times,
    "ten-times-overlapped": functools.partial(ten_times, True),
    "ten-times-in-backward": functools.partial(ten_times, "backward"),
    "plain-result": plain_result,
    "rate": rate,
    "overlap": overlap,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS)
    if part := parser.parse_args().part:
        PARTS[part]()
    else:
        for name in PARTS:
            subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    main()
