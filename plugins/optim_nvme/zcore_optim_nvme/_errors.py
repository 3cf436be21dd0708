"""Checks of options that the optimizers and the offload share."""

from zcore import ZcoreError


class OptionError(ZcoreError, ValueError):
    """A bad option. It is a ValueError too, as it is from torch.optim.Adam."""


def check_fraction(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise OptionError(f"{name}={value!r} is invalid. Give the share to keep on disk, from 0 to 1.")
