"""What the Trainer's `save_model` writes, without more of the model in memory than there is room for."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from zcore import Engine

_WHOLE_SHARE = 4  # a model is made whole if it takes at most one part in this many of `host_memory`
_FILE_SHARE = 32


def adapter_state(model: Any) -> dict[str, torch.Tensor]:
    """peft picks from a state dict. The frozen model may not fit, so only what peft may want is made whole."""
    embeddings = [getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
    wanted = {parameter for module in embeddings if module is not None for parameter in module.parameters()}
    return {
        key: _whole(value)
        for key, value in model.state_dict(keep_vars=True).items()
        if value.requires_grad or value in wanted or not model.peft_config.keys().isdisjoint(key.split("."))
    }


def file_size_for(engine: Engine, model: torch.nn.Module) -> int | None:
    """The most bytes for one of a model's files, or None if there is room for all of it at once."""
    if any(hasattr(each, "__tensor_flatten__") for each in model.parameters()):
        return None  # only transformers' quantizer can write such weights, and it takes them all at once
    capacity = engine.report()["memory"]["host"]["capacity"]
    size = sum(map(_most_bytes, model.parameters()))
    return None if size <= capacity // _WHOLE_SHARE else capacity // _FILE_SHARE


def save_file_by_file(model: Any, folder: Path, file_size: int) -> None:
    """The files and index that `from_pretrained` reads. The tensors have the names that they have in the model."""
    groups, names, total = list(_groups(model, file_size)), dict[str, str](), 0
    for number, group in enumerate(groups, start=1):
        name = f"model-{number:05}-of-{len(groups):05}.safetensors"
        tensors = {key: _whole(value).contiguous() for key, value in group.items()}
        save_file(tensors, folder / name, metadata={"format": "pt"})
        names |= dict.fromkeys(group, name)
        total += sum(tensor.nbytes for tensor in tensors.values())
        del tensors
    (folder / "model.safetensors").unlink(missing_ok=True)  # it would be read in the index's place
    index = {"metadata": {"total_size": total}, "weight_map": names}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _groups(model: Any, file_size: int) -> Iterator[dict[str, torch.Tensor]]:
    state, group, size = model.state_dict(keep_vars=True), dict[str, torch.Tensor](), 0
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    for key, value in state.items():
        if state.get(tied.get(key)) is value:  # `from_pretrained` ties it again
            continue
        if group and size + _most_bytes(value) > file_size:
            yield group
            group, size = {}, 0
        group[key], size = value, size + _most_bytes(value)
    yield group


def _most_bytes(tensor: torch.Tensor) -> int:
    """A low-precision weight is saved from its fp32 master."""
    return tensor.numel() * max(tensor.itemsize, 4)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return copy.deepcopy(tensor).detach().cpu()
