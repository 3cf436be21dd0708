"""Parameters that are made of several plain tensors, as quantized ones are.

Note: weight formats
A `WeightFormat` names a parameter's *inner* tensors. Each becomes a frozen weight of its own in the parameter's unit,
and a paged tensor in place. The object around them is left as it is, so its library's code runs unchanged, and the
operators of that code page in what they need. A parameter that has memory of its own is paged too. One that has none is
a *wrapper*.
"""

from collections.abc import Callable, Iterable, Iterator

import torch

from zcore._runtime.libraries import weight_format
from zcore._runtime.storage.units import Weight, WeightStore
from zcore._runtime.tensor.paged import weight_of, whole_store
from zcore._torch.instances import attributes_of, rebuilt_on_host, wraps_tensors
from zcore._torch.tensors import move_wrapper


def inner_tensors(parameter: torch.Tensor) -> dict[str, torch.Tensor] | None:
    """None for an ordinary parameter."""
    inner = None if (form := weight_format(parameter)) is None else form.inner_tensors(parameter)
    return None if inner is None else {name: _original(tensor) for name, tensor in inner.items()}


def tensors_behind(parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    """What is sharded for any parameter, by what each adds to its name."""
    if (inner := inner_tensors(parameter)) is None:
        return {"": parameter}
    return ({} if wraps_tensors(parameter) else {"": parameter}) | {f".{name}": each for name, each in inner.items()}


def all_behind(parameters: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    return (tensor for parameter in parameters for tensor in tensors_behind(parameter).values())


def weights_behind(parameters: Iterable[torch.Tensor]) -> list[Weight]:
    """Those that have been prepared."""
    return list(filter(None, map(weight_of, all_behind(parameters))))


def adapt_formats(model: torch.nn.Module, device: torch.device) -> None:
    """Have each new weight's format make it ready."""
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if (form := weight_format(parameter)) is not None and not weights_behind([parameter]):
                form.adapt(module, parameter, device)


def follow_inner_tensors(wrapper: torch.Tensor, device: torch.device) -> None:
    """Have a wrapper, and any inside it, say that it is on the device that its tensors have gone to."""
    if wraps_tensors(wrapper) and wrapper.device != device:
        move_wrapper(wrapper, device)
        for value in attributes_of(wrapper).values():
            if isinstance(value, torch.Tensor):
                follow_inner_tensors(value, device)


def copy_of_wrapper(wrapper: torch.Tensor, copy: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """`copy` puts a plain or paged tensor on the host."""
    return rebuilt_on_host(wrapper, lambda each: copy_of_wrapper(each, copy) if wraps_tensors(each) else copy(each))


def _original(tensor: torch.Tensor) -> torch.Tensor:
    """`Module.to` rebuilds a wrapper around views of its tensors, even if nothing moves."""
    if weight_of(tensor) is None and isinstance(store := whole_store(tensor), WeightStore):
        return next((weight.parameter for weight in store.unit.weights if weight.data is store), tensor)
    return tensor
