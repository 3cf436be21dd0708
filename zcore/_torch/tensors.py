"""Tensor subclasses, and the memory behind tensors."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils import _pytree

_C: Any = torch._C
_T = TypeVar("_T", bound=torch.Tensor)

no_torch_function = _C._disabled_torch_function_impl
no_torch_dispatch = _C._DisableTorchDispatch
no_subclass_functions = _C.DisableTorchFunctionSubclass
PARAMETER_MARK = "_is_param"  # makes a tensor subclass an instance of Parameter
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only


def as_subclass(cls: type[_T], tensor: torch.Tensor) -> _T:
    return torch.Tensor._make_subclass(cls, tensor)


def has_own_dispatch(cls: type[torch.Tensor]) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_a_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it has elements, and no memory for them."""
    with _C.DisableTorchFunction():
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
        return is_dense and tensor.numel() > 0 and _C._has_storage(tensor) and not _C._data_address(tensor)


def make_wrapper(cls: type[_T], shape: Sequence[int], strides: Sequence[int] | None, **options: Any) -> _T:
    return torch.Tensor._make_wrapper_subclass(cls, shape, strides, **options)


def move_wrapper(wrapper: torch.Tensor, device: torch.device) -> None:
    """Change the device that it claims to be on. It keeps its identity and attributes."""
    _C._swap_tensor_impl(
        wrapper, make_wrapper(type(wrapper), wrapper.shape, wrapper.stride(), dtype=wrapper.dtype, device=device)
    )


def hollow_tensor(cls: type[torch.Tensor], numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A plain flat tensor with no memory behind it. Native code that asks for its pointer gets an error."""
    wrapper = cls._make_wrapper_subclass(cls, (numel,), dtype=dtype, device=device)
    with no_torch_dispatch():
        hollow = wrapper.as_strided((numel,), (1,))
    if numel:
        _C._set_throw_on_mutable_data_ptr(hollow)
    return hollow


def swap_contents(parameter: torch.Tensor, new: torch.Tensor, stale: Callable[[Any], None]) -> None:
    """Give a parameter another's contents and class. It keeps its identity, attributes, weak references and hooks.

    `stale` is called if a graph from before reaches its old self.
    """
    hooks, late_hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    new.requires_grad_(parameter.requires_grad)
    _C._swap_tensor_impl(parameter, new)
    parameter.__class__, new.__class__ = new.__class__, parameter.__class__
    if hooks is not None:
        parameter._backward_hooks = hooks
    if late_hooks is not None:
        parameter._post_accumulate_grad_hooks = late_hooks
    if new.requires_grad:
        new._backward_hooks = collections.OrderedDict({0: stale})


def with_flags_of(tensor: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """Carry over lazy conjugation and negation."""
    if tensor.is_conj():
        view = view.conj()
    return view._neg_view() if tensor.is_neg() else view


def densified(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd may give a sparse gradient, or zeros that have no memory, as for `sgn`."""
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    return tensor.clone() if tensor._is_zerotensor() else tensor


def memory_is_shared(tensor: torch.Tensor) -> bool:
    """Whether any other tensor is a view of the same storage."""
    return _C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2  # the tensor, and the storage object itself


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def make_copy_on_write(tensor: torch.Tensor) -> None:
    """Mark its storage. The clone is dropped, so the first write only takes the mark off."""
    tensor._lazy_clone()


is_copy_on_write: Callable[[torch.Tensor], bool] = _C._is_cow_tensor


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def version_tracker(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that shares a plain one's count of changes in place, and none of its memory."""
    with no_torch_dispatch(), _C.DisableTorchFunction():
        tracker = tensor.detach()
        tracker.data = tracker.new_empty(0)
    return tracker


def norms_of(tensors: list[torch.Tensor], order: float) -> list[torch.Tensor]:
    """In one call, and in fp32 at least. They have one dtype and one device."""
    return list(torch._foreach_norm(tensors, order, dtype=torch.promote_types(tensors[0].dtype, torch.float32)))


def multiply_all(tensors: list[torch.Tensor], factor: float | torch.Tensor) -> None:
    """Likewise, in place."""
    torch._foreach_mul_(tensors, factor)
