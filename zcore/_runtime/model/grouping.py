"""Cuts a model into units."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

_DEFAULT_UNITS = 32
_LARGEST_DEFAULT = 128 << 20


class _Group(NamedTuple):
    """Parameters that will be one unit, unless they are joined to more."""

    parameters: list[torch.nn.Parameter]
    size: int


def group_parameters(
    model: torch.nn.Module, sizes: Mapping[torch.nn.Parameter, int], limit: int | None
) -> list[list[torch.nn.Parameter]]:
    """Into the largest subtrees, or runs of sibling subtrees, that are within the limit. 0 gives one for each module.

    A tied parameter goes with its first use. One that is not in `sizes` is left out.
    """
    most = min(sum(sizes.values()) // _DEFAULT_UNITS or 1, _LARGEST_DEFAULT) if limit is None else limit
    return [group.parameters for group in _groups_of(model, dict(sizes), most)]


def _groups_of(module: torch.nn.Module, unclaimed: dict[torch.nn.Parameter, int], most: int) -> list[_Group]:
    own = [_Group([each], unclaimed.pop(each)) for each in module.parameters(recurse=False) if each in unclaimed]
    if own and (most == 0 or len(own) <= 2):  # a weight and its bias stay together
        own = [functools.reduce(_joined, own)]
    siblings = [[group] for group in own] + [_groups_of(child, unclaimed, most) for child in module.children()]
    groups: list[_Group] = []
    last_is_uncut = False  # a subtree that had to be cut joins no neighbour
    for pieces in filter(None, siblings):
        if last_is_uncut and len(pieces) == 1 and most and groups[-1].size + pieces[0].size <= most:
            groups[-1] = _joined(groups[-1], pieces[0])
        else:
            groups += pieces
            last_is_uncut = len(pieces) == 1
    return groups


def _joined(first: _Group, second: _Group) -> _Group:
    first.parameters.extend(second.parameters)
    return _Group(first.parameters, first.size + second.size)
