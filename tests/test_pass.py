"""One pass over a schedule, with a transport that only records what it is asked for."""

import contextlib
import json
import random
from types import SimpleNamespace

import pytest

from zcore import LIMITS, UnitPlacement
from zcore._runtime.exchange.schedule import Fence, Gather, Pass, Reduce, Transport, entries_from

FORWARD = [Gather(index) for index in range(5)]
BACKWARD = [entry for index in (2, 1, 0) for entry in (Gather(index), Reduce(index, 2, 0b11))]


class FakeUnit:
    def __init__(self, index, prefetch):
        self.index, self.name, self.stores = index, f"unit {index}", [index]
        self.placement, self.keeps_gradients = UnitPlacement(prefetch=prefetch), False
        self.weights = [SimpleNamespace(unit=self, bit=bit) for bit in (1, 2)]


class Rank:
    def __init__(self, schedule, prefetched=range(5)):
        self.units = [FakeUnit(index, index in prefetched) for index in range(5)]
        self.issued, self.delivered, self.unfinished, self.most_gathers = [], [], [], 0
        transport = Transport(self._gather, self._reduce, self.delivered.append, lambda _: contextlib.nullcontext())
        self.current = Pass(schedule, self.units, transport)
        self.current.start()

    def take(self, index):
        return self.current.take(self.units[index])

    def gradient(self, index, which):
        self.current.gradient_arrived(self.units[index].weights[which])

    def _start(self, name, result):
        self.issued.append(name)
        self.unfinished.append(name)
        self.most_gathers = max(self.most_gathers, sum(each.startswith("gather") for each in self.unfinished))
        return lambda: self.unfinished.remove(name) or result

    def _gather(self, stores):
        return self._start(f"gather {stores[0]}", stores)

    def _reduce(self, weights):
        return self._start(f"reduce {weights[0].unit.index}", None)


def test_entries_keep_the_json_form_that_checkpoints_have():
    assert json.dumps(BACKWARD[:2]) == "[[2], [2, 2, 3]]"
    assert [type(entry) for entry in entries_from([[2], [2, 2, 3]])] == [Gather, Reduce]


@pytest.mark.parametrize("prefetched", [range(5), (), (1, 2, 3), (0, 2, 4)])
def test_the_gather_of_a_prefetched_unit_starts_when_the_one_before_it_is_used(prefetched):
    rank = Rank(FORWARD, prefetched)
    assert len(rank.issued) == (0 in prefetched)
    for index in range(5):
        assert rank.take(index) == [index]
        ahead = index + 1 in prefetched
        assert rank.issued == [f"gather {each}" for each in range(index + 1 + ahead)]


def test_a_reduction_starts_with_the_last_gradient_of_its_unit():
    rank = Rank(BACKWARD)
    rank.take(2)
    rank.gradient(2, 0)
    assert rank.issued == ["gather 2", "gather 1"]
    rank.gradient(2, 1)
    assert rank.issued == ["gather 2", "gather 1", "reduce 2"]


@pytest.mark.parametrize("prefetched", [range(5), ()])
@pytest.mark.parametrize("order", [(2, 1), (1, 2)])
def test_a_reduction_does_not_wait_for_a_gather_that_its_unit_did_without(prefetched, order):
    rank = Rank(BACKWARD, prefetched)
    for index in order:
        rank.gradient(index, 0)
        rank.gradient(index, 1)
    assert [each for each in rank.issued if each.startswith("reduce")] == ["reduce 2", "reduce 1"]
    assert rank.take(0) == [0] and not rank.delivered


def test_a_frozen_weight_may_be_needed_after_the_gradients_of_its_unit():
    rank = Rank([Gather(0), Reduce(0, 1, 0b01)], prefetched=())
    rank.gradient(0, 0)
    assert rank.take(0) == [0]


