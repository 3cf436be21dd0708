"""`engine.load_weights`: finds a model's tensors in a checkpoint or in safetensors files, and loads them."""

import contextlib
import functools
import json
import zlib
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import torch

from zcore import LeftKeys, TrainingState, ZcoreError
from zcore._builtin.checkpoints import manifest, objects
from zcore._builtin.checkpoints.load_model import ModelLoader
from zcore._builtin.checkpoints.places import Place
from zcore._builtin.checkpoints.reader import Checkpoint, Saved
from zcore._builtin.checkpoints.tensorfile import TensorFile
from zcore._torch.layout import Layout

_SUFFIX, _INDEX = ".safetensors", ".safetensors.index.json"


class _Weights(NamedTuple):
    """What a path has."""

    tables: Mapping[str, Any]
    """As a checkpoint has them for a model."""
    identity: int


def load_weights(engine: TrainingState, model: torch.nn.Module, path: object, strict: bool) -> LeftKeys:
    with engine.all_or_none("load_weights"):
        if not isinstance(model, torch.nn.Module):
            raise ZcoreError(f"load_weights takes the model first, not a {type(model).__name__}, and then the path.")
        place = objects.folder_at(engine, path)
        with manifest.reading(place):
            if _is_a_checkpoint(place):
                found = _in_a_checkpoint(engine, place)
            else:
                found = _in_safetensors(place)
                _refuse_quantized(engine, model, found.tables["state"])
            loader = ModelLoader(engine, model, found.tables, f"{place} has another model", streams=True)
            left = loader.check(strict, advice=" To load the rest, give strict=False")
    engine.agree("load_weights", {"the weights": f"{found.identity:x}"}, "Every rank must load the same files.")

    def finish() -> None:
        undo.pop_all()  # only now, since from here on a failure stops the engine
        loader.finish()

    with contextlib.ExitStack() as undo:
        with engine.all_or_none("load_weights"):
            loader.begin(undo)
        engine.overwrite(finish)
    with engine.all_or_none("load_weights"):
        loader.fill_unprepared()
    return left


def _refuse_quantized(engine: TrainingState, model: torch.nn.Module, stored: Mapping[str, Saved]) -> None:
    for key in objects.inner_tensors(engine, dict(model.named_parameters())):
        if objects.plain_name(key) in stored:
            raise ZcoreError(f"{key} is quantized, so it cannot be filled from safetensors. Use from_pretrained.")


def _is_a_checkpoint(place: Place) -> bool:
    """Other programs write a file of that name too."""
    names = place.names() or set()
    return any(name.startswith("zcore-") for name in names) and (
        manifest.NAME in names or not any(name.endswith(_SUFFIX) for name in names)
    )


def _in_a_checkpoint(engine: TrainingState, place: Place) -> _Weights:
    checkpoint = Checkpoint(place)
    names = checkpoint.names("model")
    if len(names) != 1 and "model" not in names:
        raise ZcoreError(f"The models in {place}: {', '.join(names) or 'none'}. Name one as a keyword of engine.load.")
    name = names[0] if len(names) == 1 else "model"
    checkpoint.verify([name], engine.rank, engine.size)
    return _Weights(checkpoint.state(name, engine.rank if engine.rank < checkpoint.ranks else 0), checkpoint.identity)


def _in_safetensors(place: Place) -> _Weights:
    state: dict[str, Saved] = {}
    homes: dict[str, str] = {}
    listed = _files_at(place)
    for each, promised in listed.items():
        if each.size() is None:
            raise ZcoreError(f"{each} is missing.")
        try:
            file = TensorFile(each)
        except ValueError as error:
            raise ZcoreError(f"{each} is not a safetensors file, or is cut short: {error}.") from None
        tensors = file.tensors()
        if absent := set(promised or ()) - tensors.keys():
            raise ZcoreError(f"{each} lacks {min(absent)}, which the index puts there.")
        for key in tensors if promised is None else promised:
            if homes.setdefault(key, each.name) != each.name:
                raise ZcoreError(
                    f"Both {homes[key]} and {each.name} in {place} have {key}. Give one file, or an index."
                )
            dtype, shape = tensors[key]
            layout = Layout.in_order(shape, range(len(shape)))
            state[key] = Saved(place, functools.partial(_only, file), key, dtype, layout, [0], 1, {}, None)
    identity = zlib.crc32(repr([sorted(homes.items()), [each.size() for each in listed]]).encode())
    return _Weights({"state": state, "other_buffers": {}}, identity)


def _files_at(place: Place) -> dict[Place, list[str] | None]:
    """Each with the keys that an index gives it."""
    if (names := place.names()) is None:
        if not place.exists():
            raise ZcoreError(f"{place} does not exist. Give a checkpoint, a safetensors file, or a folder of those.")
        return _files_in_index(place) if place.name.endswith(".json") else {place: None}
    names = {name for name in names if not name.startswith(".")}  # macOS leaves a "._" twin of each file
    indexes = sorted(name for name in names if name.endswith(_INDEX))
    if f"model{_SUFFIX}" in names:
        return {place / f"model{_SUFFIX}": None}
    if f"model{_INDEX}" in indexes or len(indexes) == 1:
        return _files_in_index(place / (indexes[0] if len(indexes) == 1 else f"model{_INDEX}"))
    if not (files := sorted(name for name in names if name.endswith(_SUFFIX))):
        raise ZcoreError(f"{place} is not a checkpoint, and has no safetensors file. Pickled weights are not read.")
    return dict.fromkeys(place / name for name in files)


def _files_in_index(index: Place) -> dict[Place, list[str] | None]:
    files: dict[Place, Any] = {}
    try:
        if (index.size() or 0) > manifest.LIMIT:
            raise ValueError("it is too large")
        for key, name in json.loads(index.read_bytes())["weight_map"].items():
            if ".." in (relative := PurePosixPath(name)).parts or relative.is_absolute():
                raise ZcoreError(f"{index} points outside its folder, to {name}.")
            files.setdefault(index.parent / name, []).append(key)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ZcoreError(f'{index} is not an index, which is JSON with a "weight_map": {error!r}.') from None
    return files


def _only(file: TensorFile, rank: int) -> TensorFile:
    return file
