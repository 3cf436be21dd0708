"""Tensors with their whole shape and no memory, and what Python code may do with them besides operators."""

import copy
import functools
from collections.abc import Callable
from typing import Any, cast

import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.tiers import HOST
from zcore._runtime.libraries import weight_format
from zcore._runtime.storage.sources import Parked, Source
from zcore._runtime.storage.stores import Store
from zcore._runtime.storage.units import Weight
from zcore._runtime.tensor.backing import Backing
from zcore._torch.dynamo import uncompiled
from zcore._torch.instances import PlainToUsers
from zcore._torch.modes import unobserved
from zcore._torch.tensors import (
    PARAMETER_MARK,
    as_subclass,
    no_torch_dispatch,
    no_torch_function,
    swap_contents,
    with_flags_of,
)

_tensor: Any = torch.Tensor
_get_grad, _set_grad = _tensor.grad.__get__, _tensor.grad.__set__
ENGINE_ATTRIBUTES = ("_zcore_source", "_zcore_backing", "_zcore_whole", "_zcore_weight", PARAMETER_MARK)


class PagedTensor(PlainToUsers):
    """Any operator pages it in. Views of it stay paged, and autograd saves it as it is."""

    _zcore_source: Source
    _zcore_backing: Backing
    _zcore_weight: Weight | None = None  # for a prepared parameter
    _zcore_whole = False  # it is known to show all of its source, in the source's own layout
    _run_operator: Callable[..., Any]  # see install.py

    __torch_function__ = no_torch_function

    @classmethod
    @uncompiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return PagedTensor._run_operator(op, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return _tensor.data.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self._zcore_backing.assign_data(self, value)

    @property
    def grad(self) -> torch.Tensor | None:
        """A weight's is the engine's: autograd's own field holds one only until the engine's hook takes it."""
        weight = self._zcore_weight
        if weight is None:
            return _get_grad(self)
        return self._zcore_backing.read_gradient(weight)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        weight = self._zcore_weight
        if weight is None:
            _set_grad(self, value)
        else:
            self._zcore_backing.assign_gradient(weight, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    @property
    @uncompiled
    def _zcore_plain(self) -> torch.Tensor:
        """For code that Dynamo compiles, which cannot trace this class."""
        return Unpage.apply(self)

    def data_ptr(self) -> int:
        self._zcore_backing.expose_address(self._zcore_source)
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
        if self._zcore_backing.is_closed:
            return f"<tensor of shape {list(self.shape)} from a closed engine>"
        if isinstance(self._zcore_source, Store) and self._zcore_source.shard.slot is None:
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
            self._zcore_backing.copied(result)
        return result


class Unpage(torch.autograd.Function):
    """Gives a paged tensor's resident memory as a plain tensor, through which gradients still flow."""

    @staticmethod
    def forward(ctx: Any, weight: PagedTensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return real(weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


@functools.cache
def _paged_class(cls: type[torch.Tensor], has_format: bool) -> type[PagedTensor]:
    """The paged form of a parameter's class, so that a user's subclass keeps its methods."""
    if issubclass(cls, PagedTensor):
        return cls
    if cls in (torch.nn.Parameter, torch.Tensor):
        return PagedTensor
    # A quantized parameter's own ways to move would put a plain class around a paged tensor.
    moves = {name: getattr(torch.Tensor, name) for name in ("to", "cpu", "cuda", "xpu") if has_format}
    return type(cls.__name__, (PagedTensor, cls), {"_zcore_class": cls} | moves)


def paged(source: Source, backing: Backing, cls: type[PagedTensor] = PagedTensor) -> Any:
    """A new tensor over all of a source."""
    with unobserved():
        tensor = as_subclass(cls, source.hollow(PagedTensor))
    tensor._zcore_source, tensor._zcore_backing, tensor._zcore_whole = source, backing, True
    return tensor


def paged_beside(weight: Weight, source: Source) -> Any:
    """`paged`, for something of a weight's, such as its gradient."""
    return paged(source, cast(PagedTensor, weight.parameter)._zcore_backing)


def page(parameter: torch.Tensor, store: Store, backing: Backing) -> None:
    """Put a store behind a parameter, or behind an inner tensor of one, in place."""
    cls = _paged_class(type(parameter), weight_format(parameter) is not None)
    mark = {PARAMETER_MARK: isinstance(parameter, torch.nn.Parameter)}
    swap_contents(parameter, paged(store, backing, cls), _refuse_stale_graph)
    vars(parameter).update({"_zcore_source": store, "_zcore_backing": backing, "_zcore_whole": True} | mark)


def unpage(parameter: PagedTensor) -> None:
    """Undo `page`: the parameter gets memory of its own, in place."""
    ordinary = torch.nn.Parameter if isinstance(parameter, torch.nn.Parameter) else torch.Tensor
    store, cls = cast(Store, parameter._zcore_source), getattr(parameter, "_zcore_class", ordinary)
    values = store.layout.view(parameter._zcore_backing.exact_copy(store))
    swap_contents(parameter, as_subclass(cls, values), _refuse_stale_graph)
    for name in ENGINE_ATTRIBUTES:
        vars(parameter).pop(name, None)


def _refuse_stale_graph(gradient: torch.Tensor) -> None:
    raise ZcoreError("This graph was built before prepare, so its gradients would be lost. Run the forward pass again.")


def repoint(tensor: Any, source: Source) -> None:
    """Put another source behind a paged tensor, as assigning `.data` does: its old views keep the old one."""
    _tensor.data.__set__(tensor, paged(source, tensor._zcore_backing))
    tensor._zcore_source = source


def weight_of(value: object) -> Weight | None:
    """That of a prepared parameter. None for anything else."""
    return getattr(value, "_zcore_weight", None)


def take_local_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """Empty autograd's own `.grad` field, and return what it held."""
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
    return with_flags_of(tensor, view)


def real(tensor: PagedTensor) -> torch.Tensor:
    """Page a tensor in. The result aliases the resident memory: it is for reading, and keeps that memory alive."""
    flat = tensor._zcore_backing.read(tensor._zcore_source)
    with no_torch_dispatch():  # showing a view to the modes takes several times as long as making it
        return over(tensor, flat)


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The values of any tensor, detached, in memory that the engine does not manage."""
    if not isinstance(tensor, PagedTensor):
        return tensor.detach()
    source, backing = tensor._zcore_source, tensor._zcore_backing
    if isinstance(source, Store) and backing.is_lossy:
        return over(tensor, backing.exact_copy(source))
    return (over(tensor, source.peek()) if isinstance(source, Parked) else real(tensor)).clone()


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """The values of any tensor on the host. A weight's are those of its master."""
    if not isinstance(tensor, PagedTensor):
        return tensor.to(HOST)
    if (store := whole_store(tensor)) is None:
        return plain(tensor).to(HOST)
    return _in_usual_order(store, tensor._zcore_backing.exact_copy(store.exact, HOST)).detach()


def _in_usual_order(store: Store, flat: torch.Tensor) -> torch.Tensor:
    """The order of memory that a topology has given a weight is of no use to a copy, and safetensors refuses it."""
    values = store.layout.view(flat)
    return values.contiguous() if store.mesh.parts > 1 else values


def _exact(tensor: PagedTensor) -> torch.Tensor:
    """A weight in fp32 under mixed precision, so that a copy of a model can train or average on its own."""
    weight = tensor._zcore_weight
    if weight is None:
        return plain(tensor)
    data = weight.data
    return _in_usual_order(data, tensor._zcore_backing.exact_copy(data.exact)).to(weight.exact_dtype)


def _unpaged(tensor: PagedTensor, result: torch.Tensor) -> torch.Tensor:
    """Give plain values a tensor's class and attributes, as it would have them without the engine."""
    if isinstance(tensor, torch.nn.Parameter):
        result = as_subclass(getattr(tensor, "_zcore_class", torch.nn.Parameter), result)
    vars(result).update({name: value for name, value in vars(tensor).items() if name not in ENGINE_ATTRIBUTES})
    return result.requires_grad_(tensor.requires_grad)
