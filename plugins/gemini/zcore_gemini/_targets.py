"""Finds the model that a command is about: in the zoo, in a Python file, or in transformers."""

import contextlib
import functools
import importlib.util
import re
import runpy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch

import zcore
from zcore_gemini import _torch_private as private

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SEQUENCE = 1024  # for a transformers model, unless it has fewer positions


@attrs.frozen
class Workload:
    """A model, with one batch and its loss."""

    model: torch.nn.Module
    data: Any
    """A dict of keywords, a tuple of arguments or one tensor."""
    loss_fn: Callable[[Any], torch.Tensor]

    @property
    def sequence(self) -> int | None:
        return next((each.shape[1] for each in private.tensors_in(self.data) if _has_a_sequence(each)), None)

    def loss(self, call: Callable[..., Any]) -> torch.Tensor:
        data = self.data
        arguments = data if isinstance(data, tuple) else (data,)
        return self.loss_fn(call(**data) if isinstance(data, Mapping) else call(*arguments))


@attrs.frozen
class Target:
    """What the user has named on the command line. Its workload is built when it is needed."""

    name: str
    _make: Callable[[], Workload]
    positions: int | None = None
    """The longest sequence that it can take, if that is known."""

    def build(self, batch: int | None = None, sequence: int | None = None) -> Workload:
        if sequence and self.positions and sequence > self.positions:
            raise zcore.ZcoreError(f"{self.name} has {self.positions} positions. Use a --sequence of that or less.")
        workload = self._make()
        data = dict(workload.data) if isinstance(workload.data, Mapping) else workload.data
        if sequence and not any(map(_has_a_sequence, private.tensors_in(data))):
            raise zcore.ZcoreError(f"The input of {self.name} has no sequence dimension. Leave out --sequence.")
        resize = functools.partial(_resized, batch=batch, sequence=sequence)
        return attrs.evolve(workload, data=private.tree_map_only(torch.Tensor, resize, data))


def find(name: str) -> Target:
    path, colon, function = name.rpartition(":")
    if colon and path.endswith(".py"):
        return Target(name, functools.partial(_call, name, _function_in(Path(path), function)))
    if name.endswith(".py"):
        raise zcore.ZcoreError(f"Say which function in {name} makes the model, as in {name}:build.")
    zoo = _Zoo()
    for register in zcore.installed("models").values():
        register(zoo)
    if name in zoo.entries:
        return Target(name, zoo.entries[name])
    return _from_transformers(name, zoo.models)


@contextlib.contextmanager
def blaming(subject: str, advice: str) -> Iterator[None]:
    """Report a failure of the user's code as bad input, and keep what it prints out of the command's JSON."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except zcore.ZcoreError:
        raise
    except Exception as error:
        raise zcore.ZcoreError(f"{subject} ({type(error).__name__}: {str(error).strip()}). {advice}") from error


def _for_real(make: Callable[[], Any]) -> Any:
    """A batch is small, and making it may need values, as a random length does. It then joins the model."""
    device = torch.get_default_device()
    with torch.device("cpu"):
        data = make()
    return private.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), data)


class _Zoo:
    """Takes the registrations that are meant for the model zoo."""

    def __init__(self) -> None:
        self.entries: dict[str, Callable[[], Workload]] = {}
        self.models: list[str] = []

    def register(
        self, name: str, model_fn: Any, data_fn: Any, loss_fn: Any, *, requires: Iterable[str] = (), **_: Any
    ) -> None:
        if _are_installed(requires):
            self.entries[name] = lambda: Workload(model_fn(), _for_real(data_fn), loss_fn)
            self.models.append(name)

    def register_case(self, case: Any) -> Any:
        name, alone = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", case.__name__).lower(), case()
        if _are_installed(case.requires):
            self.entries[name] = lambda: Workload(alone.model(), _for_real(alone.data), alone.criterion)
        return case


def _are_installed(modules: Iterable[str]) -> bool:
    return all(importlib.util.find_spec(module.partition(".")[0]) for module in modules)


def _function_in(path: Path, name: str) -> Callable[[], Any]:
    if not path.is_file():
        raise zcore.ZcoreError(f"There is no file {path}. Check the path.")
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.insert(0, folder)  # as for a script, which may import its neighbours at any time
    with blaming(f"{path} could not be imported", 'Keep its own work under if __name__ == "__main__".'):
        names = runpy.run_path(str(path), run_name=path.stem)
    if not callable(names.get(name)):
        own = [key for key, value in names.items() if getattr(value, "__module__", None) == path.stem]
        raise zcore.ZcoreError(f'{path} has no function "{name}". It defines: {", ".join(own) or "nothing"}.')
    return names[name]


def _call(name: str, function: Callable[[], Any]) -> Workload:
    made = function()
    if not (isinstance(made, tuple) and len(made) in (2, 3) and isinstance(made[0], torch.nn.Module)):
        raise zcore.ZcoreError(
            f"{name} returned a {type(made).__name__}. It must return (model, input) or (model, input, loss_fn)."
        )
    return Workload(made[0], made[1], made[2] if len(made) == 3 else _default_loss)


def _default_loss(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return private.tensors_in(output)[0].mean() if loss is None else loss


def _has_a_sequence(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 3 if tensor.is_floating_point() else tensor.dim() >= 2


def _resized(tensor: torch.Tensor, batch: int | None, sequence: int | None) -> torch.Tensor:
    for dim, size in enumerate((batch if tensor.dim() else None, sequence if _has_a_sequence(tensor) else None)):
        if size:
            tensor = tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])
    return tensor


def _from_transformers(name: str, zoo_names: list[str]) -> Target:
    others = f"Give file.py:function, a config.json or its folder, or a zoo name ({', '.join(zoo_names) or 'none'})."
    try:
        import transformers
    except ImportError:
        raise zcore.ZcoreError(
            f'"{name}" is not in the zoo, and transformers is not installed. Install it. Or: {others}'
        ) from None
    if (name.endswith(".json") or name.startswith((".", "/"))) and not Path(name).exists():
        raise zcore.ZcoreError(f"There is no file or folder {name}. Check the path.")
    with blaming(f'"{name}" is not in the zoo, and transformers cannot read it', others):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kinds = {
        transformers.AutoModelForSeq2SeqLM: transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.AutoModelForMaskedLM: transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    }
    auto = next((auto for auto, configs in kinds.items() if type(config) in configs), None)
    if auto is None:
        raise zcore.ZcoreError(f"{name} is no language model, so its input is unknown. Give file.py:function.")
    positions = getattr(config, "max_position_embeddings", None)

    def make() -> Workload:
        tokens = torch.ones(1, min(positions or _SEQUENCE, _SEQUENCE), dtype=torch.long)
        model = auto.from_config(config, dtype=torch.float32).train()
        return Workload(model, {"input_ids": tokens, "labels": tokens}, _default_loss)

    return Target(name, make, None if getattr(config, "rope_parameters", None) else positions)
