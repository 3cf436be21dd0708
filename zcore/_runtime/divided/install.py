"""Makes divided tensors known to torch, at the first launch that has ranks which share a batch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from zcore._runtime.divided.dispatch import run_function
from zcore._runtime.divided.divider import all_whole
from zcore._runtime.divided.tensor import Cuts, DividedTensor, cuts_of, local_of, with_cuts
from zcore._torch.patches import around_custom_functions


@functools.cache
def install_divided_tensors() -> None:
    DividedTensor._run_operator = staticmethod(run_function)  # the rules make divided tensors, so they come second
    around_custom_functions(DividedTensor, _apply)


def _apply(function: type, apply: Callable[..., Any], *args: Any) -> Any:
    """Nothing is known of a custom Function, so it gets whole tensors."""
    if function is CheckpointFunction:
        return _checkpoint(apply, *args)
    return apply(*(all_whole(each, function.__name__) if cuts_of(each) else each for each in args))


def _checkpoint(apply: Callable[..., Any], run: Callable[..., Any], *args: Any) -> Any:
    """Reentrant checkpointing is given the pieces, and the block that it runs divided tensors again."""
    incoming, outgoing = list(map(cuts_of, args[1:])), list[Cuts]()

    def run_on_pieces(*pieces: Any) -> Any:
        result = run(*map(with_cuts, pieces, incoming))
        outgoing[:] = map(cuts_of, result if isinstance(result, tuple) else [result])
        return tuple(map(local_of, result)) if isinstance(result, tuple) else local_of(result)

    result = apply(run_on_pieces, *map(local_of, args))
    if isinstance(result, torch.Tensor):
        return with_cuts(result, outgoing[0])
    return tuple(map(with_cuts, result, outgoing))
