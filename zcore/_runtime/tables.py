"""Checks the settings that are tables of numbers."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs

from zcore._kernel.errors import ZcoreError, suggestion

_T = TypeVar("_T", bound=attrs.AttrsInstance)


def from_table(cls: type[_T], setting: str, table: Mapping[str, Any]) -> _T:
    """An attrs class from a table with some of its fields."""
    known = attrs.fields_dict(cls)
    for key in table:
        if key not in known:
            raise ZcoreError(f'{setting} has no key "{key}".{suggestion(key, known)} Its keys: {", ".join(known)}.')
    try:
        return cls(**table)
    except ValueError as error:
        raise ZcoreError(f"{setting}.{error}") from None


def number(default: float | None, *, least: float, whole: bool = False) -> Any:
    """A field of such a class. Its value may be quoted."""

    def convert(value: Any, field: "attrs.Attribute[Any]") -> float | None:
        if value is None:
            return default
        with contextlib.suppress(TypeError, ValueError):
            found = float(value)
            if least <= found < math.inf and not isinstance(value, bool) and (found.is_integer() or not whole):
                return int(found) if whole else found
        raise ValueError(f"{field.name}={value!r} is not valid. Give a {'whole ' * whole}number, {least:g} or more.")

    return attrs.field(default=None, converter=attrs.Converter(convert, takes_field=True))
