"""What an operator may have changed by the time that it runs out of memory."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from zcore_gemini import _torch_private as private

Undo = Callable[[], None]


@functools.cache
def leaves_no_trace(op: Any) -> bool:
    """Whether it can be run again with no `checkpoint`, as most can."""
    return _kind(op) == "plain"


@functools.cache
def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def checkpoint(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device) -> Undo | None:
    """For any other operator: the way back to now, so that it can be run again; or None if it must not be."""
    kind = _kind(op)
    if kind == "random":
        return random_state(args, kwargs, device)
    if kind == "statistics":
        return _values([arg for arg in args[3:5] if isinstance(arg, torch.Tensor) and arg.device == device])
    return None


@functools.cache
def _kind(op: Any) -> str:
    schema = private.schema_of(op)
    if schema is None or "c10d" in op.namespace or (op.namespace != "aten" and schema.is_mutable):
        return "unknown"
    if is_random(op):
        return "random"
    return "statistics" if "batch_norm" in schema.name and "backward" not in schema.name else "plain"


def random_state(args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device) -> Undo:
    """The way back to the present state of the generator that an operator with these arguments draws from."""
    generator = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)), None)
    if generator is None and device.type == "cpu":
        generator = torch.default_generator
    if generator is not None:
        return functools.partial(generator.set_state, generator.get_state())  # type: ignore[return-value]
    module = torch.get_device_module(device)
    return functools.partial(module.set_rng_state, module.get_rng_state(device), device)


def _values(tensors: Sequence[torch.Tensor]) -> Undo:
    saved = [tensor.clone() for tensor in tensors]

    def undo() -> None:
        for tensor, values in zip(tensors, saved, strict=True):
            tensor.data.copy_(values)

    return undo
