"""`zcore plan`."""

import argparse
import functools
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

import zcore
from zcore import format_size
from zcore_gemini._arguments import add_model_arguments, count, writable
from zcore_gemini._plan.adapters import QUANTIZATIONS
from zcore_gemini._plan.advice import remedies, shortfall
from zcore_gemini._plan.job import AUTOCAST, KERNELS, OPTIMIZERS, PROCESS, UNLIMITED, Job
from zcore_gemini._plan.longest import longest_sequence
from zcore_gemini._plan.option import Option
from zcore_gemini._plan.options import best, options
from zcore_gemini._plan.recording import record
from zcore_gemini._targets import find

_HEADER = "# Written by zcore plan"


class Plan:
    """Predict each stage's and placement's memory and traffic without allocating the model, and choose the best."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add_model_arguments(parser, AUTOCAST)
        parser.add_argument("--keep-fp32", action="append", default=[], metavar="PATTERN", help="may be repeated")
        parser.add_argument("--ranks", type=count("--ranks"), default=1)
        parser.add_argument("--expert-size", type=count("--expert-size"), help='plan topology="expert" with this size')
        parser.add_argument("--micro-batches", type=count("--micro-batches"), default=1, help="backwards in a step")
        for option, meaning in (
            ("--device-memory", "each rank's, such as 80GB (default: no limit)"),
            ("--host-memory", "each rank's, with the process itself (default: no limit)"),
            ("--process-memory", f"what a rank holds there before it builds a model (default: {format_size(PROCESS)})"),
            ("--disk", 'the room that each rank has for offload="nvme" (default: none)'),
            ("--unit-size", "as the setting unit_size"),
        ):
            parser.add_argument(option, type=functools.partial(zcore.parse_size, option), metavar="SIZE", help=meaning)
        parser.set_defaults(process_memory=PROCESS)
        parser.add_argument(
            "--device", choices=list(KERNELS), help="default: cuda if there is an accelerator or a --device-memory"
        )
        parser.add_argument("--reduce-dtype", choices=["fp32", "bf16"], default="fp32")
        parser.add_argument("--checkpointing", action="store_true", help="recompute each block's activations")
        parser.add_argument("--optimizer", choices=list(OPTIMIZERS), default="adamw")
        parser.add_argument("--quantize", type=str.lower, choices=list(QUANTIZATIONS), help="with bitsandbytes")
        parser.add_argument("--lora", type=count("--lora"), metavar="RANK", help="train only an adapter, with peft")
        parser.add_argument("--quick", action="store_true", help="do not search for the longest sequence that fits")
        parser.add_argument("-o", "--output", type=Path, help="the settings file (default: zcore.toml)")

    def run(self, arguments: argparse.Namespace) -> int:
        job, output = _job(arguments), writable(arguments.output or _default_output())
        target = find(arguments.model)
        recording = record(target, job)
        found = options(recording, job)
        chosen = best(found)
        parameters = recording.parameters
        summary = (
            f"{target.name}: {parameters:,} parameters, {job.ranks} x {job.device}, {job.precision}, {job.optimizer}, "
            f"{job.micro_batches} x input {list(recording.input_shape)}{', checkpointing' * job.checkpointing}"
        )
        report: dict[str, Any] = {"model": target.name, "parameters": parameters, "device": job.device}
        report |= {"options": [_described(option) for option in found], "best": None}
        if chosen is not None:
            settings = _settings(job, chosen)
            lines = [f"{key} = {_toml(value)}" for key, value in settings.items()]
            output.write_text("\n".join([f"{_HEADER} for {summary}", *lines, ""]), encoding="utf-8")
            report |= {"best": _described(chosen), "settings": settings, "output": str(output)}
            verdict = f"The best is {chosen.label}. Wrote {output}."
        else:
            report |= {"shortfall": shortfall(found), "would_fit": list(remedies(target, recording, job, found))}
            verdict = "\n  ".join([f"{report['shortfall']}\nIt would fit with any one of:", *report["would_fit"]])
        if chosen is not None and chosen.activations:
            done = " and ".join(f"{format_size(size)} {way}" for way, size in chosen.activations.items())
            verdict += f"\nIts activations do not fit as they are: it has {done}."
        longest = (
            longest_sequence(target, job, recording.sequence) if recording.sequence and not arguments.quick else None
        )
        report["longest_sequence"] = longest
        if longest:
            verdict += f"\nThe longest sequence that fits is about {longest:,}."
        text = f"{summary}\nBytes are for one rank and one step.\n\n{_table(found, chosen)}\n\n{verdict}"
        print(json.dumps(report, indent=2) if arguments.json else text)
        return int(chosen is None)


def _job(arguments: argparse.Namespace) -> Job:
    accelerated = arguments.device_memory is not None or torch.accelerator.is_available()
    device = arguments.device or ("cuda" if accelerated else "cpu")
    limits = {"device": arguments.device_memory, "host": arguments.host_memory}
    if device == "cpu" and limits.pop("device") is not None:
        raise zcore.ZcoreError("On the CPU the device is the host. Give --host-memory, and no --device-memory.")
    limits |= {} if arguments.disk is None else {"disk": arguments.disk}
    same = [field.name for field in attrs.fields(Job) if field.name not in ("device", "capacities", "on_disk")]
    return Job(
        device=device,
        capacities={tier: UNLIMITED if limit is None else limit for tier, limit in limits.items()},
        **{name: getattr(arguments, name) for name in same},
    )


def _default_output() -> Path:
    path = Path("zcore.toml")
    if path.is_file() and not path.read_bytes().startswith(_HEADER.encode()):
        raise zcore.ZcoreError(f"{path} is not from an earlier plan. Name another file with --output, or this one.")
    return path


def _settings(job: Job, option: Option) -> dict[str, Any]:
    settings: dict[str, Any] = {"stage": option.stage, "precision": job.precision, "placement": option.placement}
    settings |= {"device": "cpu"} if job.device == "cpu" else {}
    settings |= {"keep_fp32": list(job.keep_fp32)} if job.keep_fp32 else {}
    settings |= {"reduce_dtype": job.reduce_dtype} if job.reduce_dtype != "fp32" else {}
    settings |= {} if option.on_disk is None else {"offload": {"name": "nvme", "fraction": option.on_disk}}
    settings |= {} if job.expert_size is None else {"topology": {"name": "expert", "size": job.expert_size}}
    sizes = {f"{tier}_memory": job.capacities.get(tier) for tier in ("device", "host")} | {"unit_size": job.unit_size}
    return settings | {key: _exactly(size) for key, size in sizes.items() if size is not None and size != UNLIMITED}


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{key} = {_toml(each)}' for key, each in value.items())} }}"
    return json.dumps(value)


def _exactly(size: int) -> str | int:
    return format_size(size) if zcore.parse_size("size", format_size(size)) == size else size


def _described(option: Option) -> dict[str, Any]:
    fields = (
        "stage",
        "placement",
        "on_disk",
        "fits",
        "tight",
        "peak",
        "holds",
        "moved",
        "between_ranks",
        "activations",
    )
    return {name: getattr(option, name) for name in fields}


def _table(found: Sequence[Option], chosen: Option | None) -> str:
    tiers = list(found[0].peak)
    links = [f"{near}<->{far}" for near, far in itertools.pairwise(tiers)]
    rows = [["stage", "placement", *(f"{tier} peak" for tier in tiers), *links, "between ranks", "fits"]]
    for option in found:
        sizes = [*option.peak.values(), *option.moved.values(), option.between_ranks]
        fits = ("barely" if option.tight else "yes" if option.fits else "no") + ", best" * (option is chosen)
        placement = option.placement + ("" if option.on_disk is None else f", nvme {option.on_disk:g}")
        rows.append([str(option.stage), placement, *map(format_size, sizes), fits])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<<" + ">" * (len(widths) - 3) + "<"
    lines = ("  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, aligns, widths, strict=True)).rstrip() for row in rows)
    return "\n".join(lines)
