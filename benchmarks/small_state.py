"""Adam's moments in bf16 and in 8 bits, beside fp32 and other libraries' 8-bit Adams: their error and their speed.

Each part runs on one CPU rank. Files go to the temporary folder, which TMPDIR sets.
"""

import argparse
import copy
import pydoc_data.topics
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import bitsandbytes
import torch
import torchao.optim
import transformers
from process import disk_traffic

import zcore

STATES = ("fp32", "bf16", "8bit")
PEERS = {"bitsandbytes": bitsandbytes.optim.AdamW8bit, "torchao": torchao.optim.AdamW8bit}
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "".join(pydoc_data.topics.topics.values())  # Python's language reference


def with_adam(model: Any, way: str, offload: str = "host", **options: float) -> Any:
    """An optimizer. The way is a state of zcore's, a peer, or "torch"."""
    optimizer = PEERS.get(way, torch.optim.AdamW)(model.parameters(), weight_decay=0.01, **options)
    if way in STATES:
        zcore.launch(device="cpu", offload={"name": offload, "state": way}).prepare(model, optimizer)
    return optimizer


def batches(tokens: torch.Tensor, count: int, rows: int, length: int) -> Iterator[torch.Tensor]:
    for starts in torch.randint(len(tokens) - length, (count, rows), generator=torch.Generator().manual_seed(0)):
        yield torch.stack([tokens[start : start + length] for start in starts])


def train(model: Any, optimizer: Any, data: Iterable[torch.Tensor]) -> None:
    for batch in data:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def flat(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in model.state_dict().values()])


def error() -> None:
    print("SmolLM2-135M after 10 steps: the distance from torch's AdamW, over the distance that it moved")
    start = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(PRETRAINED)(TEXT[:20_000], return_tensors="pt").input_ids[0]

    def trained(way: str) -> torch.Tensor:
        train(model := copy.deepcopy(start), with_adam(model, way, lr=2e-5), batches(tokens, 10, 1, 64))
        return flat(model)

    expected = trained("torch")
    moved = torch.dist(expected.double(), flat(start).double())
    for way in (*STATES, "bitsandbytes"):
        print(f"  {way}: {torch.dist(trained(way).double(), expected.double()) / moved:.2%}", flush=True)


def text() -> None:
    """Training amplifies any difference. So "nudged" is fp32 from weights that start about a thousandth away."""
    print("A Llama of width 128 after 300 steps on the bytes of Python's reference: the loss on text that is held out")
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4}
    tokens = torch.tensor(list(TEXT.encode()))
    seen, held_out = tokens.split(len(tokens) * 9 // 10)
    test = next(batches(held_out, 1, 128, 128))
    for seed in range(3):
        losses = {}
        for way in (*STATES, "nudged"):
            torch.manual_seed(seed)
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=4))
            for weight in model.parameters() if way == "nudged" else ():
                weight.data.mul_(1 + torch.randn_like(weight) / 1000)
            optimizer = with_adam(model, way, lr=1e-3)
            schedule = transformers.get_scheduler("linear", optimizer, num_warmup_steps=30, num_training_steps=300)
            for batch in batches(seen, 300, 4, 128):
                train(model, optimizer, [batch])
                schedule.step()
            with torch.no_grad():
                losses[way] = model(test, labels=test).loss.item()
        shown = (f"{way} {loss:.4f} ({loss / losses['fp32'] - 1:+.2%})" for way, loss in losses.items())
        print(f"  seed {seed}: {', '.join(shown)}", flush=True)


def fine_tuning() -> None:
    print("SmolLM2-135M after 300 steps on Python's reference: the loss on text that is held out")
    start = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(PRETRAINED).encode(TEXT, verbose=False))
    seen, held_out = tokens.split(len(tokens) * 9 // 10)

    def loss_of(model: Any) -> float:
        with torch.no_grad():
            return statistics.mean(model(rows, labels=rows).loss.item() for rows in batches(held_out, 8, 4, 64))

    print(f"  at the start: {loss_of(start):.4f}", flush=True)
    for way in ("fp32", "8bit"):
        train(model := copy.deepcopy(start), with_adam(model, way, lr=2e-5), batches(seen, 300, 1, 64))
        print(f"  {way}: {loss_of(model):.4f}", flush=True)


def updater(way: str, offload: str) -> Callable[[], tuple[float, int]]:
    """A function that gives the seconds of one update, and the bytes that it moved to and from the disk."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(24)))
    optimizer = with_adam(model, way, offload)
    model(torch.randn(8, 2048)).square().mean().backward()

    def update() -> tuple[float, int]:
        start, before = time.perf_counter(), sum(disk_traffic())
        optimizer.step()
        return time.perf_counter() - start, sum(disk_traffic()) - before

    return update


def compare_updates(ways: tuple[str, ...], offload: str, rounds: int) -> None:
    """They take turns, in alternating order, after two rounds of warm-up."""
    updates = {way: updater(way, offload) for way in ways}
    found = [{way: updates[way]() for way in ways[:: (-1) ** index]} for index in range(2 + rounds)][2:]
    for way in ways:
        seconds, size = (statistics.median(each[way][column] for each in found) for column in (0, 1))
        ratios = [each[way][0] / each["fp32"][0] for each in found]
        spread = f"{statistics.median(ratios):.2f} of fp32's ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"  {way}: {seconds * 1e3:.0f} ms, {spread}, {size / 1e6:.0f} MB moved", flush=True)


def memory() -> None:
    print(f"An update of 100M weights in memory, on {torch.get_num_threads()} threads")
    compare_updates((*STATES, *PEERS), "host", 7)


def disk() -> None:
    print(f"An update of 100M weights with the moments on disk, on {torch.get_num_threads()} threads")
    compare_updates(STATES, "nvme", 15)


PARTS = {"error": error, "text": text, "fine-tuning": fine_tuning, "memory": memory, "disk": disk}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    for part in parser.parse_args().parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
