"""Names the transform that an error has come from."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from zcore._kernel.transform import Graph, Transform
from zcore._runtime.messages import plugin_raised


class NamedTransform(Transform):
    """Stands for a transform wherever the engine calls one. `wrap_slot` goes through `Wrappers`, which names it too."""

    def __init__(self, label: str, transform: Transform) -> None:
        self.label, self.transform = f"transform {label}", transform

    def adapt(self, model: torch.nn.Module) -> None:
        self._call("adapt", model)

    def kept_in_fp32(self, module: torch.nn.Module, low: torch.dtype) -> Iterable[str]:
        return self._call("kept_in_fp32", module, low, finish=list)  # a generator raises only when it is read

    def cast_by_autocast(self, module: torch.nn.Module) -> bool:
        return self._call("cast_by_autocast", module)

    def looping_methods(self, module: torch.nn.Module) -> Iterable[str]:
        return self._call("looping_methods", module, finish=list)

    def prepared(self, model: torch.nn.Module) -> None:
        self._call("prepared", model)

    def shares_batches(self, model: torch.nn.Module) -> None:
        self._call("shares_batches", model)

    def after_forward(self, graph: Graph) -> None:
        self._call("after_forward", graph)

    def close(self) -> None:
        self._call("close")

    def _call(self, method: str, *args: Any, finish: Callable[[Any], Any] = lambda result: result) -> Any:
        try:
            return finish(getattr(self.transform, method)(*args))
        except torch.OutOfMemoryError:
            raise  # it is no fault of the transform's, and others catch it
        except Exception as error:
            raise plugin_raised(self.label, method, error) from error
