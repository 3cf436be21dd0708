"""Python values as JSON, and back. Only the types that are listed here or in classes.py come back. No code is run."""

import base64
import collections
import enum
import json
import math
import pathlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from zcore import ZcoreError
from zcore._builtin.checkpoints.classes import Classes, name_of_class
from zcore._builtin.checkpoints.tensorfile import dtype_named, name_of
from zcore._torch.instances import (
    attributes_of,
    empty_instance,
    fill_instance,
    is_plain_object,
    is_tensor_subclass,
    wraps_tensors,
)
from zcore._torch.tensors import as_subclass, make_wrapper

_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered": collections.OrderedDict, "dict": dict}
_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float)}
_BASES = {"enum": enum.Enum, "record": tuple, "wrapper": torch.Tensor, "subclass": torch.Tensor, "object": object}
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "dtype": (torch.dtype, name_of, dtype_named),
    "device": (torch.device, str, torch.device),
    "path": (pathlib.PurePath, str, pathlib.Path),
}


class Encoder:
    """Anything but a plain scalar or list becomes `{tag: content}`. `tensor` gives the content for a dense tensor."""

    def __init__(self, tensor: Callable[[torch.Tensor, str], Any], classes: Classes) -> None:
        self._tensor, self._classes = tensor, classes
        self._parameters = {id(parameter): index for index, parameter in enumerate(classes.parameters())}
        self._objects: dict[int, tuple[int, object]] = {}  # each with its number, and kept so that its id is too
        self.version = 1
        """The first version of the format that has all the tags which have been used."""

    def encode(self, value: Any, where: str) -> Any:
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if type(value) is list:
            return self._each(value, where)
        if (node := self._of_own_class(value, where)) is not None:
            self.version = 2
            return node
        if (node := self._of_array(value, where) or self._of_builtin(value, where)) is not None:
            return node
        is_tensor = isinstance(value, torch.Tensor) and not is_tensor_subclass(value)
        kind = f"{value.layout} tensor on {value.device}" if is_tensor else type(value).__name__
        raise ZcoreError(
            f"{where} is a {kind}, which a checkpoint cannot hold without pickling. Use tensors, arrays, numbers, "
            "text, enums, and Python's own containers of those. An optimizer may also hold plain objects of its own."
        )

    def _each(self, values: Any, where: str) -> list[Any]:
        return [self.encode(member, f"{where}/{index}") for index, member in enumerate(values)]

    def _of_array(self, value: Any, where: str) -> dict[str, Any] | None:
        numpy = sys.modules.get("numpy")
        if isinstance(value, torch.Tensor) and not (value.is_meta or value.is_quantized or value.is_nested):
            if value.layout == torch.strided and not wraps_tensors(value):
                return {"tensor": self._tensor(value, where)}
            if value.layout == torch.sparse_coo:
                return {
                    "sparse": self._each([value.coalesce().indices(), value.coalesce().values(), value.shape], where)
                }
        if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
            native = torch.from_numpy(numpy.array(value, dtype=value.dtype.newbyteorder("="), order="C"))
            return {"array" if isinstance(value, numpy.ndarray) else "number": self._tensor(native, where)}
        return None

    def _of_builtin(self, value: Any, where: str) -> dict[str, Any] | None:
        if type(value) is collections.deque:
            return {"deque": [self._each(value, where), value.maxlen]}
        for name, factory in _FACTORIES.items() if type(value) is collections.defaultdict else ():
            if value.default_factory is factory:
                return {"defaultdict": [self.encode(dict(value), where), name]}
        for tag, cls in _SEQUENCES.items():
            if type(value) is cls:
                return {tag: self._each(value, where)}
        for tag, cls in _MAPPINGS.items():
            if type(value) is cls or (cls is dict and isinstance(value, Mapping)):
                return {tag: [[self.encode(k, where), self.encode(v, f"{where}/{k}")] for k, v in value.items()]}
        for tag, (cls, write, _) in _TEXTS.items():
            if isinstance(value, cls):
                return {tag: write(value)}
        return None

    def _of_own_class(self, value: Any, where: str) -> dict[str, Any] | None:
        if id(value) in self._parameters:
            return {"parameter": self._parameters[id(value)]}
        if id(value) in self._objects:
            return {"same": self._objects[id(value)][0]}
        if type(value) is torch.Generator:
            return {"generator": [value.device.type, self._tensor(value.get_state(), where)]}
        if isinstance(value, Mapping) or not self._classes.admits(type(value)):
            return None
        name = name_of_class(type(value))
        if isinstance(value, enum.Enum):
            return {"enum": [name, value.name if value.name in type(value).__members__ else int(value.value)]}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"record": [name, self._each(value, where)]}
        if is_tensor_subclass(value) and wraps_tensors(value):
            tag, shell = "wrapper", [list(value.shape), value.stride(), name_of(value.dtype), value.device.type]
        elif is_tensor_subclass(value):
            tag, shell = "subclass", self._tensor(as_subclass(torch.Tensor, value), where)
        elif is_plain_object(value):
            tag, shell = "object", None
        else:
            return None
        self._objects[id(value)] = len(self._objects), value
        return {tag: [name, shell, self.encode(attributes_of(value), where)]}


