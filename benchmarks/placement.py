"""Counts the bytes that a step moves between host and device, against the device's memory.

It runs on the simulated device, so the counts are exact and say nothing of time.
"""

import argparse
import functools
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import zcore
from zcore_zoo import simdevice, spawn

CONFIG = GPT2Config(vocab_size=256, n_positions=16, n_embd=128, n_layer=32, n_head=2, use_cache=False)
SHARES = (0.1, 0.15, 0.25, 0.375, 0.5, 0.75, 1.0, 1.25)  # of the training state
BYTES_PER_PARAMETER = {"fp32": 16, "bf16": 18}
WARM_UP = 2


def moved(placement: str, precision: str, share: float) -> float:
    """In one step, for each byte of training state."""
    device = simdevice.install()
    torch.manual_seed(0)
    model = GPT2LMHeadModel(CONFIG)
    state = model.num_parameters() * BYTES_PER_PARAMETER[precision]
    simdevice.set_capacity(int(share * state))
    engine = zcore.launch(placement=placement, precision=precision)
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
    tokens = torch.randint(CONFIG.vocab_size, (1, 8)).to(device)
    for _ in range(WARM_UP + 1):
        before = simdevice.moved()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return (simdevice.moved() - before) / state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, help="an image file to draw the counts in")
    options = parser.parse_args()
    simdevice.build()
    curves = {}
    print(f"{'device memory / state':24}{''.join(f'{share:7g}' for share in SHARES)}")
    for precision in BYTES_PER_PARAMETER:
        (on_host,) = spawn(functools.partial(moved, "host", precision, SHARES[0]), 1)
        curves[f"host, {precision}"] = [on_host] * len(SHARES)
        curves[f"auto, {precision}"] = [spawn(functools.partial(moved, "auto", precision, s), 1)[0] for s in SHARES]
    for name, curve in curves.items():
        print(f"{name:24}{''.join(f'{value:7.3f}' for value in curve)}")
    if options.plot:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3.4), layout="constrained")
        axes = figure.subplots()
        for index, (name, curve) in enumerate(curves.items()):
            axes.plot(SHARES, curve, "o-" if name.startswith("auto") else "--", color=f"C{index // 2}", label=name)
        axes.set(xlabel="device memory / training state", ylabel="bytes moved per step / training state", xlim=0)
        axes.legend()
        figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
