"""Makes divided tensors known to torch, at the first launch that has ranks which share a batch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from zcore._runtime.divided.dispatch import run_function
from zcore._runtime.divided.on_whole import on_whole_tensors
from zcore._runtime.divided.shares import with_plain_gradients
from zcore._runtime.divided.tensor import Cuts, DividedTensor, cuts_of, local_of, with_cuts
from zcore._torch.patches import around_backward, around_custom_functions, before_checkpoints


@functools.cache
def install_divided_tensors() -> None:
    DividedTensor._run_operator = staticmethod(run_function)  # the rules make divided tensors, so they come second
    around_custom_functions(DividedTensor, _apply)
    before_checkpoints(DividedTensor, _saving_pieces)
    around_backward(with_plain_gradients)


def _apply(function: type, apply: Callable[..., Any], *args: Any) -> Any:
    """Nothing is known of a custom Function, so it gets whole tensors."""
    if function is CheckpointFunction:
        return _checkpoint(apply, *args)
    return on_whole_tensors(apply, function.__name__, args, {})


def _saving_pieces(run: Callable[..., Any], *args: Any) -> tuple[Any, ...]:
    """Checkpointing keeps the pieces of a block's inputs, so that is what hooks for saved tensors see."""
    cuts = list(map(cuts_of, args))

    def run_again(*pieces: Any, **kwargs: Any) -> Any:
        return run(*map(with_cuts, pieces, cuts[len(cuts) - len(pieces) :]), **kwargs)

    return run_again, *map(local_of, args)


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
