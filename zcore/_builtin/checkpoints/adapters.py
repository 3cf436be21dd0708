"""peft's adapters: what a save notes of one, and how an export merges it with no more than those notes."""

import functools
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from zcore import ZcoreError
from zcore._builtin.checkpoints.objects import plain_name
from zcore._builtin.checkpoints.reader import PIECE, Saved
from zcore._builtin.checkpoints.tensorfile import Item

_PREFIX = "base_model.model."  # of the keys in a PeftModel, and in an adapter's file
BY_PEFT = "Load the checkpoint, and use peft's"


def notes_on(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """For a model that has `peft_config`. They say so if its adapter cannot be exported."""
    try:
        (name,) = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
        config = model.peft_config[name]
        if config.is_prompt_learning:
            return {"obstacle": "it learns a prompt"}
        prefix = _PREFIX if hasattr(type(model), "get_base_model") else ""
        stated = json.loads(json.dumps(config.to_dict() | {"inference_mode": True}, default=sorted))
        keys = {_PREFIX + new.removeprefix(prefix): old for new, old in _keys_in_a_file(model, name, state).items()}
        return {"name": name, "config": stated, "keys": keys, "prefix": prefix} | _notes_for_merging(model, name)
    except Exception as error:  # it is no reason to lose a checkpoint
        return {"obstacle": f"peft does not give it as one adapter's plain tensors ({error!r})"}


def _keys_in_a_file(model: Any, name: str, state: Mapping[str, Any]) -> dict[str, str]:
    """peft chooses and renames them. It is given a marker for each tensor, so that none is read."""
    markers = {plain_name(key): torch.empty(0) for key in state}
    keys = {id(marker): key for key, marker in markers.items()}
    embeddings = [getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
    are_adapted = any(hasattr(each, "base_layer") for each in embeddings)
    chosen = sys.modules["peft"].get_peft_model_state_dict(model, markers, name, save_embedding_layers=are_adapted)
    return {new: keys[id(marker)] for new, marker in chosen.items()}


def _notes_for_merging(model: Any, name: str) -> dict[str, Any]:
    layers = {}
    for path, layer in model.named_modules():
        if hasattr(type(layer), "adapter_layer_names") and type(layer).__name__ != "ModulesToSaveWrapper":
            kind = f"{type(layer).__module__}.{type(layer).__name__}".removeprefix("peft.tuners.")
            if kind not in ("lora.layer.Linear", "lora.layer.Embedding") or name in layer.lora_variant or layer.merged:
                return {"unmergeable": f"{path} is not plain LoRA on an unquantized linear layer or embedding"}
            if layer.lora_bias.get(name) and getattr(layer.base_layer, "bias", None) is None:
                return {"unmergeable": f"{path} has no bias that could take the adapter's"}
            is_transposed = kind.endswith("Embedding") or layer.fan_in_fan_out
            layers[plain_name(path)] = [layer.scaling.get(name, 0), bool(is_transposed)]
    return {"layers": layers}


def without_adapter(state: Mapping[str, Any], notes: Mapping[str, Any]) -> dict[str, Any]:
    """The base model's state under its own keys, with a `Merged` for each tensor that the adapter changes."""
    if "unmergeable" in notes:
        raise ZcoreError(f"The adapter cannot be merged here: {notes['unmergeable']}. {BY_PEFT} merge_and_unload.")
    name, result = notes["name"], {}
    for key, value in state.items():
        layer, is_adapted, leaf = key.partition(".base_layer.")
        if is_adapted:
            result[f"{layer}.{leaf}"] = _merged(value, state, layer, leaf, name, *notes["layers"][layer])
        elif ".lora_" not in key and ".modules_to_save." not in key:
            result[key.replace(".original_module.", ".")] = value
    replaced = f".modules_to_save.{name}."
    result |= {key.replace(replaced, "."): value for key, value in state.items() if replaced in key}
    return {key.removeprefix(notes["prefix"]): value for key, value in result.items()}


def _merged(base: Saved, state: Mapping[str, Any], layer: str, leaf: str, name: str, scale: float, turned: bool) -> Any:
    down = state.get(f"{layer}.lora_A.{name}.weight") or state.get(f"{layer}.lora_embedding_A.{name}")
    up = state.get(f"{layer}.lora_B.{name}.weight") or state.get(f"{layer}.lora_embedding_B.{name}")
    if leaf == "weight" and down is not None and up is not None:
        return Merged(base, scale, down, up, turned)
    if leaf == "bias" and (bias := state.get(f"{layer}.lora_B.{name}.bias")) is not None:
        return Merged(base, scale, None, bias, False)
    return base


class Merged:
    """`base + scale * up @ down`, perhaps transposed. A bias has no `down`."""

    def __init__(self, base: Saved, scale: float, down: Saved | None, up: Saved, is_transposed: bool) -> None:
        self.base, self._scale, self._down, self._up, self._is_transposed = base, scale, down, up, is_transposed

    def item(self, dtype: torch.dtype) -> Item:
        return Item(dtype, self.base.shape, functools.partial(self._pieces, dtype))

    def _pieces(self, dtype: torch.dtype) -> Iterator[torch.Tensor]:
        """Some rows at a time."""
        exact = torch.promote_types(self.base.dtype, torch.float32)
        left = self._up.whole().to(exact).view(self._up.shape[0], -1)
        right = torch.ones(1, 1, dtype=exact) if self._down is None else self._down.whole().to(exact)
        left, right = (right.T, left.T) if self._is_transposed else (left, right)
        rows = max(PIECE // right.shape[1], 1)
        for piece, factor in zip(self.base.in_pieces(rows * right.shape[1]), left.split(rows), strict=True):
            yield (piece.to(exact) + (factor @ right).flatten() * self._scale).to(dtype)
