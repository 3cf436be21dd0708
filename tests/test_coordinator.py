"""Rank 0's decisions, with no sockets."""

import concurrent.futures
import threading
import typing

import pytest

from zcore._runtime.control import coordinator
from zcore._runtime.control.meetings import Kind, Request, Verdict
from zcore._runtime.control.status import RankStatus

IN_A_BARRIER = RankStatus("is in a barrier", blocked_on=[1])


class Ranks:
    """`statuses` is what the absent ones would answer."""

    made: typing.ClassVar = []

    def __init__(self, size, timeout=30, statuses=None):
        self.statuses, self.summoned = statuses or {}, []
        self.coordinator = coordinator.Coordinator(size, timeout, self._locate, self.summoned.append)
        threading.Thread(target=self.coordinator.lookout.run, daemon=True).start()
        self.made.append(self)

    def _locate(self, ranks):
        return {rank: self.statuses.get(rank, RankStatus("is at train.py:7")) for rank in ranks}

    def ask(self, rank, kind, subject="it", **fields):
        request = Request(kind=kind, subject=subject, **{"collectives": [0], "patience": 30} | fields)
        answer = concurrent.futures.Future()
        self.coordinator.arrive(rank, request, answer.set_result)
        return answer

    def meet(self, *requests):
        futures = [self.ask(rank, **request) for rank, request in enumerate(requests)]
        return [future.result(30) for future in futures]


@pytest.fixture(autouse=True)
def no_lookout_is_left():
    yield
    while Ranks.made:
        Ranks.made.pop().coordinator.lookout.stop()


def together(**fields):
    return {"kind": Kind.TOGETHER, "subject": "the step"} | fields


def forward(**fields):
    return {"kind": Kind.FORWARD, "value": [[0]]} | fields


def verdicts(answers):
    return [answer.verdict for answer in answers]


def test_each_meeting_has_the_next_number_and_gives_all_ranks_every_value():
    ranks = Ranks(3)
    for number in (1, 2):
        answers = ranks.meet(together(value="a"), together(), together(value="c"))
        assert {(each.verdict, each.number, *each.value) for each in answers} == {(Verdict.GO, number, "a", None, "c")}


def test_ranks_that_disagree_are_told_on_what_and_can_meet_again():
    ranks = Ranks(3)
    answers = ranks.meet(*(together(facts={"eps": 1, "lr": lr}, advice="Agree.") for lr in (1, 2, 1)))
    assert {(answer.error, answer.fatal) for answer in answers} == {
        ("The ranks disagree at the step, on lr (ranks 0, 2: 1; rank 1: 2). Agree.", False)
    }
    assert verdicts(ranks.meet(*[together()] * 3)) == [Verdict.GO] * 3


def test_ranks_that_come_for_different_things_are_told_where_each_is():
    for answer in Ranks(2).meet(together(), together(subject="save")):
        assert "rank 0 waits for the step; rank 1 waits for save" in answer.error


def test_a_pass_adopts_the_longest_schedule_and_a_rank_that_is_ahead_helps():
    answers = Ranks(3).meet(forward(), together(), forward(value=[[0], [1]]))
    assert verdicts(answers) == [Verdict.GO, Verdict.HELP, Verdict.GO]
    assert [answer.value for answer in answers] == [[[0], [1]]] * 3


def test_a_forward_comes_before_a_backward():
    assert verdicts(Ranks(2).meet(forward(kind=Kind.BACKWARD), forward())) == [Verdict.HELP, Verdict.GO]


def test_a_rank_that_has_started_a_further_collective_is_not_asked_to_help():
    ranks = Ranks(2)
    waiting = ranks.ask(1, **together(collectives=[1]))
    assert ranks.ask(0, **forward()).result(30).verdict == Verdict.ALONE
    assert verdicts([ranks.ask(0, **together()).result(30), waiting.result(30)]) == [Verdict.GO] * 2


