"""Paths as people give them."""

import os
import re
from pathlib import Path

from zcore._kernel.errors import ZcoreError

_URL = re.compile(r"[A-Za-z][\w+.:-]+:/")  # with one slash, because pathlib turns "s3://bucket" into "s3:/bucket"


def local_path(setting: str, value: str | os.PathLike[str]) -> Path:
    """The absolute path that the system would open, with `~` expanded. A URL is an error that names `setting`."""
    text = os.fspath(value)
    if _URL.match(text):
        raise ZcoreError(
            f"{setting} cannot be the URL {text}: only the file system is supported. Give a local or mounted folder. "
            "If you do mean a folder with a colon in its name, give its absolute path."
        )
    parts = Path(text).expanduser().absolute().parts
    # After a link, ".." leads to the parent of its target, so it cannot be cancelled against the name before it.
    through = max((index + 1 for index, part in enumerate(parts) if part == ".."), default=1)
    return Path(os.path.realpath(Path(*parts[:through])), *parts[through:])
