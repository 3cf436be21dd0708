"""Python values as JSON, and back. Only the types that are listed here come back, so no code is ever run."""

import base64
import collections
import math
import pathlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from zcore._checkpoint.tensorfile import dtype_named, name_of
from zcore._errors import ZcoreError

_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "ordered": collections.OrderedDict, "dict": dict}
_FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float)}
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "dtype": (torch.dtype, name_of, dtype_named),
    "device": (torch.device, str, torch.device),
    "path": (pathlib.PurePath, str, pathlib.Path),
}


def encode(value: Any, where: str, tensor: Callable[[torch.Tensor, str], Any]) -> Any:
    """Anything but a plain scalar or list becomes `{tag: content}`. `tensor` gives the content for a dense tensor."""

    def each(values: Any) -> list[Any]:
        return [encode(member, f"{where}/{index}", tensor) for index, member in enumerate(values)]

    numpy = sys.modules.get("numpy")
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, torch.Tensor) and not (value.is_meta or value.is_quantized or value.is_nested):
        if value.layout == torch.strided:
            return {"tensor": tensor(value, where)}
        if value.layout == torch.sparse_coo:
            return {"sparse": each([value.coalesce().indices(), value.coalesce().values(), value.shape])}
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
        native = numpy.array(value, dtype=value.dtype.newbyteorder("="), order="C")
        return {"array" if isinstance(value, numpy.ndarray) else "number": tensor(torch.from_numpy(native), where)}
    if type(value) is list:
        return each(value)
    if type(value) is collections.deque:
        return {"deque": [each(value), value.maxlen]}
    for name, factory in _FACTORIES.items() if type(value) is collections.defaultdict else ():
        if value.default_factory is factory:
            return {"defaultdict": [encode(dict(value), where, tensor), name]}
    for tag, cls in _SEQUENCES.items():
        if type(value) is cls:
            return {tag: each(value)}
    for tag, cls in _MAPPINGS.items():
        if type(value) is cls or (cls is dict and isinstance(value, Mapping)):
            return {tag: [[encode(k, where, tensor), encode(v, f"{where}/{k}", tensor)] for k, v in value.items()]}
    for tag, (cls, write, _) in _TEXTS.items():
        if isinstance(value, cls):
            return {tag: write(value)}
    kind = f"{value.layout} tensor on {value.device}" if isinstance(value, torch.Tensor) else type(value).__name__
    raise ZcoreError(
        f"{where} is a {kind}, which a checkpoint cannot hold without pickling. "
        "Use tensors, arrays, numbers, text, and Python's own containers of those."
    )


def decode(node: Any, tensor: Callable[[Any], Any]) -> Any:
    """`tensor` gives, for the content of a tensor, something that has a method `whole()`."""
    if isinstance(node, list):
        return [decode(member, tensor) for member in node]
    if not isinstance(node, dict):
        return node
    ((tag, content),) = node.items()
    if tag == "tensor":
        return tensor(content)
    if tag in ("array", "number"):
        array = tensor(content).whole().numpy()
        return array if tag == "array" else array[()]
    if tag == "sparse":
        indices, values, shape = decode(content, tensor)
        return torch.sparse_coo_tensor(indices.whole(), values.whole(), shape, check_invariants=True)
    if tag == "deque":
        return collections.deque(decode(content[0], tensor), content[1])
    if tag == "defaultdict":
        return collections.defaultdict(_FACTORIES[content[1]], decode(content[0], tensor))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(content, tensor))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(content, tensor)))
    return _TEXTS[tag][2](content)


def map_leaves(value: Any, cls: type, function: Callable[[Any], Any]) -> Any:
    """Replace the instances of a class in what `decode` gave."""
    if isinstance(value, cls):
        return function(value)
    if isinstance(value, dict):
        result = value.copy()
        dict.update(result, {key: map_leaves(member, cls, function) for key, member in value.items()})
        return result
    if isinstance(value, list | tuple | collections.deque):
        members = [map_leaves(member, cls, function) for member in value]
        return (
            collections.deque(members, value.maxlen) if isinstance(value, collections.deque) else type(value)(members)
        )
    return value
