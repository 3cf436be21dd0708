"""`zcore export`."""

import argparse
import contextlib
import functools
import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from zcore import ZcoreError, format_size, local_path
from zcore._builtin.checkpoints import folder, manifest, tensorfile
from zcore._builtin.checkpoints.folder import contents_of
from zcore._builtin.checkpoints.reader import Checkpoint, Saved
from zcore._builtin.checkpoints.tensorfile import Item, name_of
from zcore._builtin.model_libraries import CONFIGS
from zcore._torch.layout import Layout

_PIECE = 1 << 22  # elements
_PARTIAL = ".zcore-partial"
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Export:
    """Write a checkpoint's model as one ordinary safetensors file, with its config if it is from transformers."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("checkpoint")
        parser.add_argument("out", help="a new or empty folder")
        parser.add_argument("--model", metavar="NAME", help="its keyword in engine.save, if there were several")
        parser.add_argument("--precision", choices=list(_DTYPES), help="of the weights (default: as they were saved)")

    def run(self, arguments: argparse.Namespace) -> int:
        checkpoint = Checkpoint(local_path("The checkpoint", arguments.checkpoint))
        out = local_path("The output", arguments.out).resolve()
        names = checkpoint.names("model")
        if arguments.model not in names and (arguments.model or len(names) != 1):
            raise ZcoreError(f"The models in {checkpoint.folder}: {', '.join(names) or 'none'}. Name one with --model.")
        name = arguments.model or names[0]
        if out.exists() and (not out.is_dir() or contents_of(out) - {_PARTIAL}):
            raise ZcoreError(f"{out} already holds something. Give a new or empty folder.")
        if checkpoint.entry(name).get("transformers", {}).get("adapter"):
            raise ZcoreError(
                f'"{name}" has a peft adapter, so from_pretrained would not find its weights. Use the adapter that '
                "the Trainer or save_pretrained writes, or load the checkpoint and merge it with peft."
            )
        checkpoint.verify([name])
        with manifest.reading(checkpoint.folder):
            tables, notes = checkpoint.state(name, 0), checkpoint.entry(name).get("transformers", {})
            quantized = tables.get("inner", {})
            items = _items(tables["state"], quantized, notes.get("tied", {}), _DTYPES.get(arguments.precision))
        if "config" in notes:
            floating = (name_of(item.dtype) for item in items.values() if item.dtype.is_floating_point)
            notes["config"]["dtype"] = next(floating, None)
        with _new_files(out) as staging:
            size, _ = tensorfile.write(staging / "model.safetensors", items, {"format": "pt"})
            for key in notes.keys() & CONFIGS:
                (staging / f"{key}.json").write_text(json.dumps(notes[key], indent=2), "ascii")
        report = {"output": str(out), "tensors": len(items), "bytes": size, "files": sorted(contents_of(out))}
        print(json.dumps(report) if arguments.json else f"Wrote {len(items)} tensors, {format_size(size)}, to {out}.")
        return 0


def _items(
    state: Mapping[str, Any], quantized: Collection[str], tied: Mapping[str, str], precision: torch.dtype | None
) -> dict[str, Item]:
    items = {}
    for key, saved in state.items():
        if not isinstance(saved, Saved) or not tensorfile.is_standard(saved.dtype):
            raise ZcoreError(f"{key} is not a dense tensor of a dtype that safetensors has, so it cannot be exported.")
        if key not in tied or getattr(state.get(tied[key]), "key", None) != saved.key:
            is_weight = saved.dtype.is_floating_point and saved.about.get("parameter") and key not in quantized
            dtype = precision if precision and is_weight else saved.dtype
            items[key] = Item(dtype, saved.shape, functools.partial(_pieces, saved, dtype))
    return items


def _pieces(saved: Saved, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    if not saved.layout.agrees_with(Layout.in_order(saved.shape, range(len(saved.shape)))):
        yield saved.whole().to(dtype).flatten()
        return
    for start in range(0, saved.shape.numel(), _PIECE):
        piece = torch.empty(min(_PIECE, saved.shape.numel() - start), dtype=saved.dtype)
        saved.read(start, piece)
        yield piece.to(dtype)


@contextlib.contextmanager
def _new_files(out: Path) -> Iterator[Path]:
    staging = out / _PARTIAL if out.exists() else folder.staging_for(out)
    try:
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        yield staging
        for source, target in [(f, out / f.name) for f in staging.iterdir()] if out.exists() else [(staging, out)]:
            source.rename(target)
    except OSError as error:
        raise ZcoreError(f"{out} cannot be written: {error}.") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
