"""Tensors with their whole shape and no memory, and what Python code may do with them besides operators."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from zcore import _torch_private as private
from zcore._errors import ZcoreError
from zcore._tensors.store import Parked, Source, Store

if TYPE_CHECKING:
    from zcore._runtime.units import Weight

_tensor: Any = torch.Tensor
_get_grad, _set_grad = _tensor.grad.__get__, _tensor.grad.__set__
_TIDYING = ("zero_grad", "_apply")
_SOME_GRADIENT = torch.empty(0, device="cpu")
ENGINE_ATTRIBUTES = ("_zcore_source", "_zcore_whole", "_zcore_weight", private.PARAMETER_MARK)


class PagedTensor(torch.Tensor):
    """Any operator pages it in. Views of it stay paged, and autograd saves it as it is."""

    _zcore_source: Source
    _zcore_weight: "Weight | None" = None
    _zcore_whole = False  # it is known to show all of its source, in the source's own layout
    _run_operator: Callable[..., Any]  # set by the dispatch module, which needs this class

    __torch_function__ = private.no_torch_function

    @classmethod
    @private.uncompiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return PagedTensor._run_operator(op, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return _tensor.data.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self._zcore_source.runtime.writer.assign(self, value)

    @property
    def grad(self) -> torch.Tensor | None:
        """A weight's is the engine's: autograd's own field holds one only until the engine's hook takes it."""
        weight = self._zcore_weight
        if weight is None:
            return _get_grad(self)
        # Clearing or moving a gradient that is not there must not wait for the next one.
        gradients, caller = weight.data.runtime.gradients, sys._getframe(1)
        if private.only_clears(caller):  # making a paged tensor of each would be most of its time
            gradients.settle(weight)
            return None if weight.grad is None else _SOME_GRADIENT
        return gradients.get(weight) if caller.f_code.co_name in _TIDYING else gradients.look(weight)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        weight = self._zcore_weight
        if weight is None:
            _set_grad(self, value)
        else:
            weight.data.runtime.writer.assign_gradient(weight, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    def data_ptr(self) -> int:
        source = self._zcore_source
        source.hand_out()
        source.runtime.pager.watch(source)
        return super().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        array = plain(self).requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # a write to this copy would be lost
        return array

    def tolist(self) -> Any:
        return plain(self).tolist()

    # torch.tensor([weight[0], ...]) converts its elements with dispatch turned off.

    def __float__(self) -> float:
        return float(real(self))

    def __int__(self) -> int:
        return int(real(self))

    def __index__(self) -> int:
        return real(self).__index__()

    def __complex__(self) -> complex:
        return complex(real(self))

    def __bool__(self) -> bool:
        return bool(real(self))

    # These write element by element through the raw pointer.

    def apply_(self, callable: Callable[..., Any]) -> torch.Tensor:
        return self.copy_(plain(self).apply_(callable))

    def map_(self, other: torch.Tensor, callable: Callable[..., Any]) -> torch.Tensor:
        return self.copy_(plain(self).map_(plain(other), callable))

    def share_memory_(self) -> "PagedTensor":
        raise ZcoreError("share_memory_() cannot work on a sharded tensor. Share the tensors of state_dict() instead.")

    def __dlpack__(self, **options: Any) -> Any:
        self.data_ptr()
        return real(self).requires_grad_(self.requires_grad).__dlpack__(**options)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self._zcore_source.runtime.party.closed:
            return f"<tensor of shape {list(self.shape)} from a closed engine>"
        if isinstance(self._zcore_source, Store) and self._zcore_source.cell.released:
            return f"<tensor of shape {list(self.shape)} from a released model>"
        return repr(_unpaged(self, plain(self)))

    def __format__(self, specification: str) -> str:
        return format(_unpaged(self, plain(self)), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpaged(self, _exact(self)).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        result = memo[id(self)] = _unpaged(self, _exact(self))
        vars(result).update(copy.deepcopy(vars(result), memo))
        if isinstance(result, torch.nn.Parameter):
            self._zcore_source.runtime.initializer.note(result)
        return result


private.allow_foreach(PagedTensor)


@functools.cache
def _paged_class(cls: type[torch.Tensor]) -> type[PagedTensor]:
    """The paged form of a parameter's class, so that a user's subclass keeps its methods."""
    if issubclass(cls, PagedTensor):
        return cls
    return PagedTensor if cls is torch.nn.Parameter else type(cls.__name__, (PagedTensor, cls), {"_zcore_class": cls})


def paged(source: Source, cls: type[PagedTensor] = PagedTensor) -> Any:
    """A new tensor over all of a source."""
    with private.unobserved():
        tensor = private.as_subclass(cls, source.hollow(PagedTensor))
    tensor._zcore_source, tensor._zcore_whole = source, True
    return tensor


def page(parameter: torch.Tensor, store: Store) -> None:
    """Put a store behind a parameter, in place."""
    private.become(parameter, paged(store, _paged_class(type(parameter))), _refuse_stale_graph)
    vars(parameter).update({"_zcore_source": store, "_zcore_whole": True, private.PARAMETER_MARK: True})


def _refuse_stale_graph(gradient: torch.Tensor) -> None:
    raise ZcoreError("This graph was built before prepare, so its gradients would be lost. Run the forward pass again.")


def _accepts_as_data(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    """A weight's own setter judges what it is given, on every kind of device."""
    if isinstance(source, PagedTensor) and not isinstance(tensor, PagedTensor):
        raise ZcoreError("A plain tensor's .data cannot become an alias of a sharded one. Assign a clone() of it.")
    return isinstance(tensor, PagedTensor) and tensor._zcore_weight is not None


