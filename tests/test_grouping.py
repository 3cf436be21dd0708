"""How a model is cut into units. Sizes here are numbers of elements."""

import pytest
import torch
from torch import nn

from zcore._runtime.model.grouping import group_parameters


def layer(size):
    return nn.Linear(size, 1, bias=False)


def units(model, limit, leave_out=()):
    names = {parameter: name.removesuffix(".weight") for name, parameter in model.named_parameters()}
    sizes = {parameter: parameter.numel() for parameter, name in names.items() if name not in leave_out}
    return [" ".join(names[parameter] for parameter in group) for group in group_parameters(model, sizes, limit)]


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        (0, ["0", "1", "2", "3"]),
        (19, ["0", "1", "2", "3"]),
        (20, ["0 1", "2 3"]),
        (39, ["0 1 2", "3"]),
        (40, ["0 1 2 3"]),
    ],
)
def test_siblings_join_up_to_the_limit(limit, expected):
    assert units(nn.Sequential(*(layer(10) for _ in range(4))), limit) == expected


def test_a_subtree_that_fits_is_not_cut_to_fill_a_unit():
    model = nn.Sequential(layer(10), nn.Sequential(layer(10), layer(10)))
    assert units(model, 20) == ["0", "1.0 1.1"]


def test_the_pieces_of_a_subtree_that_is_cut_join_no_neighbour():
    model = nn.Sequential(layer(1), nn.Sequential(layer(15), layer(15)), layer(1))
    assert units(model, 20) == ["0", "1.0", "1.1", "2"]


@pytest.mark.parametrize("limit", [0, 1])
def test_a_weight_and_its_bias_stay_together_beyond_the_limit(limit):
    assert units(nn.Sequential(nn.Linear(4, 4)), limit) == ["0 0.bias"]


def test_a_long_list_of_parameters_is_cut():
    assert units(nn.ParameterList(torch.zeros(10) for _ in range(3)), 20) == ["0 1", "2"]


def test_a_tied_weight_goes_with_its_first_use():
    model = nn.Sequential(layer(10), layer(10), layer(10))
    model[2].weight = model[0].weight
    assert units(model, 0) == ["0", "1"]


def test_what_has_been_prepared_before_is_left_out():
    assert units(nn.Sequential(layer(10), layer(10), layer(10)), 20, leave_out=["1"]) == ["0 2"]


@pytest.mark.parametrize(("size", "layers_in_a_unit"), [(10, 4), (64 << 20, 2)])
def test_by_default_a_unit_is_a_32nd_of_the_model_and_at_most_128_mib(size, layers_in_a_unit):
    with torch.device("meta"):
        model = nn.Sequential(*(layer(size) for _ in range(128)))
    assert {len(unit.split()) for unit in units(model, None)} == {layers_in_a_unit}
