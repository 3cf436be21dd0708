"""How much of a model an optimizer must see at once."""

import enum

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.libraries import rules_for
from zcore._runtime.storage.wrapping import ExpectedState


class Update(enum.Enum):
    """The values of an optimizer's `zcore_update`."""

    ELEMENTWISE = "elementwise"  # it steps on shards
    PER_TENSOR = "per_tensor"  # it gets whole tensors, each on one rank
    WHOLE = "whole"  # it runs on every rank, over the paged tensors


_ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adadelta", "Adagrad", "RMSprop", "Rprop", "ASGD")
_KNOWN = {getattr(torch.optim, name): Update.ELEMENTWISE for name in _ELEMENTWISE}
_KNOWN |= {torch.optim.Adafactor: Update.PER_TENSOR, torch.optim.Muon: Update.PER_TENSOR}
_STATES = {getattr(torch.optim, name): 1 for name in ("Adagrad", "RMSprop", "ASGD")}
_STATES |= {torch.optim.Adadelta: 2, torch.optim.Rprop: 2}
_ADD_A_STATE = ("momentum", "amsgrad", "centered")


def declared_update(optimizer: torch.optim.Optimizer) -> Update | None:
    """Neither knowledge nor a declaration is inherited, because a subclass may step differently."""
    cls = type(optimizer)
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise ZcoreError("SparseAdam needs sparse gradients, but sharded ones are dense. Use Adam.")
    if optimizer.defaults.get("differentiable"):
        raise ZcoreError(f"{cls.__name__}(differentiable=True) cannot record a step on shards. Leave it out.")
    declared = optimizer.zcore_update if "zcore_update" in {*vars(optimizer), *vars(cls)} else None  # type: ignore[attr-defined]
    if declared is None and (rules := rules_for(optimizer)) is not None:
        declared = rules.update(optimizer)
    if declared is None:
        return _KNOWN.get(cls)
    try:
        return Update(declared)
    except ValueError:
        choices = ", ".join(f'"{update.value}"' for update in Update)
        raise ZcoreError(f"{cls.__name__}.zcore_update={declared!r} is not valid. Use one of {choices}.") from None


def states_per_weight(optimizer: torch.optim.Optimizer | None) -> dict[torch.Tensor, ExpectedState]:
    """At least how many tensors of its size an optimizer will keep for each parameter, divided over the ranks."""
    if optimizer is None or declared_update(optimizer) in (None, Update.WHOLE):
        return {}
    states: dict[torch.Tensor, ExpectedState] = {}
    for group in optimizer.param_groups:
        like_adam = declared_update(optimizer) is Update.ELEMENTWISE and {"betas", "eps"} <= group.keys()
        count = _STATES.get(type(optimizer), 2 * like_adam) + sum(bool(group.get(key)) for key in _ADD_A_STATE)
        states |= dict.fromkeys(group["params"], ExpectedState(count, type(optimizer)))
    return states
