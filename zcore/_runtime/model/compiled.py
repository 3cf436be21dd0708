"""Lets a compiled block run as one graph: it is given plain weights, and what it saves of them is paged again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.divided.tensor import DividedTensor
from zcore._runtime.messages import Warnings
from zcore._runtime.model.wrappers import WrappedMethod
from zcore._runtime.storage.sources import Source
from zcore._runtime.tensor.formats import inner_tensors
from zcore._runtime.tensor.paged import PagedTensor, Unpage, weight_of
from zcore._runtime.training.activations import CHANGED_IN_PLACE
from zcore._runtime.training.world import has_parts
from zcore._torch.autograd import saved_tensor_hooks
from zcore._torch.modules import parameters_of, replace_parameters
from zcore._torch.tensors import storage_id, tree_leaves, version_of

_Around = Callable[[Callable[..., Any], Any, Any], Any]
_UNCOMPILED = "A compiled block has tensors that ranks divide among them, so it runs as if it were not compiled."


def wrap_compiled(module: torch.nn.Module, entry: str, around: _Around, warnings: Warnings) -> None:
    call = getattr(module, entry)
    if quantized := [name for name, each in module.named_parameters() if inner_tensors(each) is not None]:
        raise ZcoreError(f"A block whose {quantized[0]} is quantized and sharded cannot be compiled. Run it as it is.")
    if not isinstance(call, _CompiledCall):
        setattr(module, entry, _CompiledCall(module, call, around, warnings))


class _CompiledCall(WrappedMethod):
    """Takes the place of a block's compiled code."""

    def __init__(self, module: torch.nn.Module, call: Callable[..., Any], around: _Around, warnings: Warnings) -> None:
        super().__init__(call, around)
        self._module, self._warnings = module, warnings
        self._has_divided_weights = any(weight.axis for weight in filter(None, map(weight_of, module.parameters())))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._with_plain_weights, args, kwargs)

    def _with_plain_weights(self, *args: Any, **kwargs: Any) -> Any:
        if self._has_divided_weights or any(isinstance(each, DividedTensor) for each in tree_leaves((args, kwargs))):
            self._warnings.once("compiled and divided", _UNCOMPILED)
            with torch.compiler.set_stance("force_eager"):
                return self.__wrapped__(*args, **kwargs)
        with _plain_weights(self._module) as origins, _paging_saved(origins):
            return self.__wrapped__(*args, **kwargs)


@contextlib.contextmanager
def _plain_weights(block: torch.nn.Module) -> Iterator[list[tuple[torch.Tensor, PagedTensor]]]:
    tables = {module: parameters_of(module) for module in block.modules()}
    plain = {p: Unpage.apply(p) for p in block.parameters() if isinstance(p, PagedTensor) and not has_parts(p)}
    try:
        for module, table in tables.items():
            replace_parameters(module, {name: plain.get(p, p) for name, p in table.items()})
        yield [(tensor, weight) for weight, tensor in plain.items()]
    finally:
        for module, table in tables.items():
            replace_parameters(module, table)


@attrs.frozen
class _SavedWeight:
    """What autograd keeps in the place of a view of a whole weight."""

    weight: PagedTensor
    source: Source
    version: int
    geometry: tuple[torch.Size, tuple[int, ...], int]


@contextlib.contextmanager
def _paging_saved(origins: list[tuple[torch.Tensor, PagedTensor]]) -> Iterator[None]:
    outer_pack, outer_unpack = saved_tensor_hooks() or (_with_version, _check_version)
    spans: dict[int, list[tuple[int, PagedTensor]]] = {}
    for tensor, weight in origins:
        spans.setdefault(storage_id(tensor), []).append((int(tensor.storage_offset()), weight))
    origins.clear()  # autograd keeps these hooks, which must not keep the whole weights

    @torch.compiler.disable
    def pack(tensor: torch.Tensor) -> Any:
        is_dense = tensor.layout == torch.strided and type(tensor) is torch.Tensor
        for start, weight in spans.get(storage_id(tensor), ()) if is_dense else ():
            offset = int(tensor.storage_offset()) - start
            if tensor.dtype == weight.dtype and 0 <= offset < weight.numel():
                geometry = tensor.shape, tensor.stride(), offset
                return _SavedWeight(weight, weight._zcore_source, version_of(weight), geometry)
        return outer_pack(tensor)

    @torch.compiler.disable
    def unpack(saved: Any) -> torch.Tensor:
        if not isinstance(saved, _SavedWeight):
            return outer_unpack(saved)
        _check_version((saved.weight, saved.version))
        whole = saved.weight._zcore_backing.read(saved.source)
        shape, strides, offset = saved.geometry
        return whole.as_strided(shape, strides, whole.storage_offset() + offset)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield


def _with_version(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor.detach(), version_of(tensor)


def _check_version(saved: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Autograd skips this check for tensors that hooks have packed."""
    tensor, version = saved
    if version_of(tensor) != version:
        raise RuntimeError(CHANGED_IN_PLACE)
    return tensor
