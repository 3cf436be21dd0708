"""The observer hook, the log and the profiler's ranges."""

import logging
import logging.handlers
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

import zcore
from support import Evicting, prepared, sgd, spawn_on_sim, stack, train
from zcore_zoo import spawn

UNITS = [f"{layer}.0" for layer in range(4)]


class Noting(zcore.Observer):
    def __init__(self, name="", notes=None):
        self.name, self.notes = name, [] if notes is None else notes

    def prepared(self, model, optimizer):
        self.notes.append((self.name, "prepared"))

    def begin(self, activity):
        self.notes.append((self.name, "begin", activity.kind, activity.name))

    def end(self, activity):
        self.notes.append((self.name, "end", activity.kind, activity.name))

    def evicted(self, unit, part, tier):
        self.notes.append((self.name, "evicted", unit.name, part, tier))

    def stepped(self, optimizer):
        self.notes.append((self.name, "stepped"))

    def answer(self, question):
        return [self.name, self.run.rank, question]

    def close(self):
        self.notes.append((self.name, "close"))


def test_observers_are_called_in_their_order_and_end_in_reverse():
    def rank():
        notes = []
        engine, model, optimizer = prepared(observers=[Noting(name, notes) for name in "ab"], unit_size=0)
        train(model, optimizer)
        engine.close()
        return notes

    for notes in spawn(rank, 2):
        for first, second in zip(notes[::2], notes[1::2], strict=True):
            assert first[1:] == second[1:]
            assert first[0] + second[0] == ("ba" if first[1] in ("end", "close") else "ab")
        opened = []
        for _, event, *activity in notes[::2]:
            opened += [activity] * (event == "begin")
            assert event != "end" or opened.pop() == activity
        assert [note[1] for note in notes[::2] if len(note) == 2] == ["prepared", "stepped", "close"]
        begun = {note[2:] for note in notes if note[1] == "begin"}
        assert {(kind, unit) for kind in ("gather", "reduce", "update") for unit in UNITS} <= begun


def test_an_observer_can_ask_its_counterpart_on_another_rank():
    def rank(rank):
        observers = [Noting("a"), Noting("b")]
        with zcore.launch(observers=observers):
            return observers[1].run.ask(1 - rank, {"why": rank})

    assert spawn(rank, 2) == [["b", 1, {"why": 0}], ["b", 0, {"why": 1}]]


def test_an_answer_that_is_not_json_is_named():
    def rank(rank):
        observer = type("Odd", (zcore.Observer,), {"answer": lambda *_: {1, 2}})()
        with zcore.launch(observers=observer), pytest.raises(zcore.ZcoreError, match=r"Odd of rank 0 failed in answer"):
            observer.run.ask(0, None)

    spawn(rank, 2)


def test_an_eviction_is_seen():
    def rank():
        observer = Noting()
        engine, *_ = prepared(observers=observer, placement=Evicting(), unit_size=0, device="sim")
        engine.placement.memory.evict(2, "weights", "host")
        return observer.notes[-3:]

    transfer = [("", event, "transfer", "2.0") for event in ("begin", "end")]
    assert spawn_on_sim(rank, 1) == [[*transfer, ("", "evicted", "2.0", "weights", "host")]]


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("method", ["begin", "end", "moved", "stepped"])
def test_an_observer_that_raises_on_one_rank_is_named_and_the_step_is_not_lost(method):
    def rank(rank):
        faulty, after = type("Faulty", (zcore.Observer,), {method: lambda *_: 1 / (rank or not armed)})(), Noting()
        armed = False
        _, model, optimizer = prepared(observers=[faulty, after], unit_size=0)
        armed = True
        if rank == 0:
            with pytest.raises(zcore.ZcoreError, match=rf"The observer Faulty failed in {method}\(\): ZeroDivision"):
                train(model, optimizer)
            optimizer.zero_grad()
        else:
            train(model, optimizer)
        train(model, optimizer)
        train(plain := stack(), sgd(plain), steps=2)
        assert_close(model.state_dict(), plain.state_dict())
        assert after.notes.count(("", "stepped")) == 2

    spawn(rank, 2)


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        *(("observers", method) for method in ("setup", "placed", "close")),
        *(("transforms", method) for method in ("adapt", "kept_in_fp32", "wrap_slot", "after_forward", "close")),
    ],
)
def test_a_plugin_that_stacks_is_named_when_it_raises(kind, method):
    def rank():
        base = zcore.Observer if kind == "observers" else zcore.Transform
        faulty = type("Faulty", (base,), {method: lambda *_: 1 / 0})()
        with pytest.raises(zcore.ZcoreError, match=rf"The {kind[:-1]} Faulty failed in {method}\(\): ZeroDivision"):
            engine, model, optimizer = prepared(precision="bf16", **{kind: [base(), faulty]})
            train(model, optimizer)
            engine.close()

    spawn(rank, 1)


