"""A weight that seems to be on the device, and comes there only when it is needed."""

from collections.abc import Callable
from typing import Any

import torch

from zcore_gemini import _torch_private as private


class Weight:
    """The values of a parameter. The parameter itself is never written."""

    def __init__(
        self, values: torch.Tensor, dtype: torch.dtype, device: torch.device, note: Callable[[torch.Tensor], None]
    ) -> None:
        self.device, self._values, self._note = device, values.detach(), note
        self.layout = torch.empty_like(self._values, dtype=dtype, device="meta")
        self.wanted = False
        """Whether it stays on the device after an operator has used it."""
        self.resident: torch.Tensor | None = None

    def load(self) -> torch.Tensor:
        whole = self.resident
        if whole is None:
            whole = torch.empty_like(self.layout, device=self.device).copy_(self._values.to(self.layout.dtype))
            self._note(whole)
        self.resident = whole if self.wanted else None
        return whole

    def remember(self, whole: torch.Tensor) -> None:
        self._values = whole.to("cpu", copy=True)


class AbsentTensor(torch.Tensor):
    """Autograd saves this and its views, so the graph holds no weight on the device."""

    __torch_function__ = private.NO_TORCH_FUNCTION
    _weight: Weight
    _view: torch.Tensor

    @staticmethod
    def of(weight: Weight, view: torch.Tensor) -> "AbsentTensor":
        tensor: AbsentTensor = private.wrapper(AbsentTensor, view, weight.device)
        tensor._weight, tensor._view = weight, view
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if op.is_view and isinstance(first, AbsentTensor):
            views = op(first._view, *args[1:], **kwargs)
            # A wrapper has only a layout: no other dtype, and no pending conjugation.
            if all(v.dtype == first.dtype and not (v.is_conj() or v.is_neg()) for v in private.tensors_in(views)):
                return private.tree_map_only(torch.Tensor, lambda view: cls.of(first._weight, view), views)
        wholes: dict[Weight, torch.Tensor] = {}

        def load(tensor: AbsentTensor) -> torch.Tensor:
            if tensor._weight not in wholes:
                wholes[tensor._weight] = tensor._weight.load()
            return wholes[tensor._weight].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        plain_args, plain_kwargs = private.tree_map_only(AbsentTensor, load, (args, kwargs))
        result = op(*plain_args, **plain_kwargs)
        for tensor in private.written_by(op, args, kwargs):
            if isinstance(tensor, AbsentTensor):
                tensor._weight.remember(wholes[tensor._weight])
        return first if isinstance(first, AbsentTensor) and result is plain_args[0] else result

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def data_ptr(self) -> int:
        """Native code gets an address that is good until control enters or leaves a module."""
        self._weight.wanted = True
        return self._weight.load().data_ptr() + int(self.storage_offset()) * self.itemsize
