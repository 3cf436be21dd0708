"""Takes an instance apart into plain values, and puts one together again, without running any code of its class."""

import contextlib
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from zcore._torch.tensors import as_subclass, has_own_dispatch, make_wrapper, tree_map_only


class PlainToUsers(torch.Tensor):
    """A subclass that stands for ordinary values. It is saved and copied as those, and never taken apart."""


def is_tensor_subclass(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not (
        type(value) is torch.Tensor or isinstance(value, torch.nn.Parameter | PlainToUsers)
    )


def wraps_tensors(tensor: torch.Tensor) -> bool:
    """Whether it has no memory of its own, only tensors among its attributes, as quantized state has."""
    return has_own_dispatch(type(tensor)) and not isinstance(tensor, PlainToUsers)


def rebuilt_on_host(tensor: torch.Tensor, copy: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A subclass's tensor from copies of its parts. Its own `clone` may be missing, or drop its attributes."""
    if wraps_tensors(tensor):
        result = make_wrapper(type(tensor), tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    else:
        result = as_subclass(type(tensor), copy(as_subclass(torch.Tensor, tensor)))
    fill_instance(result, tree_map_only(torch.Tensor, copy, attributes_of(tensor)))
    return result


def is_plain_object(value: object) -> bool:
    """Whether its attributes are all that there is to it, as opposed to a function, a lock or a subclass of list."""
    try:
        empty_instance(type(value))
    except TypeError:
        return False
    return not isinstance(value, type | types.FunctionType)


def empty_instance(cls: type) -> Any:
    return types.SimpleNamespace() if cls is types.SimpleNamespace else object.__new__(cls)


def attributes_of(value: object) -> dict[str, Any]:
    attributes = dict(getattr(value, "__dict__", {}))
    for name, slot in _slots(type(value)).items():
        with contextlib.suppress(AttributeError):  # it is unset
            attributes[name] = slot.__get__(value)
    return attributes


def fill_instance(value: object, attributes: Mapping[str, Any]) -> None:
    slots = _slots(type(value))
    for name, attribute in attributes.items():
        if name in slots:
            slots[name].__set__(value, attribute)
        else:
            object.__getattribute__(value, "__dict__")[name] = attribute


def _slots(cls: type) -> dict[str, Any]:
    members = (item for each in reversed(cls.__mro__) if "__slots__" in vars(each) for item in vars(each).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}
