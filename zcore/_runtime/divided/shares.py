"""Where the user asks for a gradient: the plain one in the place of this rank's share, or an error.

See the note on shares.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.divided.divider import Divider
from zcore._runtime.divided.lending import note_if_lent, require_no_lost_write
from zcore._runtime.divided.tensor import DividedTensor, cuts_of, local_of
from zcore._torch.autograd import in_backward
from zcore._torch.tensors import as_subclass

ONLY_A_SHARE = (
    "cannot work on a tensor that is divided over ranks, since each has only a share of its gradient and a piece of "
    "its memory. Use a parameter, or an input of the model."
)


def gradient_of(tensor: DividedTensor) -> torch.Tensor | None:
    """A leaf's `.grad`. Along an axis that cuts it, the other ranks' shares of this piece are zero."""
    require_no_lost_write([tensor])
    if (gradient := local_of(tensor).grad) is None:
        return None
    cuts = cuts_of(tensor)
    for team in next(iter(cuts)).sharing:
        gradient = (gradient if team in cuts else team.sum(gradient)) / team.size
    note_if_lent(".grad", tensor, gradient, gradient)
    return DividedTensor(gradient, cuts)


def with_plain_gradients(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """What `torch.autograd.grad` returns is averaged over each team whose collectives its backward went through."""

    @functools.wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad", True) or in_backward():
            return run_backward(*args, **kwargs)
        before = {team: team.exchanges for team in Divider.alive()}
        gradients = run_backward(*args, **kwargs)
        for team in [team for team, count in before.items() if team.exchanges != count and team.may_divide()]:
            gradients = tuple(None if each is None else team.sum(each.to_dense()) / team.size for each in gradients)
        return gradients

    return run


def hook_without_gradient(tensor: DividedTensor, hook: Callable[[torch.Tensor], Any]) -> Any:
    """Many hooks only want to know that backward has come, as Lightning's does."""

    def call(gradient: torch.Tensor) -> None:
        stand_in = as_subclass(_NoGradient, torch.empty(0, device="cpu"))
        if (result := hook(stand_in)) is not None and result is not stand_in:
            raise ZcoreError(f"A hook that replaces its gradient {ONLY_A_SHARE}")

    return local_of(tensor).register_hook(call)


class _NoGradient(torch.Tensor):
    """What such a hook is given."""

    @classmethod
    def __torch_function__(cls, *call: Any, **options: Any) -> NoReturn:
        raise ZcoreError(f"A hook that uses its gradient {ONLY_A_SHARE}")
