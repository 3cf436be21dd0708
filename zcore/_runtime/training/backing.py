"""The `Backing` of an engine's paged tensors."""

import torch

from zcore._runtime.control.health import Health
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.messages import Warnings
from zcore._runtime.training.assignments import Assignments
from zcore._runtime.training.clipping import Clipper
from zcore._runtime.training.gradients import Gradients
from zcore._runtime.training.initializer import Initializer
from zcore._runtime.training.pager import Pager
from zcore._runtime.training.writer import Writer


class EngineBacking:
    """Most members are other objects' bound methods, since `read` is called for every operator."""

    def __init__(
        self,
        health: Health,
        passes: Passes,
        pager: Pager,
        writer: Writer,
        assignments: Assignments,
        gradients: Gradients,
        clipper: Clipper,
        initializer: Initializer,
        warnings: Warnings,
    ) -> None:
        self._health, self._initializer = health, initializer
        self._dependants: list[object] = []
        self.is_lossy = pager.is_lossy
        self.in_pass = passes.running
        self.read = pager.read
        self.expose_address = pager.expose_address
        self.exact_copy = pager.exact_copy
        self.write = writer.write
        self.assign_data = assignments.assign_data
        self.read_gradient = gradients.read_gradient
        self.assign_gradient = assignments.assign_gradient
        self.add_gradient = gradients.add_gradient
        self.norms_of_gradients = clipper.norms
        self.scale_gradients = clipper.scale
        self.warn_once = warnings.once

    @property
    def is_closed(self) -> bool:
        return self._health.closed

    def copied(self, parameter: torch.nn.Parameter) -> None:
        self._initializer.note(parameter, self)

    def keep_alive(self, *objects: object) -> None:
        """For what must last as long as any tensor, though no tensor uses it."""
        self._dependants += objects
