"""Which units are prefetched, where the room for that is short."""

import pytest
from torch import nn
from torch.testing import assert_close

from activation_support import Places
from support import prepared, sgd, spawn_on_strict_sim, stack, train
from zcore_zoo import simdevice

LAYERS, WIDTH, WORDS = 12, 64, 2048
HEAD = WORDS * WIDTH * 4


def with_a_wide_head():
    return stack(LAYERS, WIDTH).append(nn.Linear(WIDTH, WORDS, bias=False))


@pytest.mark.parametrize("placement", ["auto", "host"])
@pytest.mark.parametrize(
    ("ranks", "heads", "is_head_prefetched"), [(1, 4, False), (1, 6, True), (2, 6, False), (2, 12, True)]
)
def test_the_largest_unit_is_the_first_to_go_without(heads, is_head_prefetched, placement, ranks):
    """The budget is `heads` times the head's weights. A lone rank's transfers make no copies, and so need less."""

    def rank():
        settings = {"placement": placement, "offload": "host", "device_memory": heads * HEAD, "unit_size": 0}
        engine, model, optimizer = prepared(with_a_wide_head(), observers=[places := Places()], **settings)
        train(model, optimizer, steps=4, width=WIDTH)
        assert [place.prefetch for place in places.latest] == [True] * LAYERS + [is_head_prefetched]
        assert not engine.report()["served"] and simdevice.peak() <= heads * HEAD
        train(plain := with_a_wide_head(), sgd(plain), steps=4, width=WIDTH)
        assert_close(model.state_dict(), plain.state_dict())

    spawn_on_strict_sim(rank, ranks)


@pytest.mark.parametrize(("ranks", "heads"), [(1, 8), (2, 9)])
def test_the_update_does_not_leave_the_device_to_make_room_for_prefetching_a_head(ranks, heads):
    """There is room for the model's state or for the head's transfers, but not for both."""

    def rank():
        settings = {"placement": "auto", "device_memory": heads * HEAD, "unit_size": 0}
        _, model, optimizer = prepared(with_a_wide_head(), observers=[places := Places()], **settings)
        train(model, optimizer, steps=3, width=WIDTH)
        assert all(place.weights == place.gradients == place.optimizer == "device" for place in places.latest)
        assert [place.prefetch for place in places.latest] == [True] * LAYERS + [False]
        train(plain := with_a_wide_head(), sgd(plain), steps=3, width=WIDTH)
        assert_close(model.state_dict(), plain.state_dict())

    spawn_on_strict_sim(rank, ranks)
