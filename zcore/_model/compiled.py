"""Lets a compiled block run as one graph: it is given plain weights, and what it saves of them is paged again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from zcore import _torch_private as private
from zcore._model.precision import WrappedForward
from zcore._runtime.world import has_parts
from zcore._tensors.paged import PagedTensor, real
from zcore._tensors.store import Source

_Around = Callable[[Callable[..., Any], Any, Any], Any]


def wrap(module: torch.nn.Module, entry: str, around: _Around) -> None:
    call = getattr(module, entry)
    if not isinstance(call, _CompiledCall):
        setattr(module, entry, _CompiledCall(module, call, around))


class _CompiledCall(WrappedForward):
    """Takes the place of a block's compiled code."""

    def __init__(self, module: torch.nn.Module, call: Callable[..., Any], around: _Around) -> None:
        super().__init__(call, around)
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._with_plain_weights, args, kwargs)

    def _with_plain_weights(self, *args: Any, **kwargs: Any) -> Any:
        with _plain_weights(self._module) as origins, _paging_saved(origins):
            return self.__wrapped__(*args, **kwargs)


class _Unpage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: PagedTensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return real(weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


@private.uncompiled
def _plain_values(tensor: PagedTensor) -> torch.Tensor:
    return _Unpage.apply(tensor)


PagedTensor._zcore_plain = property(_plain_values)  # type: ignore[attr-defined]
private.show_to_flex_attention(PagedTensor, "_zcore_plain")


@contextlib.contextmanager
def _plain_weights(block: torch.nn.Module) -> Iterator[list[tuple[torch.Tensor, PagedTensor]]]:
    tables = {module: private.parameters_of(module) for module in block.modules()}
    plain = {p: _Unpage.apply(p) for p in block.parameters() if isinstance(p, PagedTensor) and not has_parts(p)}
    try:
        for module, table in tables.items():
            private.replace_parameters(module, {name: plain.get(p, p) for name, p in table.items()})
        yield [(tensor, weight) for weight, tensor in plain.items()]
    finally:
        for module, table in tables.items():
            private.replace_parameters(module, table)


@attrs.frozen
class _SavedWeight:
    weight: PagedTensor
    source: Source
    version: int
    geometry: tuple[torch.Size, tuple[int, ...], int]


@contextlib.contextmanager
def _paging_saved(origins: list[tuple[torch.Tensor, PagedTensor]]) -> Iterator[None]:
    outer_pack, outer_unpack = private.saved_tensor_hooks() or (_with_version, _check_version)
    spans: dict[int, list[tuple[int, PagedTensor]]] = {}
    for tensor, weight in origins:
        spans.setdefault(private.storage_id(tensor), []).append((int(tensor.storage_offset()), weight))
    origins.clear()  # autograd keeps these hooks, which must not keep the whole weights

    @torch.compiler.disable
    def pack(tensor: torch.Tensor) -> Any:
        is_dense = tensor.layout == torch.strided and type(tensor) is torch.Tensor
        for start, weight in spans.get(private.storage_id(tensor), ()) if is_dense else ():
            offset = int(tensor.storage_offset()) - start
            if tensor.dtype == weight.dtype and 0 <= offset < weight.numel():
                geometry = tensor.shape, tensor.stride(), offset
                return _SavedWeight(weight, weight._zcore_source, private.version(weight), geometry)
        return outer_pack(tensor)

    @torch.compiler.disable
    def unpack(saved: Any) -> torch.Tensor:
        if not isinstance(saved, _SavedWeight):
            return outer_unpack(saved)
        _check_version((saved.weight, saved.version))
        whole = saved.source.read()
        shape, strides, offset = saved.geometry
        return whole.as_strided(shape, strides, whole.storage_offset() + offset)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield


def _with_version(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), private.version(tensor)


def _check_version(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Autograd skips this check for tensors that hooks have packed."""
    tensor, version = saved
    if private.version(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation"
        )
    return tensor
