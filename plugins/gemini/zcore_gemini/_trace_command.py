"""`zcore trace`."""

import argparse
import functools
import importlib.util
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zcore
from zcore_gemini._arguments import add_model_arguments, writable

if TYPE_CHECKING:
    from zcore_gemini._targets import Target

_LABELS = 60  # the most module names that can be read along one axis


class Trace:
    """Run one forward and backward pass, and record the memory that each period needs besides the model."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add_model_arguments(parser)
        parser.add_argument("--device", help="default: the accelerator, if there is one")
        for option in ("--device-memory", "--host-memory"):
            size = functools.partial(zcore.parse_size, option)
            parser.add_argument(option, type=size, metavar="SIZE", help="also train in this, and show what that takes")
        parser.add_argument("-o", "--output", type=Path, default=Path("trace.json"), help="default: trace.json")
        parser.add_argument(
            "--plot", type=Path, nargs="?", const=True, metavar="FILE", help="draw it (default: the output, as .png)"
        )

    def run(self, arguments: argparse.Namespace) -> int:
        from zcore_gemini._targets import DTYPES, blaming, find
        from zcore_gemini._tracer import RuntimeMemTracer

        output = writable(arguments.output)
        plot = arguments.plot and writable(output.with_suffix(".png") if arguments.plot is True else arguments.plot)
        if plot:
            _check_plot(plot)
        target = find(arguments.model)
        with blaming(f"{target.name} could not be traced", "Check that it runs in plain PyTorch with this input."):
            workload = target.build(arguments.batch, arguments.sequence)
            dtype = None if arguments.precision == "fp32" else DTYPES[arguments.precision]
            tracer = RuntimeMemTracer(workload.model, dtype, arguments.device)
            tracer.backward(workload.loss(tracer))
        sizes = tracer.non_model_data_list()
        root = type(workload.model).__name__
        periods = [{"module": period.module or root, "backward": period.backward} for period in tracer.periods]
        found: dict[str, Any] = {"model": target.name, "non_model_data": sizes, "periods": periods}
        if arguments.device_memory is not None or arguments.host_memory is not None:
            del workload, tracer
            found["activations"] = _within_the_budget(target, arguments)
        report = json.dumps(found, indent=2)
        output.write_text(report + "\n")
        if plot:
            _draw(target.name, sizes, periods, plot)
        if arguments.json:
            print(report)
        else:
            peak = periods[sizes.index(max(sizes))]
            where = f"the {'backward' if peak['backward'] else 'forward'} pass of {peak['module']}"
            print(f"{len(sizes)} periods. The most non-model data is {zcore.format_size(max(sizes))}, in {where}.")
            if "activations" in found:
                print(_described(found["activations"]))
            print(f"Wrote {output}{f' and {plot}' if plot else ''}.")
        return 0


def _within_the_budget(target: "Target", arguments: argparse.Namespace) -> dict[str, dict[str, int]]:
    """What `activations="auto"` does to each block on one rank, in the second step with AdamW."""
    import attrs
    import torch

    from zcore_gemini import _torch_private as private
    from zcore_gemini._targets import blaming

    names = "device", "precision", "device_memory", "host_memory"
    settings = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    advice = "Check that it runs in plain PyTorch with this input."
    with blaming(f"{target.name} could not be trained", advice), zcore.launch(placement="auto", **settings) as engine:
        workload = target.build(arguments.batch, arguments.sequence)
        model, optimizer = engine.prepare(workload.model, torch.optim.AdamW(workload.model.parameters()))
        data = private.tree_map_only(torch.Tensor, lambda tensor: tensor.to(engine.device), workload.data)
        for _ in range(2):
            engine.backward(attrs.evolve(workload, data=data).loss(model))
            optimizer.step()
            optimizer.zero_grad()
        return engine.report()["activations"]


def _described(blocks: dict[str, dict[str, int]]) -> str:
    if not blocks:
        return "It fits that budget with its activations left alone."
    lines = (
        f"  {block}: {', '.join(f'{zcore.format_size(size)} {way}' for way, size in ways.items())}"
        for block, ways in blocks.items()
    )
    return "\n".join(["To fit that budget:", *lines])


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise zcore.ZcoreError('--plot needs matplotlib. Install it with: pip install "zcore-gemini[plot]"')
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise zcore.ZcoreError(f"--plot cannot write {path}. Give a name that ends in .png, .svg or .pdf.")


def _draw(title: str, sizes: list[int], periods: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 6), layout="constrained")
    axes = figure.subplots()
    for label, backward in (("forward", False), ("backward", True)):
        places = [place for place, period in enumerate(periods) if period["backward"] == backward]
        axes.bar(places, [sizes[place] for place in places], width=0.9 if len(sizes) <= _LABELS else 1, label=label)
    stride = -(-len(sizes) // _LABELS)
    ticks = range(sizes.index(max(sizes)) % stride, len(sizes), stride)  # the peak is always named
    axes.set_xticks(ticks, [periods[place]["module"] for place in ticks], rotation=90, fontsize=7)
    axes.yaxis.set_major_formatter(lambda size, _: zcore.format_size(size))
    axes.set(title=title, ylabel="non-model data")
    axes.legend()
    figure.savefig(path)
