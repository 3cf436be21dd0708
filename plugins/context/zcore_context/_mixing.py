"""Refuses models that mix tokens outside attention.

A function that needs the whole sequence is given it, so such a model would still train rightly. But every rank would
hold all of the sequence, which is what this topology is chosen to avoid.
"""

import logging
import re
import weakref
from collections.abc import Collection

import torch
from torch import nn

from zcore import ZcoreError, format_size

_MIXES = re.compile(r"conv.*|cum.*|logcumsumexp|lstm.*|gru.*|rnn.*|.*fft.*|.*pool1d.*|unfold|unbind|.*scan.*", re.I)
_PICKS = ("__getitem__", "select", "narrow")
_MOST_PICKS = 2  # of single tokens from one tensor, as of the first and the last. More are a loop.
_LARGE = 16 << 20  # bytes
_ADVICE = 'Only attention may look across the sequence. Use topology "data", with activations="auto" for long ones.'

_log = logging.getLogger("zcore")


def refuse_mixing_layers(model: nn.Module, entries: Collection[nn.Module]) -> None:
    """A model of transformers that does not take text, such as an encoder of sound, is given nothing divided."""

    def visit(module: nn.Module, name: str, is_divided: bool) -> None:
        is_divided = module in entries or (is_divided and not hasattr(type(module), "main_input_name"))
        is_convolution = isinstance(module, nn.Conv1d) and module.kernel_size != (1,)
        if is_divided and (is_convolution or isinstance(module, nn.RNNBase | nn.RNNCellBase)):
            raise ZcoreError(
                f'topology "context": {type(model).__name__} mixes tokens in {name or "itself"}, which is a '
                f"{type(module).__name__}. {_ADVICE}"
            )
        for own, child in module.named_children():
            visit(child, f"{name}.{own}" if name else own, is_divided)

    visit(model, "", False)


class MixingGuard:
    """Finds the rest while the model runs, by what asks for a whole sequence. The user's loss may do as it likes."""

    def __init__(self) -> None:
        self.warns = False
        self._running: list[weakref.ref[nn.Module]] = []
        self._picked: list[weakref.ref[torch.Tensor]] = []
        self._warned_of: set[str] = set()

    def enter(self, module: nn.Module) -> None:
        if weakref.ref(module) not in self._running:
            self._running.append(weakref.ref(module))

    def leave(self, module: nn.Module) -> None:
        """With those inside it, whose hooks Ctrl-C may have skipped."""
        if weakref.ref(module) in self._running:
            del self._running[self._running.index(weakref.ref(module)) :]
        self._picked.clear()

    def before_gather(self, function: str, tensor: torch.Tensor) -> None:
        if not self._running or not (tensor.is_floating_point() or tensor.is_complex()):
            return
        model = type(self._running[0]()).__name__
        if function in _PICKS:
            self._picked = [each for each in self._picked if each() is not None] + [weakref.ref(tensor)]
        is_loop = sum(each() is tensor for each in self._picked) > _MOST_PICKS
        if is_loop or _MIXES.fullmatch(function):
            means = "a scan, which loops over them" if is_loop or function == "unbind" else function
            raise ZcoreError(f'topology "context": {model} mixes tokens by {means}. {_ADVICE}')
        if self.warns and tensor.nbytes >= _LARGE and function not in self._warned_of:
            self._warned_of.add(function)
            _log.warning(
                "%s needs whole sequences for %s, so every rank holds all %s of that tensor. The result is right.",
                model,
                function,
                format_size(tensor.nbytes),
            )
