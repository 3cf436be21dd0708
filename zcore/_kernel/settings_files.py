"""Reads a settings file: TOML, or a format that a plugin provides."""

import codecs
import logging
import os
import tomllib
from typing import Any

import torch.distributed as dist

from zcore._kernel.errors import ZcoreError
from zcore._kernel.paths import local_path
from zcore._kernel.registry import installed

_log = logging.getLogger("zcore")


def read_file(path: str | os.PathLike[str], text: str | None = None) -> dict[str, Any]:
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
