"""Every private name of torch's that this plugin depends on."""

from collections.abc import Mapping
from typing import Any

import torch

# Bound at import, so that a torch which lacks it gives the error of a plugin that cannot be loaded.
_forward_mode_is_on = torch._C._is_fwd_grad_enabled


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def inside_a_function() -> bool:
    """Whether this is the forward of an autograd Function, as the first run of a reentrant checkpoint is."""
    return not (_forward_mode_is_on() or torch.is_inference_mode_enabled())


def with_parameters(module: torch.nn.Module, parameters: Mapping[str, torch.Tensor]) -> Any:
    """A shallow copy of a module in which these tensors take the place of parameters."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _parameters={**module._parameters, **parameters})
    return copy
