"""Compares `zcore plan` with the engine's measured peak and traffic on the simulated device, and prints the table."""

import argparse
import contextlib
import functools
import io
import itertools
import json
import tempfile
from typing import Any, NamedTuple

import torch
import transformers

import zcore
from zcore_zoo import simdevice, spawn

RANKS, BATCH, SEQUENCE = 2, 2, 64
LINK = 30_000_000  # bytes a second: so slow that recomputing beats a transfer, as it should on a GPU
POSITIONS = 1024  # for the search for the longest sequence
_COMMON = {"vocab_size": 2000, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "GPT-2": ("GPT2LMHeadModel", {"use_cache": False}),
    "BERT": ("BertForMaskedLM", {"intermediate_size": 512}),
    "Llama": ("LlamaForCausalLM", {"intermediate_size": 352, "num_key_value_heads": 2, "use_cache": False}),
    "Gemma 2": ("Gemma2ForCausalLM", {"intermediate_size": 512, "head_dim": 32, "use_cache": False}),
    "Mixtral": ("MixtralForCausalLM", {"intermediate_size": 176, "num_key_value_heads": 2, "use_cache": False}),
}
DENSE = ("GPT-2", "BERT", "Llama")


class Row(NamedTuple):
    """One job whose plan is compared with its measured peak."""

    shape: str
    precision: str
    checkpointing: bool
    stage: int
    placement: str = "device"
    device_memory: int = 10**9
    micro_batches: int = 1
    divides_experts: bool = False
    sequence: int = SEQUENCE
    device: str = "sim"
    """On the CPU the budget counts tensors alone, and activations have no other tier to move to."""
    batch: int = BATCH


LONGEST = [
    Row(shape, precision, False, 3, "auto", 16_000_000)
    for shape, precision in (("GPT-2", "fp32"), ("BERT", "bf16"), ("Llama", "fp32"), ("Llama", "bf16-mixed"))
]
LONGEST += [Row(shape, "fp32", False, 3, "auto", 60_000_000, device="cpu", batch=16) for shape in SHAPES]


def configure(shape: str, positions: int) -> tuple[Any, Any]:
    name, sizes = SHAPES[shape]
    cls = getattr(transformers, name)
    return cls, cls.config_class(**_COMMON, **_SIZES, **sizes, max_position_embeddings=positions)


@functools.cache
def _plan(shape: str, *flags: str, positions: int) -> dict[str, Any]:
    command, parser = zcore.installed("commands")["plan"](), argparse.ArgumentParser()
    parser.set_defaults(json=True)
    command.add_arguments(parser)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        configure(shape, positions)[1].save_pretrained(folder)
        command.run(parser.parse_args([folder, f"--output={folder}/zcore.toml", f"--ranks={RANKS}", *flags]))
    return json.loads(printed.getvalue())


def _flags(row: Row) -> list[str]:
    flags = [f"--device={row.device}", f"--precision={row.precision}"]
    flags += [f"--batch={row.batch}", f"--sequence={row.sequence}"]
    if row.device == "cpu":
        return [*flags, f"--host-memory={row.device_memory}", "--process-memory=0"]
    return [*flags, f"--device-memory={row.device_memory}"]


def planned(row: Row) -> tuple[int, int]:
    """The device's peak, and the bytes between it and the host."""
    flags = [*_flags(row), f"--micro-batches={row.micro_batches}", "--quick"]
    flags += ["--checkpointing"] * row.checkpointing + [f"--expert-size={RANKS}"] * row.divides_experts
    options = _plan(row.shape, *flags, positions=row.sequence)["options"]
    (option,) = (each for each in options if (each["stage"], each["placement"]) == (row.stage, row.placement))
    return option["peak"]["device"], option["moved"]["host"]


