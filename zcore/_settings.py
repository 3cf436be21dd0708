"""Reads and checks the settings of a launch."""

import codecs
import math
import os
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist

from zcore._errors import ZcoreError, suggestion
from zcore._sizes import parse_size

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _checked(default: Any, check: Callable[[str, Any], Any]) -> Any:
    """A field whose value goes through `check`. None stands for the default."""

    def convert(value: Any, field: "attrs.Attribute[Any]") -> Any:
        value = default if value is None else value
        return None if value is None else check(field.name, value)

    return attrs.field(default=None, converter=attrs.Converter(convert, takes_field=True))


def _one_of(*choices: Any) -> Any:
    def check(name: str, value: Any) -> Any:
        for choice in choices:
            if isinstance(value, int | str) and str(value).strip().lower() == str(choice):
                return choice
        raise ZcoreError(f"{name}={value!r} is not valid. Use {' or '.join(map(repr, choices))}.")

    return _checked(choices[0], check)


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ZcoreError(f"{name}={value!r} is not valid. Give a positive number of seconds, such as 600.")
    return float(value)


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
    chosen = options.pop("name", None)
    if not isinstance(chosen, str):
        raise ZcoreError(f'{name}={value!r} does not say which strategy it is. Add "name" to the table.')
    return Named(chosen.strip(), options)


@attrs.frozen(kw_only=True)
class Settings:
    stage: int = _one_of(3, 2, 1)
    precision: str = _one_of("fp32", "bf16", "fp16")
    reduce_dtype: str = _one_of("fp32", "bf16")
    group: dist.ProcessGroup | None = _checked(None, _group)
    device: torch.device | None = _checked(None, _device)
    device_memory: int | None = _checked(None, parse_size)
    host_memory: int | None = _checked(None, parse_size)
    unit_size: int | None = _checked(None, parse_size)
    timeout: float = _checked(600, _seconds)
    sharding: object = _checked("bucket", _strategy)
    placement: object = _checked("device", _strategy)
    offload: object = _checked("none", _strategy)
    topology: object = _checked("data", _strategy)


def read_settings(path: str | os.PathLike[str] | None, keywords: Mapping[str, Any]) -> Settings:
    from_file = {} if path is None else _read_toml(path)
    known = attrs.fields_dict(Settings)
    for values, origin in ((from_file, f" in {path}"), (keywords, "")):
        for name in values:
            if name not in known:
                raise ZcoreError(
                    f'"{name}"{origin} is not a setting.{suggestion(name, known)} The settings: {", ".join(known)}.'
                )
    return Settings(**{**from_file, **keywords})


def _read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    if not isinstance(path, str | os.PathLike):
        raise ZcoreError(f"launch() takes the path of a TOML file, not {path!r}. Pass other settings as keywords.")
    try:
        raw = Path(path).read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise ZcoreError(f"The settings file {path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise ZcoreError(f"The settings file {path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise ZcoreError(
            f'The settings file {path} is not valid TOML: {error}. Lines look like stage = 3 and precision = "bf16".'
        ) from error
