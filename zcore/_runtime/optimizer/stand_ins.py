"""Runs an optimizer's own code on other tensors than its parameters."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch

from zcore._runtime.libraries import rules_for
from zcore._runtime.optimizer.members import Member
from zcore._runtime.tensor.paged import ENGINE_ATTRIBUTES
from zcore._torch.optimizers import bare_step
from zcore._torch.tensors import tree_map_only

_NUMBERS = (int, float)


@attrs.define(eq=False)
class StandIn:
    """A plain tensor that takes a parameter's place in one call of `step`."""

    tensor: torch.Tensor
    parameter: torch.Tensor
    options: dict[str, Any]
    state: dict[str, Any]
    changes: dict[str, Any]
    """The options that its group takes on for that call."""
    _given: torch.Tensor
    """What `tensor` was made of."""

    def values(self) -> torch.Tensor:
        """The very tensor that it was given, unless the optimizer has replaced its `.data`. A slot knows its own."""
        tensor, given = self.tensor, self._given
        return given if (tensor.data_ptr(), tensor.shape) == (given.data_ptr(), given.shape) else tensor.detach()


def stand_in(
    member: Member,
    values: torch.Tensor,
    gradient: torch.Tensor,
    state: dict[str, Any],
    options: dict[str, Any] | None = None,
) -> StandIn:
    group = member.options
    changes = {} if options is None or options is group else _changes(group, options)
    tensor, device, attributes = torch.nn.Parameter(values), values.device, vars(member.parameter)
    tensor.grad = gradient
    for name in attributes.keys() - ENGINE_ATTRIBUTES:
        vars(tensor)[name] = attributes[name]
    counts_on_device = group.get("fused") or group.get("capturable")
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.device != device:
            state[key] = value.to(device) if value.dim() or counts_on_device or not value.is_cpu else value
    return StandIn(tensor, member.parameter, group, state, changes, values)


def _changes(group: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key != "params" and value is not group.get(key, value)}


@contextlib.contextmanager
def standing_in(
    optimizer: torch.optim.Optimizer, stand_ins: Iterable[StandIn], shared: dict[Any, Any]
) -> Iterator[None]:
    """Inside, the optimizer has only these tensors. Afterwards each has the state that it was left with.

    `shared` has the optimizer's state that is of no tensor, and is kept up to date.
    """
    stand_ins = list(stand_ins)
    lists = [(group["params"], group["params"][:]) for group in optimizer.param_groups]
    state = optimizer.state
    optimizer.state = defaultdict(dict, shared | {each.tensor: each.state for each in stand_ins if each.state})
    on_host = {id(each.options): each.options for each in stand_ins if each.tensor.is_cpu}
    replaced = [
        (group, key, group[key], new) for group in on_host.values() for key, new in _for_the_host(group).items()
    ]
    replaced += [(each.options, key, each.options[key], new) for each in stand_ins for key, new in each.changes.items()]
    try:
        for group, key, _, new in replaced:
            group[key] = new
        for current, _ in lists:  # in place, because LBFGS and wrappers keep the list itself
            current.clear()
        for each in stand_ins:
            each.options["params"].append(each.tensor)
        yield
    finally:
        for group, key, old, _ in replaced:
            group[key] = old
        for current, original in lists:
            current[:] = original
        left, optimizer.state = optimizer.state, state
        for each in stand_ins:
            each.state = left.get(each.tensor, {})
        shared.update(_of_no_tensor(left))
        state.update(shared)


def _of_no_tensor(state: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in state.items() if not isinstance(key, torch.Tensor)}


def _for_the_host(group: dict[str, Any]) -> dict[str, Any]:
    """The options that must differ for an update on the host, where torch has no capturable form of a step.

    `capturable` changes only where counters are kept. It comes with a learning rate in a tensor on the device.
    """

    def is_awkward(value: object) -> bool:
        return type(value) is torch.Tensor and value.numel() == 1 and (not value.is_cpu or "capturable" in changes)

    changes: dict[str, Any] = {"capturable": False} if group.get("capturable") else {}
    for key, option in [(key, group[key]) for key in ("lr", "betas") if key in group]:
        if any(map(is_awkward, option if isinstance(option, tuple | list) else [option])):
            changes[key] = tree_map_only(torch.Tensor, torch.Tensor.item, option)
    return changes


class PartialSteps:
    """One step, taken in several calls. Counters that the optimizer keeps outside its tensors' state advance once."""

    def __init__(self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.optimizer, self._args, self._kwargs = optimizer, args, kwargs
        self._shared = _of_no_tensor(optimizer.state)  # found once, since the state has an entry for every tensor
        tables: list[Any] = [vars(optimizer), self._shared, *optimizer.param_groups]
        self._before = [(table, _numbers(table), _copies(_numbers(table))) for table in tables]
        self._stepped = False

    def run(self, stand_ins: Iterable[StandIn]) -> None:
        for table, numbers, values in self._before if self._stepped else ():
            for key in _numbers(table).keys() - numbers.keys():
                del table[key]
            for key, number in numbers.items():  # a tensor keeps its identity, since a scheduler may hold it
                table[key] = number.copy_(values[key]) if isinstance(number, torch.Tensor) else number
        self._stepped = True
        stand_ins, rules = list(stand_ins), rules_for(self.optimizer)
        with contextlib.ExitStack() as stack:
            if rules is not None:
                stack.enter_context(rules.standing_in(self.optimizer, {s.tensor: s.parameter for s in stand_ins}))
            stack.enter_context(standing_in(self.optimizer, stand_ins, self._shared))
            bare_step(self.optimizer)(self.optimizer, *self._args, **self._kwargs)


def _numbers(table: dict[Any, Any]) -> dict[Any, Any]:
    return {
        key: value
        for key, value in table.items()
        if isinstance(value, _NUMBERS) or (type(value) is torch.Tensor and not value.dim())
    }


def _copies(numbers: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value.clone() if isinstance(value, torch.Tensor) else value for key, value in numbers.items()}