def measured(row: Row, positions: int | None = None, link: int | None = LINK) -> tuple[int, int]:
    """The same, of the third step, on the rank that has most."""
    cls, config = configure(row.shape, positions or row.sequence)

    def rank() -> tuple[int, int]:
        simdevice.install()
        simdevice.set_link_rate(link if row.placement == "auto" else None)
        model = cls(config)
        if row.checkpointing:
            model.activation_checkpointing_enable()
        optimizer = torch.optim.AdamW(model.parameters())
        names = "stage", "precision", "placement", "device", "device_memory"
        settings = {name: getattr(row, name) for name in names}
        with zcore.launch(**settings, topology="expert" if row.divides_experts else "data") as engine:
            engine.prepare(model, optimizer)
            tokens = torch.randint(config.vocab_size, (row.batch, row.sequence)).to(row.device)
            for _ in range(3):
                simdevice.reset_peak()
                before = simdevice.moved()
                for _ in range(row.micro_batches):
                    model(input_ids=tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            return simdevice.peak(), simdevice.moved() - before

    simdevice.build()
    return max(spawn(rank, RANKS))


def planned_longest(row: Row) -> int:
    return _plan(row.shape, *_flags(row), positions=POSITIONS)["longest_sequence"]


def trains(row: Row, sequence: int) -> bool:
    try:
        measured(row._replace(sequence=sequence), POSITIONS, link=None)
    except zcore.ZcoreError as error:
        if "nothing left to evict" not in str(error):  # one rank's error may quote another's
            raise
        return False
    return True


def measured_longest(row: Row, near: int) -> int:
    """To within 2%, between half of `near` and twice it."""
    fitting, failing = near // 2, 2 * near
    while failing > 1.02 * fitting:
        middle = round((fitting * failing) ** 0.5)
        fitting, failing = (middle, failing) if trains(row, middle) else (fitting, middle)
    return fitting


def rows() -> list[Row]:
    table = [Row(*each) for each in itertools.product(DENSE, ("fp32", "bf16"), (False, True), (1, 2, 3))]
    for shape in DENSE:
        table += [
            Row(shape, "fp32", False, 3, sequence=512),
            Row(shape, "fp32", True, 3, "host"),
            Row(shape, "bf16", False, 2, "host"),
            Row(shape, "fp32", True, 3, "auto", 10_000_000),
            Row(shape, "bf16", False, 3, "auto"),
            Row(shape, "fp32", False, 3, "auto", 6_000_000),
            Row(shape, "fp32", False, 3, "auto", 17_000_000),
            Row(shape, "bf16", False, 3, "auto", 24_000_000, sequence=256),
            Row(shape, "fp32", False, 3, "auto", 80_000_000, sequence=512),
            Row(shape, "bf16-mixed", False, 3),
            Row(shape, "bf16-mixed", True, 2, "host"),
        ]
    table += [Row("Mixtral", "fp32", False, 3, divides_experts=divides) for divides in (False, True)]
    return [*table, Row("GPT-2", "bf16", True, 1, micro_batches=2), Row("Llama", "bf16", True, 3, "static", 10**9, 3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth row")
    arguments = parser.parse_args()
    chosen = rows()[:: arguments.every]
    transformers.logging.set_verbosity_error()
    print("| Shape | Precision | Checkpointing | Stage | Placement | Peak, MB: planned | measured | Error ", end="")
    print(f"| Moved, MB: planned | measured |\n{'|---' * 10}|")
    worst = 0.0
    for row in chosen:
        (peak, moved), (real_peak, real_moved) = planned(row), measured(row)
        worst = max(worst, abs(peak / real_peak - 1))
        placement = row.placement + f" in {zcore.format_size(row.device_memory)}" * (row.placement == "auto")
        placement += f", {row.sequence} tokens" * (row.sequence != SEQUENCE)
        placement += ", experts divided" * row.divides_experts
        placement += f", {row.micro_batches} micro-batches" * (row.micro_batches > 1)
        print(
            f"| {row.shape} | {row.precision} | {'yes' if row.checkpointing else 'no'} | {row.stage} | {placement} "
            f"| {peak / 1e6:.2f} | {real_peak / 1e6:.2f} | {peak / real_peak - 1:+.1%} "
            f"| {moved / 1e6:.2f} | {real_moved / 1e6:.2f} |",
            flush=True,
        )
    print(f"\nThe largest error in a peak is {worst:.1%}.")
    print(f"\n| Shape | Precision | Device | Budget | Longest sequence: planned | measured | Error |\n{'|---' * 7}|")
    for row in LONGEST[:: arguments.every]:
        planned_length = planned_longest(row)
        length = measured_longest(row, planned_length)
        print(
            f"| {row.shape} | {row.precision} | {row.device} | {zcore.format_size(row.device_memory)} "
            f"| {planned_length} | {length} | {planned_length / length - 1:+.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
