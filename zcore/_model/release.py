"""`engine.release`: takes one model out of an engine that goes on."""

import torch

from zcore import _memory
from zcore._errors import ZcoreError
from zcore._runtime.runtime import Runtime
from zcore._runtime.units import Weight
from zcore._strategies.tiers import MemorySlot


def release_model(runtime: Runtime, model: torch.nn.Module) -> None:
    party = runtime.party
    runtime.passes.end()
    with party.all_or_none("release"):
        if not isinstance(model, torch.nn.Module) or model not in runtime.models:
            raise ZcoreError("release() takes a model that this engine has prepared, and has not released yet.")
    runtime.gradients.settle()
    # Its own submodules go with it, even if they were prepared by themselves too.
    staying = [other for other in runtime.models if other not in set(model.modules())]
    shared = {weight.unit for other in staying for weight in _weights_of(other)}
    unused = {weight.unit for weight in _weights_of(model)} - shared
    units = [unit for unit in runtime.units if unit in unused]
    with runtime.together("release", {"the model": runtime.models[model].name}, "Release the same on every rank."):
        runtime.pager.clear()
        runtime.handed_out.copies.clear()
        for other in [other for other in runtime.models if other not in staying]:
            runtime.models.pop(other).released = True
        _forget_optimizer_state(runtime, {weight for unit in units for weight in unit.weights})
        for unit in units:
            slots = [store.cell.slot for store in unit.stores]
            runtime.sharding.free([s.tensor for s in slots if isinstance(s, MemorySlot)], unit.holders.part.group)
            del slots
            for weight in unit.weights:
                weight.drop_memory()
            for cell in [cell for cells in unit.cells.values() for cell in cells]:
                cell.release()
        runtime.units[:] = [unit for unit in runtime.units if unit not in unused]
        runtime.weights[:] = [weight for weight in runtime.weights if weight.unit not in unused]
        for index, unit in enumerate(runtime.units):
            unit.index = index
        runtime.passes.forget_schedules()
        runtime.pool.empty_out()
        runtime.transfers.pinned.empty_out()
    _memory.trim()
    runtime.placer.place()  # the other models may use the room


def _weights_of(model: torch.nn.Module) -> list[Weight]:
    return [weight for parameter in model.parameters() if (weight := getattr(parameter, "_zcore_weight", None))]


def _forget_optimizer_state(runtime: Runtime, weights: set[Weight]) -> None:
    for optimizer in runtime.owned_state:
        binding = vars(optimizer)["_zcore_binding"]
        if weights.issuperset(member.weight for member in binding.members()):
            optimizer.state.clear()  # LBFGS and the like keep theirs under one parameter, or none
        for weight in weights:
            optimizer.state.pop(weight.parameter, None)
            binding.owners.forget(weight)