private.before_data_assignment(_accepts_as_data)


def repoint(tensor: PagedTensor, store: Store) -> None:
    """Put another store behind a paged tensor, as assigning `.data` does: its old views keep the old one."""
    _tensor.data.__set__(tensor, paged(store))
    tensor._zcore_source = store


def take_local_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    if (gradient := _get_grad(parameter)) is not None:
        _set_grad(parameter, None)
    return gradient


def whole_store(tensor: object) -> Store | None:
    """The store that a tensor shows all of, in the store's own layout."""
    if isinstance(tensor, PagedTensor) and isinstance(store := tensor._zcore_source, Store):
        if tensor._zcore_whole:
            return store
        same = tensor.dtype == store.dtype and store.layout.matches(tensor) and not tensor.storage_offset()
        return store if same and not (tensor.is_conj() or tensor.is_neg()) else None
    return None


def over(tensor: PagedTensor, flat: torch.Tensor) -> torch.Tensor:
    """The view that a paged tensor is of its source, taken of real memory instead."""
    if tensor._zcore_whole:
        return tensor._zcore_source.layout.view(flat)
    dtype = tensor.dtype
    if dtype is tensor._zcore_source.dtype:
        view = flat.as_strided(tensor.shape, tensor.stride(), flat.storage_offset() + tensor.storage_offset())
    else:
        offset = flat.storage_offset() * flat.itemsize // dtype.itemsize + tensor.storage_offset()
        view = flat.new_empty(0, dtype=dtype).set_(flat.untyped_storage(), offset, tensor.shape, tensor.stride())
    return private.with_flags_of(tensor, view)


def real(tensor: PagedTensor) -> torch.Tensor:
    """Page a tensor in. The result aliases the resident memory: it is for reading, and keeps that memory alive."""
    return over(tensor, tensor._zcore_source.read())


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The values of any tensor, detached, in memory that the engine does not manage."""
    if not isinstance(tensor, PagedTensor):
        return tensor.detach()
    source = tensor._zcore_source
    if isinstance(source, Store) and source.runtime.sharding.tolerance:
        return over(tensor, source.runtime.pager.exact_copy(source))
    return (over(tensor, source.peek()) if isinstance(source, Parked) else real(tensor)).clone()


def _exact(tensor: PagedTensor) -> torch.Tensor:
    """A weight in fp32 under mixed precision, so that a copy of a model can train or average on its own."""
    weight = tensor._zcore_weight
    if weight is None:
        return plain(tensor)
    data = weight.data
    return data.layout.view(data.runtime.pager.exact_copy(data.exact)).to(weight.exact_dtype)


def _unpaged(tensor: PagedTensor, result: torch.Tensor) -> torch.Tensor:
    """Give plain values a tensor's class and attributes, as it would have them without the engine."""
    if isinstance(tensor, torch.nn.Parameter):
        result = private.as_subclass(getattr(tensor, "_zcore_class", torch.nn.Parameter), result)
    vars(result).update({name: value for name, value in vars(tensor).items() if name not in ENGINE_ATTRIBUTES})
    return result.requires_grad_(tensor.requires_grad)
