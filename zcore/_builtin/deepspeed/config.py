"""A DeepSpeed config from which keys are taken one by one, so that whatever is left can be named."""

import contextlib
import json
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from zcore import ZcoreError

AUTO = "auto"
"""What Accelerate and transformers replace with the script's own value."""


class Config:
    """Its keys are dotted paths. One whose value is null counts as absent."""

    def __init__(self, text: str) -> None:
        try:
            tree = json.loads(text, object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            raise ZcoreError(f"it is not valid JSON: {error}. JSON has no comments and no trailing commas.") from None
        if not isinstance(tree, dict):
            raise ZcoreError('it is not a JSON object, such as {"zero_optimization": {"stage": 3}}.')
        self.left = dict(_flatten(tree))
        """What has not been taken."""
        self.asked: set[str] = set()

    def has(self, section: str) -> bool:
        return any(key.startswith(f"{section}.") for key in self.left)

    def take(self, key: str, default: Any = None) -> Any:
        """None for "auto", and the default for a key that is absent."""
        self.asked.add(key)
        value = self.left.pop(key, default)
        return None if isinstance(value, str) and value.strip().lower() == AUTO else value

    def take_flag(self, key: str, default: bool | None = None) -> bool | None:
        value = self.take(key, default)
        if value is None or (word := str(value).strip().lower()) in ("true", "false", "1", "0"):
            return None if value is None else word in ("true", "1")
        raise invalid(key, value, "true or false")

    def take_number(self, key: str, default: float | None = None) -> Any:
        value = self.take(key, default)
        return None if value is None else as_number(key, value)

    def take_choice(self, key: str, choices: Collection[str]) -> str | None:
        """In the spelling of `choices`."""
        value = self.take(key)
        chosen = next((each for each in choices if each.lower() == str(value).strip().lower()), None)
        if value is not None and chosen is None:
            raise invalid(key, value, " or ".join(choices))
        return None if value is None else chosen


def as_number(key: str, value: Any) -> int | float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(number := float(value)) and not isinstance(value, bool):
            return int(number) if number.is_integer() else number
    raise invalid(key, value, "a number")


def invalid(key: str, value: Any, expected: str) -> ZcoreError:
    return ZcoreError(f"zcore cannot honour {key}={json.dumps(value)}. Give {expected}.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ZcoreError(f'the key "{key}" is there twice. Remove one.')
        table[key] = value
    return table


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value
