"""Reads what a user has stated: keywords, and a file in TOML or in a format that a plugin provides."""

import codecs
import logging
import os
import tomllib
from collections.abc import Mapping
from typing import Any

import attrs
import torch.distributed as dist

from zcore._kernel.errors import ZcoreError, suggestion
from zcore._kernel.paths import local_path
from zcore._kernel.registry import installed
from zcore._kernel.settings import Settings

_log = logging.getLogger("zcore")


def read_values(
    path: str | os.PathLike[str] | None, keywords: Mapping[str, Any], text: str | None = None
) -> dict[str, Any]:
    """What a file and some keywords state, as yet unchecked but for the names."""
    from_file = {} if path is None else _read_file(path, text)
    known = attrs.fields_dict(Settings)
    chosen = {}
    for values, origin in ((from_file, f" in {path}"), (keywords, "")):
        for name, value in values.items():
            chosen[name.lower()] = value
            if name.lower() not in known:
                raise ZcoreError(
                    f'"{name}"{origin} is not a setting.{suggestion(name, known)} The settings: {", ".join(known)}.'
                )
    return chosen


def _read_file(path: str | os.PathLike[str], text: str | None = None) -> dict[str, Any]:
    """The path's suffix chooses the format. With `text`, nothing is opened."""
    if not isinstance(path, str | os.PathLike):
        raise ZcoreError(f"launch() takes the path of a TOML file, not {path!r}. Pass other settings as keywords.")
    text = _text_of(path) if text is None else text
    reader = installed("formats").get(os.path.splitext(path)[1].removeprefix(".").lower())
    if reader is None:
        return _from_toml(text, path)
    try:
        values, unneeded = reader(text)
    except ZcoreError as error:
        raise ZcoreError(f"In the settings file {path}: {error}") from error
    is_first = dist.get_rank() == 0 if dist.is_initialized() else os.environ.get("RANK", "0") == "0"
    if unneeded and is_first:
        _log.warning("zcore does not need these keys of %s: %s.", path, ", ".join(unneeded))
    return dict(values)


def _text_of(path: str | os.PathLike[str]) -> str:
    try:
        raw = local_path("The settings file", path).read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return raw.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise ZcoreError(f"The settings file {path} cannot be read: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise ZcoreError(f"The settings file {path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error


def _from_toml(text: str, path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ZcoreError(
            f'The settings file {path} is not valid TOML: {error}. Lines look like stage = 3 and precision = "bf16".'
        ) from error
