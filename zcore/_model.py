"""What a pickle of a prepared model refers to. Such a pickle is a plain model, so none of this does any work.

Release 0.1 wrote these names under three modules of a package `zcore._model`. This one answers for them all.
"""

import sys
from typing import Any


def _nothing(*arguments: object) -> None:
    """Takes the place of one of the engine's hooks."""


def _remove_idle_hooks(*tables: dict[int, Any]) -> None:
    for table in tables:
        for key in [key for key, hook in table.items() if getattr(hook, "func", None) is _nothing]:
            del table[key]


def _identity(value: Any) -> Any:
    """Gives back the `forward` that the engine had wrapped."""
    return value


_check_size = _convert_all = _convert_own = _before_load = _nothing

for _name in ("compiled", "hooks", "state_dict"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
