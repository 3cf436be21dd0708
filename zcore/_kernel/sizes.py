"""Sizes in bytes, as people write and read them."""

import math
import re
from decimal import Decimal

from zcore._kernel.errors import ZcoreError

_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS |= {f"{_letter}{b}": 1000**_power for b in ("", "b")} | {f"{_letter}i{b}": 1024**_power for b in ("", "b")}


def parse_size(setting: str, value: object) -> int:
    """Read a size as the settings do. An error names `setting`."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf and value % 1 == 0:
        return int(value)
    if isinstance(value, str):
        match = re.fullmatch(r"((?:\d[\d_]*\.?\d*|\.\d+)(?:e\+?\d\d?)?)\s*([a-z]*)", value.strip().lower())
        if match and match[2] in _UNITS:
            return int(Decimal(match[1].replace("_", "")) * _UNITS[match[2]])
    raise ZcoreError(
        f'{setting}={value!r} is not a size. Give a whole number of bytes, or a string such as "20GB", "1.5GB" '
        'or "512 MiB" (units: B, KB, MB, GB, TB, KiB, MiB, GiB, TiB, with or without the B).'
    )


def format_size(size: float) -> str:
    for unit in ("TB", "GB", "MB", "KB"):
        if size >= _UNITS[unit.lower()]:
            return f"{size / _UNITS[unit.lower()]:.4g}{unit}"
    return f"{size:.0f}B"
