"""`zcore settings`."""

import argparse
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import zcore


class PrintSettings:
    """Check a settings file, such as DeepSpeed's JSON, and print the same settings as TOML."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("file", help="TOML, DeepSpeed's JSON, or another format that a plugin reads")

    def run(self, arguments: argparse.Namespace) -> int:
        settings = zcore.load_settings(arguments.file)
        print(json.dumps(settings, indent=2, default=str) if arguments.json else "\n".join(_lines(settings)).strip())
        return 0


def _lines(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """TOML wants a table's own values before the tables inside it."""
    for key, value in table.items():
        if not isinstance(value, Mapping):
            yield f"{_key(key)} = {_value(value)}"
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield f"\n[{prefix}{_key(key)}]"
            yield from _lines(value, f"{prefix}{_key(key)}.")


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{_key(key)} = {_value(each)}' for key, each in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else str(value)