def to_json(encoder: Encoder, value: Any, where: str) -> str:
    try:
        return json.dumps(encoder.encode(value, where), separators=(",", ":"))
    except RecursionError:
        raise ZcoreError(f"{where} contains itself, so it cannot be saved.") from None


class Decoder:
    """`tensor` gives, for the content of a tensor, something that has a method `whole()` and a mapping `about`.

    It stays in the result, to be read later, except inside an object. `device` stands for any accelerator.
    """

    def __init__(self, tensor: Callable[[Any], Any], classes: Classes, device: torch.device) -> None:
        self._tensor, self._classes, self._device = tensor, classes, device
        self._objects: list[object] = []

    def decode(self, node: Any, now: bool = False) -> Any:
        if isinstance(node, list):
            return [self.decode(member, now) for member in node]
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        if tag == "tensor":
            return self._read(content) if now else self._tensor(content)
        if tag in ("array", "number"):
            array = self._tensor(content).whole().numpy()
            return array if tag == "array" else array[()]
        if tag == "sparse":
            indices, values, shape = self.decode(content)
            return torch.sparse_coo_tensor(indices.whole(), values.whole(), shape, check_invariants=True)
        if tag == "deque":
            return collections.deque(self.decode(content[0], now), content[1])
        if tag == "defaultdict":
            return collections.defaultdict(_FACTORIES[content[1]], self.decode(content[0], now))
        if tag in _SEQUENCES:
            return _SEQUENCES[tag](self.decode(content, now))
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(self.decode(content, now)))
        return _TEXTS[tag][2](content) if tag in _TEXTS else self._of_own_class(tag, content)

    def _of_own_class(self, tag: str, content: Any) -> Any:
        if tag == "parameter":
            return self._classes.parameters()[content]
        if tag == "same":
            return self._objects[content]
        if tag == "generator":
            return torch.Generator(self._placed(content[0])).set_state(self._tensor(content[1]).whole())
        cls: Any = self._classes.find(content[0], _BASES[tag])
        if tag == "enum":
            return cls(content[1]) if issubclass(cls, enum.Flag) and type(content[1]) is int else cls[content[1]]
        if tag == "record":
            return tuple.__new__(cls, self.decode(content[1], now=True))
        _, shell, attributes = content
        if tag == "wrapper":
            value = make_wrapper(cls, *shell[:2], dtype=dtype_named(shell[2]), device=self._placed(shell[3]))
        else:
            value = as_subclass(cls, self._read(shell)) if tag == "subclass" else empty_instance(cls)
        self._objects.append(value)
        fill_instance(value, self.decode(attributes, now=True))
        return value

    def _read(self, content: Any) -> torch.Tensor:
        saved = self._tensor(content)
        return saved.whole().to(self._placed(saved.about.get("device")))

    def _placed(self, device: str | None) -> torch.device:
        return torch.device("cpu") if device == "cpu" else self._device


def map_leaves(value: Any, cls: type, function: Callable[[Any], Any]) -> Any:
    """Replace the instances of a class in what a decoder gave."""
    if isinstance(value, cls):
        return function(value)
    if isinstance(value, dict):
        result = value.copy()
        dict.update(result, {key: map_leaves(member, cls, function) for key, member in value.items()})
        return result
    if type(value) in (list, tuple, collections.deque):
        members = [map_leaves(member, cls, function) for member in value]
        if isinstance(value, collections.deque):
            return collections.deque(members, value.maxlen)
        return type(value)(members)
    return value
