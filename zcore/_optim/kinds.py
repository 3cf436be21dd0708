"""How much of a model an optimizer must see at once."""

import enum

import torch

from zcore._errors import ZcoreError


class Update(enum.Enum):
    ELEMENTWISE = "elementwise"  # it steps on shards
    PER_TENSOR = "per_tensor"  # it gets whole tensors, each on one rank
    WHOLE = "whole"  # it runs on every rank, over the paged tensors


_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adadelta", "Adagrad", "RMSprop", "Rprop", "ASGD")
_KNOWN = {getattr(torch.optim, name): Update.ELEMENTWISE for name in _ELEMENTWISE}
_KNOWN |= {torch.optim.Adafactor: Update.PER_TENSOR, torch.optim.Muon: Update.PER_TENSOR}


def declared_update(optimizer: torch.optim.Optimizer) -> Update | None:
    """Neither knowledge nor a declaration is inherited, because a subclass may step differently."""
    cls = type(optimizer)
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise ZcoreError("SparseAdam needs sparse gradients, but sharded ones are dense. Use Adam.")
    if optimizer.defaults.get("differentiable"):
        raise ZcoreError(f"{cls.__name__}(differentiable=True) cannot record a step on shards. Leave it out.")
    declared = vars(optimizer).get("zcore_update", vars(cls).get("zcore_update"))
    if declared is None:
        return _KNOWN.get(cls)
    try:
        return Update(declared)
    except ValueError:
        choices = ", ".join(f'"{update.value}"' for update in Update)
        raise ZcoreError(f"{cls.__name__}.zcore_update={declared!r} is not valid. Use one of {choices}.") from None


def states_per_weight(optimizer: torch.optim.Optimizer | None) -> int:
    """At least how many tensors of a weight's size an optimizer will keep."""
    is_elementwise = optimizer is not None and declared_update(optimizer) is Update.ELEMENTWISE
    return 2 if optimizer is not None and is_elementwise and {"betas", "eps"} <= optimizer.defaults.keys() else 0