def test_a_gradient_that_the_schedule_has_no_place_for_takes_the_served_path():
    rank = Rank([Reduce(0, 1, 0b01)])
    for index, which in ((0, 1), (1, 0), (0, 0), (0, 0)):
        rank.gradient(index, which)
    assert [(weight.unit.index, weight.bit) for weight in rank.delivered] == [(0, 2), (1, 1), (0, 1)]
    assert rank.issued == ["reduce 0"]


def test_one_unit_out_of_turn_is_served_and_the_schedule_goes_on():
    rank = Rank(FORWARD)
    assert [rank.take(index) for index in (0, 4, 1, 2)] == [[0], None, [1], [2]]


def test_two_units_out_of_turn_skip_the_schedule_to_there():
    rank = Rank(FORWARD)
    assert [rank.take(index) for index in (0, 2, 3, 4)] == [[0], None, [3], [4]]


def test_the_next_schedule_is_what_this_pass_did():
    rank = Rank([])
    rank.take(3)
    rank.gradient(3, 1)
    rank.take(1)
    rank.gradient(3, 0)
    rank.gradient(3, 0)
    assert rank.current.finish() == [Gather(3), Gather(1), Reduce(3, 2, 0b11), Reduce(3, 1, 0b01)]


def test_a_blocked_rank_catches_up_with_another():
    ahead, blocked = Rank(FORWARD), Rank(FORWARD)
    for index in range(3):
        ahead.take(index)
    blocked.current.catch_up(ahead.current.issued)
    assert blocked.issued == ahead.issued == [f"gather {index}" for index in range(4)]


def test_a_rank_with_no_room_to_overlap_starts_each_gather_where_the_others_do_and_holds_none():
    rank, other = Rank(FORWARD), Rank(FORWARD)
    assert rank.take(0) == other.take(0)
    assert rank.current.stop_overlapping() and not rank.current.stop_overlapping()
    for index in range(1, 5):
        assert (rank.take(index), other.take(index)) == (None, [index])
        assert rank.issued == other.issued and not rank.unfinished


@pytest.mark.parametrize("prefetched", [range(5), (), (1, 2, 3), (0, 2, 4), (1,)])
def test_every_route_issues_the_same_collectives_and_finishes_each(prefetched):
    idle = Rank(FORWARD + BACKWARD, prefetched)
    idle.current.finish()
    assert len(idle.issued) == len(FORWARD + BACKWARD)
    for seed in range(200):
        rank, chance = Rank(FORWARD + BACKWARD, prefetched), random.Random(seed)
        for index in chance.choices(range(5), k=chance.randrange(20)):
            if seed % 2 and chance.random() < 0.2:
                rank.current.stop_overlapping()
            elif chance.random() < 0.5:
                assert rank.take(index) in ([index], None)
            else:
                rank.gradient(index, chance.randrange(2))
        rank.current.finish()
        assert (rank.issued, rank.unfinished) == (idle.issued, [])
        assert rank.most_gathers <= LIMITS.gathers_in_flight


def test_a_fence_has_everything_before_it_issued_and_nothing_after_it_whatever_the_route():
    schedule = entries_from(json.loads(json.dumps([Gather(0), Fence(), Gather(1), Gather(2), Fence(), Gather(3)])))
    for route in ([], [0], [0, 1, 2, 3], [3, 2, 0, 0]):
        rank = Rank(schedule)
        for index in route:
            rank.take(index)
        assert rank.current.reach_fence() and rank.issued == ["gather 0", "gather 1"]
        assert rank.current.reach_fence() and rank.issued == [f"gather {index}" for index in range(4)]
        assert rank.current.finish().count(Fence()) == 2


@pytest.mark.parametrize(("schedule", "is_alike"), [([], True), (FORWARD, False)])
def test_with_no_fence_the_ranks_are_alike_only_if_nothing_is_to_be_issued(schedule, is_alike):
    assert Rank(schedule).current.reach_fence() == is_alike
