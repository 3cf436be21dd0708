"""The share of CPUAdam's or HybridAdam's state that is on disk, when there is no engine."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from zcore import ZcoreError
from zcore_optim_nvme._disk.tier import DiskSlot, DiskTier
from zcore_optim_nvme._pipeline import Job, Pipeline
from zcore_optim_nvme._staging import Tensors

_State = dict[str, Any]
_States = MutableMapping[Tensor, _State]
_Update = Callable[[Tensor, Tensor, _State], None]


class _Uncast:
    """Carries a tensor through torch's `load_state_dict`, which would cast it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class OffloadedState:
    """A moment that is on disk is a `Slot` in the optimizer's state, with its elements in row-major order."""

    def __init__(self, fraction: float, folder: str | os.PathLike[str] | None) -> None:
        self.fraction, self._folder = fraction, folder
        self._disk = DiskTier(folder) if fraction else None
        self._on_disk: dict[Tensor, bool] = {}
        self._total = self._reserved = 0
        self._torn: str | None = None

    def __reduce__(self) -> Any:
        return OffloadedState, (self.fraction, self._folder)

    def __contains__(self, param: Tensor) -> bool:
        return self._on_disk.get(param, False)

    def choose(self, params: Iterable[Tensor], moments: int) -> None:
        """Of parameters that are new, take the largest that bring the share nearer, and reserve their room."""
        if self._disk is None:
            return
        sizes = {param: param.numel() * param.itemsize * moments for param in params if param not in self._on_disk}
        if not sizes:
            return
        total, reserved, chosen = self._total + sum(sizes.values()), self._reserved, {}
        for param in sorted(sizes, key=lambda param: -sizes[param]):
            chosen[param] = reserved + sizes[param] / 2 <= self.fraction * total
            reserved += sizes[param] * chosen[param]
        self._disk.reserve(reserved, moments * (len(self._on_disk) + len(chosen)))
        self._on_disk |= chosen
        self._total, self._reserved = total, reserved

    def zeros_like(self, param: Tensor) -> Tensor | DiskSlot:
        return self._disk.zeros(param.numel(), param.dtype) if self._disk and param in self else torch.zeros_like(param)

    def shield(self, param: Tensor, saved: _State) -> _State:
        """Hide from torch's loading what is bound for the disk, since it would copy all of it to the device."""

        def is_bound(key: str, value: object) -> bool:
            return param in self and key != "step" and isinstance(value, Tensor) and value.shape == param.shape

        return {key: _Uncast(value) if is_bound(key, value) else value for key, value in saved.items()}

    def adopt(self, states: _States) -> None:
        """Move state that has been loaded to the disk. A tensor of the wrong shape stays, for the step to refuse."""
        if self._disk is not None and self._disk.file.failure:
            self._disk = DiskTier(self._folder)
        for param, state in states.items():
            for key, value in state.items() if self._disk and param in self else ():
                value = value.tensor if isinstance(value, _Uncast) else value
                if key != "step" and isinstance(value, Tensor) and value.shape == param.shape:
                    state[key] = self._disk.put(value.reshape(-1).to(param.dtype))  # type: ignore[union-attr]
        self._torn = None

    @contextlib.contextmanager
    def in_memory(self, states: _States) -> Iterator[None]:
        self.require_whole()
        slots = [(p, own, key, v) for p, own in states.items() for key, v in own.items() if isinstance(v, DiskSlot)]
        try:
            for param, own, key, slot in slots:
                own[key] = slot.read().clone().view(param.shape)  # without the padding that aligned it
            yield
        finally:
            for _, own, key, slot in slots:
                own[key] = slot

    def require_whole(self) -> None:
        if self._torn:
            raise ZcoreError(
                f"A step was left half-applied by {self._torn}. Load the weights and state that you saved."
            )

    def step(self, work: Iterable[tuple[Tensor, Tensor, _State, _Update]]) -> None:
        if self._disk is not None:
            with torch.no_grad():
                Pipeline(self._disk.queue).run(_job(*each) for each in work)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._torn = repr(error) if self._disk else None
            raise


def _job(param: Tensor, grad: Tensor, state: _State, update: _Update) -> Job:
    flat = param.detach().contiguous().view(-1)
    moments: dict[str, DiskSlot | Tensor] = {key: value for key, value in state.items() if isinstance(value, DiskSlot)}
    moments |= {key: value.view(-1) for key, value in state.items() if key != "step" and isinstance(value, Tensor)}

    def update_piece(tensors: Tensors, last: bool) -> Tensors:
        own = {key: tensors[key].to(param.device) for key in moments}
        update(tensors["param"], tensors["grad"], own | {"step": state["step"] if last else state["step"].clone()})
        return own

    def finish() -> None:
        if flat.data_ptr() != param.data_ptr():
            param.copy_(flat.view(param.shape))

    sources = moments | {"param": flat, "grad": grad.contiguous().view(-1)}
    return Job(numel=len(flat), sources=sources, update=update_piece, finish=finish)
