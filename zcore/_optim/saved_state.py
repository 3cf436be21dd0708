"""An optimizer's `state_dict()` and `load_state_dict()`, in the form that plain PyTorch's have."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch

from zcore import _torch_private as private
from zcore._checkpoint.instances import is_tensor_subclass, rebuilt_on_host, wraps_tensors
from zcore._errors import ZcoreError
from zcore._model.state_dict import require_room, to_host
from zcore._optim.kinds import Update
from zcore._runtime.gate import Phase
from zcore._tensors.layout import checksum
from zcore._tensors.paged import plain

if TYPE_CHECKING:
    from zcore._optim.binding import Binding


def complete_state(binding: "Binding", optimizer: torch.optim.Optimizer, packed: dict[str, Any]) -> None:
    """Turn what torch packed into whole host tensors, with what other ranks hold."""
    runtime = binding.runtime
    runtime.shelf.require_at_rest("state_dict()")
    runtime.handed_out.check(binding)
    if binding.shows_shards:
        return
    if binding.update is Update.PER_TENSOR:
        numbers = (number for group in packed["param_groups"] for number in group["params"])
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        for number, parameter in zip(numbers, parameters, strict=True):
            weight = getattr(parameter, "_zcore_weight", None)
            if weight is not None and (state := binding.owners.state_elsewhere(weight)):
                packed["state"][number] = state
    require_room(private.tree_leaves(packed["state"]))

    def snapshot(tensor: torch.Tensor) -> torch.Tensor:
        # A counter must not go on with training while the copied moments do not.
        if is_tensor_subclass(tensor):
            return rebuilt_on_host(tensor, snapshot)
        copy = to_host(tensor)
        copy = copy.clone() if copy is tensor else copy
        runtime.handed_out.add(binding, f"state of {binding.name}", copy)
        return copy

    packed["state"] = private.tree_map_only(torch.Tensor, snapshot, dict(packed["state"]))


def sharded_state(binding: "Binding") -> dict[str, Any]:
    """The state dict as this rank has it: with paged tensors, and without what other ranks own."""
    binding.shows_shards = True
    try:
        return binding.optimizer.state_dict()
    finally:
        binding.shows_shards = False


def load_state(binding: "Binding", state_dict: dict[str, Any]) -> None:
    # It is an operation, since a wrapper's hooks may write to weights, and may be part of another, such as a load.
    binding.gate.run("load_state_dict()", Phase.OPERATION, Phase.OPERATION, _load_state, binding, state_dict)


def _load_state(binding: "Binding", state_dict: dict[str, Any]) -> None:
    runtime, optimizer, subject = binding.runtime, binding.optimizer, f"load_state_dict of {binding.name}"
    before = optimizer.param_groups, optimizer.state
    runtime.passes.end()
    try:
        with runtime.party.all_or_none(subject):
            load_whole(binding, state_dict)
            _check_shapes(binding)
        runtime.party.agree(subject, _facts(state_dict), "Load the same state on every rank.")
    except BaseException:
        optimizer.param_groups, optimizer.state = before
        raise
    with runtime.together(subject):
        binding.divide(binding.members())
        for own in optimizer.state.values():  # what is not sharded must not stay an alias of the caller's
            if isinstance(own, dict):
                own.update({key: value.clone() for key, value in own.items() if type(value) is torch.Tensor})


def load_whole(binding: "Binding", state_dict: dict[str, Any]) -> None:
    """torch casts the state to each parameter's dtype and device, so it is shown empty fp32 ones on the host."""
    optimizer, members = binding.optimizer, binding.members()
    binding.runtime.handed_out.forget(binding)
    if binding.update is Update.WHOLE and binding.runtime.settings.low_dtype is None:
        members = []  # there the cast is right, and a wrapper may pass the parameters on to an inner optimizer
    blanks = {member.parameter: torch.empty(0, dtype=member.weight.exact_dtype, device="cpu") for member in members}
    lists = [(group["params"], group["params"][:]) for group in optimizer.param_groups]
    try:
        for current, original in lists:
            current[:] = [blanks.get(parameter, parameter) for parameter in original]
        type(optimizer).load_state_dict(optimizer, state_dict)
    finally:
        for current, original in lists:
            current[:] = original
    parameters = {blank: parameter for parameter, blank in blanks.items()}
    if parameters:
        optimizer.state = defaultdict(dict, {parameters.get(key, key): own for key, own in optimizer.state.items()})


def _check_shapes(binding: "Binding") -> None:
    for member in binding.members() if binding.update is Update.ELEMENTWISE else ():
        for key, value in binding.optimizer.state.get(member.parameter, {}).items():
            if isinstance(value, torch.Tensor) and value.dim() and value.shape != member.parameter.shape:
                raise ZcoreError(
                    f'The saved "{key}" of {member.weight.name} has shape {list(value.shape)}, but the parameter '
                    f"has {list(member.parameter.shape)}. Load the state of the same model."
                )


def _facts(state_dict: dict[str, Any]) -> dict[str, int]:
    tensors = [leaf for leaf in private.tree_leaves(state_dict) if isinstance(leaf, torch.Tensor)]
    digest = sum(checksum(plain(tensor).to_dense()) for tensor in tensors if not wraps_tensors(tensor))
    return {"the number of tensors": len(tensors), "the state's checksum": digest}
