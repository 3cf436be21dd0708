"""The format as the engine sees it."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from zcore import CheckpointFormat, LeftKeys, StateCodec, StoredSeries, TrainingState
from zcore._builtin.checkpoints import tree
from zcore._builtin.checkpoints.classes import Classes
from zcore._builtin.checkpoints.load import load_objects
from zcore._builtin.checkpoints.save import save_objects, start_saving
from zcore._builtin.checkpoints.series import FolderSeries
from zcore._builtin.checkpoints.weights import load_weights


class SafetensorsFormat(CheckpointFormat):
    """A folder with a manifest, and a safetensors file for each object and rank."""

    def save(self, state: TrainingState, path: object, objects: Mapping[str, Any]) -> None:
        save_objects(state, path, objects)

    def load(self, state: TrainingState, path: object, objects: Mapping[str, Any]) -> None:
        load_objects(state, path, objects)

    def start_save(self, state: TrainingState, path: object, objects: Mapping[str, Any]) -> Future[None]:
        return start_saving(state, path, objects)

    def load_weights(self, state: TrainingState, model: torch.nn.Module, path: object, strict: bool) -> LeftKeys:
        return load_weights(state, model, path, strict)

    def series(self, folder: object, keep: int | None, prefix: str) -> StoredSeries:
        return FolderSeries(folder, keep, prefix)

    def codec(self, optimizer: torch.optim.Optimizer) -> StateCodec:
        return _Codec(optimizer)


class _Codec:
    """Optimizer state in the form that a checkpoint has it, with each tensor as an index into a list."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._classes = Classes(optimizer)

    def encode(self, value: Any, where: str) -> tuple[str, list[torch.Tensor]]:
        tensors: list[torch.Tensor] = []

        def set_aside(tensor: torch.Tensor, where: str) -> int:
            tensors.append(tensor)
            return len(tensors) - 1

        return tree.to_json(tree.Encoder(set_aside, self._classes), value, where), tensors

    def decode(self, text: str, tensors: Sequence[torch.Tensor]) -> Any:
        decoder = tree.Decoder(lambda index: _Arrived(tensors[index]), self._classes, torch.device("cpu"))
        return decoder.decode(json.loads(text), now=True)


class _Arrived(NamedTuple):
    """A tensor, as a decoder wants it."""

    tensor: torch.Tensor
    about: Mapping[str, Any] = {}

    def whole(self) -> torch.Tensor:
        return self.tensor