def logged(level):
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("zcore").addHandler(handler)
    logging.getLogger("zcore").setLevel(level)
    return handler.buffer


def test_rank_zero_logs_one_summary_of_a_prepare():
    def rank():
        records = logged(logging.INFO)
        _, model, optimizer = prepared(unit_size=0, precision="bf16")
        train(model, optimizer, steps=2)
        return [(record.levelname, record.getMessage().splitlines()) for record in records]

    lines = [
        "Prepared Sequential on 2 cpu ranks: 288 parameters, of which 288 are trained by SGD.",
        '  stage=3, precision="bf16", sharding="bucket", placement="device", offload="none", topology="data"',
        "  Units: 4, of which 0 stay whole and 4 are prefetched. The largest is 0.0, with 144B.",
        """  Each rank's shards in "host": weights 288B, gradients 576B, masters 576B, optimizer state 576B.""",
    ]
    assert spawn(rank, 2) == [[("INFO", lines)], []]


def test_steps_that_keep_to_the_served_path_are_warned_of_once_with_their_line(monkeypatch):
    """The clock stands still but for that path, so that the share does not depend on this machine."""

    class Ticking(zcore.Observer):
        now = 0

        def begin(self, activity):
            Ticking.now += activity.kind == "served"

    def rank(rank):
        monkeypatch.setattr("zcore._builtin.observers.clock.perf_counter", lambda: Ticking.now)
        records, (_, model, optimizer) = logged(logging.WARNING), prepared(observers=Ticking(), unit_size=0)
        for step in range(12):
            if rank == 1 or step % 3 == 0:
                model[1][0].bias.norm()  # the line
            train(model, optimizer)
        return [record.getMessage() for record in records]

    with open(__file__) as file:
        line = next(number for number, text in enumerate(file, 1) if text.endswith("# the line\n"))
    now_and_then, (always,) = spawn(rank, 2)
    assert now_and_then == []
    assert "Rank 1 spends 100% of each step" in always and f"{__file__}:{line}, first for 1.0.bias" in always


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("offload", ["none", "host", "nvme"])
def test_a_profile_has_a_range_for_each_units_gather_reduction_transfer_and_update(offload):
    class OnTheHost(zcore.PlacementStrategy):
        def place(self, units, budget):
            return [zcore.UnitPlacement(weights="host", gradients="host", optimizer="host")] * len(units)

    def rank():
        adam = lambda model: torch.optim.Adam(model.parameters())  # noqa: E731
        _, model, optimizer = prepared(None, adam, unit_size=0, placement=OnTheHost(), offload=offload, device="sim")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            train(model, optimizer)
        return Counter(event.name for event in profile.events())

    for names in spawn_on_sim(rank, 2):
        wanted = {f"zcore.{kind} {unit}" for kind in ("gather", "reduce", "transfer", "update") for unit in UNITS}
        assert wanted - names.keys() == set()
