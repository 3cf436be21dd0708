"""`zcore export`."""

import argparse
import contextlib
import fnmatch
import functools
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from zcore import ZcoreError, format_size, parse_size
from zcore._builtin.checkpoints import adapters, drafts, manifest, tensorfile
from zcore._builtin.checkpoints.places import LocalPlace, Place
from zcore._builtin.checkpoints.reader import Checkpoint, Saved
from zcore._builtin.checkpoints.remote import place_at
from zcore._builtin.checkpoints.tensorfile import Content, Item, name_of
from zcore._builtin.model_libraries import CONFIGS

_PARTIAL = ".zcore-partial"
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TOKENIZER = (
    *("tokenizer.*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("vocab.*", "merges.txt", "bpe.codes", "*.model", "*.spm", "*.tiktoken", "tekken.json", "*processor_config.json"),
)


class Export:
    """Write a checkpoint's model or adapter as ordinary safetensors, with its config and its tokenizer."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("checkpoint", help="a folder or a URL")
        parser.add_argument("out", help="a new or empty folder, or such a URL")
        parser.add_argument("--model", metavar="NAME", help="its keyword in engine.save, if there were several")
        parser.add_argument("--precision", choices=list(_DTYPES), help="of the weights (default: as they were saved)")
        parser.add_argument("--merge", action="store_true", help="write the whole model with its adapter merged in")
        parser.add_argument("--max-file-size", default="5GB", metavar="SIZE", help="of a model's files (default: 5GB)")

    def run(self, arguments: argparse.Namespace) -> int:
        limit = parse_size("--max-file-size", arguments.max_file_size)
        checkpoint = Checkpoint(place_at("The checkpoint", arguments.checkpoint))
        out = place_at("The output", arguments.out)
        out = LocalPlace(out.path.resolve()) if isinstance(out, LocalPlace) else out
        names = checkpoint.names("model")
        if arguments.model not in names and (arguments.model or len(names) != 1):
            raise ZcoreError(f"The models in {checkpoint.folder}: {', '.join(names) or 'none'}. Name one with --model.")
        name = arguments.model or names[0]
        with _writing(out):
            if out.size() is not None or (out.names() or set()) - {_PARTIAL}:
                raise ZcoreError(f"{out} already holds something. Give a new or empty folder.")
        with manifest.reading(checkpoint.folder):
            weights, texts = _plan(checkpoint, name, arguments.merge, _DTYPES.get(arguments.precision), limit)
            copies = _tokenizer_beside(checkpoint.folder)
        checkpoint.verify([name])
        with _writing(out), _new_files(out) as staging:
            size = 0
            for file, items in weights.items():
                size += Content(file, items, {"format": "pt"}).write_to(staging / file)["bytes"]
            for file, original in copies.items():
                (staging / file).parent.make_folder()
                (staging / file).write(original.size() or 0, lambda is_last: original.chunks())  # noqa: B023
            for file, content in texts.items():  # last, since they are what a loader looks for
                (staging / file).write_bytes(json.dumps(content, indent=2).encode("ascii"))
        count = sum(map(len, weights.values()))
        report = {"output": str(out), "tensors": count, "bytes": size, "files": sorted([*weights, *copies, *texts])}
        print(json.dumps(report) if arguments.json else f"Wrote {count} tensors, {format_size(size)}, to {out}.")
        return 0


def _plan(
    checkpoint: Checkpoint, name: str, merges: bool, precision: torch.dtype | None, limit: int
) -> tuple[dict[str, dict[str, Item]], dict[str, Any]]:
    """The files of tensors and those of JSON, by name."""
    tables, notes = checkpoint.state(name, 0), checkpoint.entry(name).get("transformers", {})
    state, adapter, tied = tables["state"], notes.get("peft", {}), notes.get("tied", {})
    if notes.get("adapter") and "keys" not in adapter:
        why = adapter.get("obstacle", "the checkpoint does not describe it")
        raise ZcoreError(
            f'"{name}" has a peft adapter that cannot be exported: {why}. {adapters.BY_PEFT} save_pretrained or '
            "merge_and_unload."
        )
    if merges and not adapter:
        raise ZcoreError(f'"{name}" has no adapter to merge. Leave out --merge.')
    if adapter and not merges:
        items = _items({new: state[old] for new, old in adapter["keys"].items()}, (), {}, precision)
        return {"adapter_model.safetensors": items}, {"adapter_config.json": adapter["config"]}
    state = adapters.without_adapter(state, adapter) if merges else state
    items = _items(state, tables.get("inner", {}), tied, precision)
    is_untied = merges and not items.keys().isdisjoint(tied)  # the adapter has made two differ
    if is_untied:  # one setting ties all of them, or none
        items = _items(state, tables.get("inner", {}), {}, precision)
    if "config" in notes:
        floating = (name_of(item.dtype) for item in items.values() if item.dtype.is_floating_point)
        notes["config"]["dtype"] = next(floating, None)
        if is_untied:
            notes["config"]["tie_word_embeddings"] = False
    weights, index = _split(items, limit)
    return weights, index | {f"{key}.json": notes[key] for key in CONFIGS if key in notes}


def _items(
    state: Mapping[str, Any], quantized: Collection[str], tied: Mapping[str, str], precision: torch.dtype | None
) -> dict[str, Item]:
    items = {}
    for key, value in state.items():
        saved = value.base if isinstance(value, adapters.Merged) else value
        if not isinstance(saved, Saved) or not tensorfile.is_standard(saved.dtype):
            raise ZcoreError(f"{key} is not a dense tensor of a dtype that safetensors has, so it cannot be exported.")
        is_weight = saved.dtype.is_floating_point and saved.about.get("parameter") and key not in quantized
        dtype = precision if precision and is_weight else saved.dtype
        if isinstance(value, adapters.Merged):
            items[key] = value.item(dtype)
        elif key not in tied or getattr(state.get(tied[key]), "key", None) != saved.key:
            items[key] = Item(dtype, saved.shape, functools.partial(_pieces, saved, dtype))
    return items


def _pieces(saved: Saved, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    return (piece.to(dtype) for piece in saved.in_pieces())


def _split(items: Mapping[str, Item], limit: int) -> tuple[dict[str, dict[str, Item]], dict[str, Any]]:
    """The files, and any index, as transformers names them. A tensor above the limit has a file to itself."""
    groups, size = [dict[str, Item]()], 0
    for key, item in items.items():
        if groups[-1] and size + item.size > limit:
            groups, size = [*groups, {}], 0
        groups[-1][key] = item
        size += item.size
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}, {}
    files = {f"model-{number:05}-of-{len(groups):05}.safetensors": group for number, group in enumerate(groups, 1)}
    homes = {key: file for file, group in files.items() for key in group}
    index = {"metadata": {"total_size": sum(item.size for item in items.values())}, "weight_map": homes}
    return files, {"model.safetensors.index.json": index}


def _tokenizer_beside(checkpoint: Place) -> dict[str, Place]:
    """Its files: from the checkpoint's folder, where the Trainer puts them, or else from the one above."""
    for folder in (checkpoint, checkpoint.parent):
        with contextlib.suppress(PermissionError):
            names = folder.names() or set()
            if not names.isdisjoint(["tokenizer_config.json", "tokenizer.json", "preprocessor_config.json"]):
                chosen = [name for name in sorted(names) if any(fnmatch.fnmatch(name, each) for each in _TOKENIZER)]
                templates = "additional_chat_templates"
                chosen += [f"{templates}/{name}" for name in (folder / templates).names() or ()]
                return {name: folder / name for name in chosen if (folder / name).size() is not None}
    return {}


@contextlib.contextmanager
def _writing(out: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ZcoreError(f"{out} cannot be written: {error}.") from error


@contextlib.contextmanager
def _new_files(out: Place) -> Iterator[Place]:
    """Gives the folder to write to. After a failure, `out` is as it was."""
    if not isinstance(out, LocalPlace):
        with contextlib.ExitStack() as unless_done:
            out.make_folder()
            unless_done.callback(out.remove)
            yield out
            unless_done.pop_all()
        return
    path = out.path
    staging = path / _PARTIAL if path.exists() else drafts.staging_for(path)
    try:
        LocalPlace(staging).remove()
        staging.mkdir(parents=True)
        yield LocalPlace(staging)
        for source, target in [(f, path / f.name) for f in staging.iterdir()] if path.exists() else [(staging, path)]:
            source.rename(target)
    finally:
        LocalPlace(staging).remove()
