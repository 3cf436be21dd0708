"""The classes that a checkpoint may name, so that an optimizer's own objects come back without unpickling.

Nothing is imported, and no code of a class is run: an instance is made empty, and its attributes are filled in. The
file still chooses the class, so it may choose only among those that the optimizer's own code could have put there. They
are the classes of the optimizer's package, of the packages that its module imports, and of the script, and those of the
objects in its groups now. The standard library's and torch's are left out, and so is any class with a finalizer.
"""

import argparse
import enum
import inspect
import sys
import types
import weakref
from collections.abc import Iterator

import torch

from zcore import ZcoreError

_HARMLESS = (types.SimpleNamespace, argparse.Namespace)
_FOREIGN = {*sys.stdlib_module_names, "torch", "numpy", "zcore"} - {"__main__"}


def name_of_class(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


class Classes:
    """Those for one object of a checkpoint. Any may hold enums, and only an optimizer more than that."""

    def __init__(self, optimizer: torch.optim.Optimizer | None = None) -> None:
        self._optimizer = weakref.ref(optimizer) if optimizer is not None else lambda: None
        self._present: set[type] = set()
        self._packages: set[str] = set()
        self._found: dict[str, type] = {}
        if optimizer is not None:
            options = [value for group in optimizer.param_groups for value in group.values()]
            self._present = {*_HARMLESS, *map(type, options)}
            self._packages = {"__main__", *_packages_of(type(optimizer))} - _FOREIGN

    def parameters(self) -> list[torch.Tensor]:
        optimizer = self._optimizer()
        return [] if optimizer is None else [each for group in optimizer.param_groups for each in group["params"]]

    def admits(self, cls: type) -> bool:
        if issubclass(cls, enum.Enum):
            return True
        is_own = _package(cls) in self._packages or (cls in self._present and _package(cls) not in _FOREIGN)
        return (is_own or (cls in _HARMLESS and cls in self._present)) and not hasattr(cls, "__del__")

    def find(self, name: str, base: type) -> type:
        """The class of that name that is loaded now. Of several, as in a notebook, the one in use or else the last."""
        if name not in self._found:
            matches = [cls for cls in _subclasses(base) if name_of_class(cls) == name and self.admits(cls)]
            if not matches:
                raise ZcoreError(
                    f"The checkpoint holds a {name}, which is not imported here, or is not among the classes of this "
                    "object's own code. Nothing is imported or run for a checkpoint: import it before the load."
                )
            self._found[name] = next((cls for cls in matches if cls in self._present), matches[-1])
        if not issubclass(self._found[name], base):
            raise ValueError(f"{name} is no {base.__name__}")
        return self._found[name]


def _package(value: type | types.ModuleType) -> str:
    return str(value.__name__ if inspect.ismodule(value) else value.__module__).partition(".")[0]


def _packages_of(optimizer: type) -> Iterator[str]:
    for cls in [cls for cls in optimizer.__mro__ if _package(cls) not in _FOREIGN]:
        yield _package(cls)
        for value in list(getattr(sys.modules.get(cls.__module__), "__dict__", {}).values()):
            if issubclass(type(value), type | types.ModuleType):
                yield _package(value)


def _subclasses(base: type) -> list[type]:
    found, seen = [base], {id(base)}
    for cls in found:
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            if id(subclass) not in seen and isinstance(getattr(subclass, "__module__", None), str):
                seen.add(id(subclass))
                found.append(subclass)
    return found