@pytest.mark.parametrize(("patience", "statuses"), [(0.01, {}), (600, {1: IN_A_BARRIER})])
def test_a_pass_goes_on_alone_once_its_patience_ends_or_the_other_is_blocked(patience, statuses):
    (answer,) = Ranks(2, statuses=statuses).meet(forward(patience=patience))
    assert (answer.verdict, answer.error) == (Verdict.ALONE, None)


def test_a_pass_that_was_alone_does_not_wait_a_second_time():
    ranks = Ranks(2)
    assert verdicts(ranks.meet(forward(patience=0.01)) + ranks.meet(forward(patience=600))) == [Verdict.ALONE] * 2


def test_settling_joins_what_each_rank_has_touched():
    answers = Ranks(2).meet(*({"kind": Kind.GRADIENTS, "touched": t, "holding": t == "3"} for t in ("3", "a")))
    assert [answer.value for answer in answers] == [["b", True]] * 2


def test_whole_gradients_are_flushed_if_a_rank_cannot_take_part_in_collectives():
    answers = Ranks(2).meet({"kind": Kind.GRADIENTS, "holding": True}, {"kind": Kind.GRADIENTS, "passive": True})
    assert verdicts(answers) == [Verdict.FLUSH] * 2


def test_a_thread_is_summoned_to_settle_for_a_blocked_rank():
    ranks = Ranks(2, timeout=0.5, statuses={1: IN_A_BARRIER})
    ranks.meet({"kind": Kind.GRADIENTS})
    assert set(ranks.summoned) == {1}


def test_a_store_is_freed_once_every_rank_has_dropped_it():
    ranks = Ranks(2)
    first = ranks.meet(together(dropped=["1.0", "1.1"]), together(dropped=["1.1"]))
    second = ranks.meet(together(), together(dropped=["1.0"]))
    assert [answer.freed for answer in first + second] == [["1.1"], ["1.1"], ["1.0"], ["1.0"]]


def test_a_deadlock_with_the_users_collective_is_refused_and_not_fatal(monkeypatch):
    monkeypatch.setattr(coordinator, "DEADLOCK", 0.01)
    (answer,) = Ranks(2, statuses={1: IN_A_BARRIER}).meet(together())
    assert "rank 0 waits for the step, but rank 1 is in a barrier" in answer.error and not answer.fatal


@pytest.mark.parametrize(
    ("statuses", "error"),
    [
        ({}, "rank 1 did not arrive within timeout=0.05 s: rank 1 is at train.py:7"),
        ({1: RankStatus("has died", dead=True)}, "rank 1 has died"),
    ],
)
def test_a_late_or_dead_rank_ends_this_meeting_and_all_later_ones(statuses, error):
    ranks = Ranks(2, timeout=0.05, statuses=statuses)
    answers = ranks.meet(together()) + ranks.meet(together(), together())
    assert {(answer.error, answer.fatal) for answer in answers} == {(error, True)}


def test_a_rank_that_exits_waits_for_the_others_and_lets_their_passes_go_on_alone():
    ranks, leaving = Ranks(2), {"kind": Kind.EXIT, "passive": True}
    first = ranks.ask(1, **leaving)
    assert verdicts(ranks.meet(forward())) == [Verdict.ALONE]
    assert "rank 1 has exited" in ranks.meet(together())[0].error and not first.done()
    assert verdicts([*ranks.meet(leaving), first.result(30)]) == [Verdict.GO] * 2


def test_rank_zero_is_answered_after_all_others():
    deciding, order = Ranks(3).coordinator, []
    for rank, request in enumerate([forward(subject="it"), together(), forward(subject="it")]):
        deciding.arrive(rank, Request(patience=30, **request), lambda answer, rank=rank: order.append(rank))
    assert sorted(order) == [0, 1, 2] and order[-1] == 0


def test_a_look_that_fails_ends_the_wait():
    ranks = Ranks(2, statuses=[0])  # which has no `get`
    (answer,) = ranks.meet(together())
    assert answer.fatal and "rank 0 raised AttributeError" in answer.error
