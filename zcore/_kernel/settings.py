"""The settings of a launch, and how each is checked."""

import contextlib
import datetime
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
import torch.distributed as dist

from zcore._kernel.errors import ZcoreError
from zcore._kernel.sizes import parse_size

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "fp16-mixed": torch.float16}

_OTHER_NAMES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
_OTHER_NAMES |= {"bfloat16-mixed": "bf16-mixed", "float16-mixed": "fp16-mixed"}
_SECONDS_IN = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_LONGEST_WAIT = 2e6  # seconds, or 23 days. Sockets and gloo count milliseconds in 31 bits.


def _checked(default: Any, check: Callable[[str, Any], Any]) -> Any:
    """A field whose value goes through `check`. None stands for the default."""

    def convert(value: Any, field: "attrs.Attribute[Any]") -> Any:
        value = default if value is None else value
        return None if value is None else check(field.name, value)

    return attrs.field(default=None, converter=attrs.Converter(convert, takes_field=True))


def _one_of(*choices: Any) -> Any:
    def check(name: str, value: Any) -> Any:
        text = str(value).strip().lower().removeprefix("torch.").replace("_", "-")
        for choice in choices:
            if isinstance(value, int | str | torch.dtype) and _OTHER_NAMES.get(text, text) == str(choice):
                return choice
        raise ZcoreError(f"{name}={value!r} is not valid. Use {' or '.join(map(repr, choices))}.")

    return _checked(choices[0], check)


def _seconds(name: str, value: Any) -> float:
    seconds = value.total_seconds() if isinstance(value, datetime.timedelta) else value
    if isinstance(value, str) and (match := re.fullmatch(r"(.*\d\.?)\s*([a-z]*)", value.strip().lower())):
        with contextlib.suppress(ValueError, KeyError):
            seconds = float(match[1]) * _SECONDS_IN[match[2]]
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ZcoreError(f'{name}={value!r} is not valid. Give a positive number of seconds, such as 600, or "10min".')
    return float(min(seconds, _LONGEST_WAIT))


@attrs.frozen
class Share:
    """A budget that is given as a percentage of all the memory that there is."""

    fraction: float


def in_bytes(budget: int | Share | None, total: int) -> int | None:
    return int(budget.fraction * total) if isinstance(budget, Share) else budget


def _budget(name: str, value: Any) -> int | Share:
    if isinstance(value, Share):
        return value
    if not (isinstance(value, str) and value.strip().endswith("%")):
        return parse_size(name, value)
    with contextlib.suppress(ValueError):
        if 0 < (percent := float(value.strip().removesuffix("%"))) <= 100:
            return Share(percent / 100)
    raise ZcoreError(f'{name}={value!r} is not valid. Give a percentage above 0 and up to 100, such as "80%".')


def _patterns(name: str, value: Any) -> tuple[str, ...]:
    patterns = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(pattern, str) and pattern.strip() for pattern in patterns):
        raise ZcoreError(
            f'{name}={value!r} is not valid. Give patterns of parameter names, such as ["router", "*norm"].'
        )
    return tuple(sorted(pattern.strip() for pattern in patterns))


def _table(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ZcoreError(f"{name}={value!r} is not valid. Give a table of its keys.")
    return dict(sorted((str(key).lower(), each) for key, each in value.items()))


def _device(name: str, value: Any) -> torch.device:
    try:
        return torch.device(value.strip().lower() if isinstance(value, str) else value)
    except (RuntimeError, TypeError) as error:
        raise ZcoreError(f'{name}={value!r} is not a torch device. Use one such as "cpu" or "cuda".') from error


def _group(name: str, value: Any) -> dist.ProcessGroup:
    if not isinstance(value, dist.ProcessGroup):
        raise ZcoreError(f"{name}={value!r} is not a process group that this rank is in. Pass one from new_group().")
    return value


@attrs.frozen
class Named:
    """A strategy that is still to be looked up."""

    name: str
    options: dict[str, Any]


def _strategy(name: str, value: Any) -> object:
    if isinstance(value, str):
        value = {"name": value}
    if not isinstance(value, Mapping):
        return value
    options = dict(value)
    chosen = options.pop(next((key for key in options if str(key).lower() == "name"), "name"), None)
    if not isinstance(chosen, str):
        raise ZcoreError(f'{name}={value!r} does not say which strategy it is. Add "name" to the table.')
    return Named(chosen.strip(), options)


def _strategies(name: str, value: Any) -> tuple[object, ...]:
    return tuple(_strategy(name, each) for each in (value if isinstance(value, list | tuple) else [value]))


def _topologies(name: str, value: Any) -> object:
    return _strategies(name, value) if isinstance(value, list | tuple) else _strategy(name, value)


@attrs.frozen(kw_only=True)
class Settings:
    """What a user has chosen, checked and in one spelling. docs/settings.md says what each means."""

    stage: int = _one_of(3, 2, 1)
    precision: str = _one_of("fp32", "bf16", "fp16", *_AUTOCAST)
    loss_scale: Mapping[str, Any] = _checked({}, _table)
    keep_fp32: tuple[str, ...] = _checked((), _patterns)
    reduce_dtype: str = _one_of("fp32", "bf16")
    group: dist.ProcessGroup | None = _checked(None, _group)
    device: torch.device | None = _checked(None, _device)
    device_memory: int | Share | None = _checked(None, _budget)
    host_memory: int | Share | None = _checked(None, _budget)
    unit_size: int | None = _checked(None, parse_size)
    timeout: float = _checked(600, _seconds)
    sharding: object = _checked(None, _strategy)
    placement: object = _checked("device", _strategy)
    activations: object = _checked(None, _strategy)
    offload: object = _checked("none", _strategy)
    topology: object = _checked("data", _topologies)
    transforms: tuple[object, ...] = _checked((), _strategies)
    observers: tuple[object, ...] = _checked((), _strategies)
    checkpoints: object = _checked("safetensors", _strategy)
    recipe: Mapping[str, Any] = _checked({}, _table)

    @property
    def low_dtype(self) -> torch.dtype | None:
        """What parameters and inputs are cast to, if they are."""
        return DTYPES[self.precision] if self.precision in ("bf16", "fp16") else None

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return _AUTOCAST.get(self.precision)

    @property
    def scales_loss(self) -> bool:
        return torch.float16 in (self.low_dtype, self.autocast_dtype)
