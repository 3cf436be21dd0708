"""`zcore trace`."""

import argparse
import importlib.util
import json
from pathlib import Path
from typing import Any

import zcore
from zcore_gemini._arguments import add_model_arguments, writable

_LABELS = 60  # the most module names that can be read along one axis


class Trace:
    """Run one forward and backward pass, and record the memory that each period needs besides the model."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        add_model_arguments(parser)
        parser.add_argument("--device", help="default: the accelerator, if there is one")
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
        report = json.dumps({"model": target.name, "non_model_data": sizes, "periods": periods}, indent=2)
        output.write_text(report + "\n")
        if plot:
            _draw(target.name, sizes, periods, plot)
        if arguments.json:
            print(report)
        else:
            peak = periods[sizes.index(max(sizes))]
            where = f"the {'backward' if peak['backward'] else 'forward'} pass of {peak['module']}"
            print(f"{len(sizes)} periods. The most non-model data is {zcore.format_size(max(sizes))}, in {where}.")
            print(f"Wrote {output}{f' and {plot}' if plot else ''}.")
        return 0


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
