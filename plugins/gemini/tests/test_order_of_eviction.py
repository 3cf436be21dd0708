"""On an accelerator, activations that are cheap to recompute make way for shards and for their transfers."""

import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from activation_support import BUDGET, HIDDEN, ROWS, UNTOUCHED, WIDTH, Gated, Places, batch, net, ways
from support import prepared, sgd, spawn_on_sim, spawn_on_strict_sim
from zcore_gemini._activations.costs import Costs
from zcore_zoo import simdevice

SLOW_LINK = 10**6  # bytes a second


def steps(model, optimizer, device="cpu", lengths=(ROWS,) * 3, ranks=(0,)):
    """Yields after each."""
    for step, rows in enumerate(lengths):
        for rank in ranks:
            (model(batch(10 * step + rank, rows, device)).square().mean() / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def trained(build=net, lengths=(ROWS,) * 3, change=lambda engine: None, **settings):
    """Checks the result. Returns the last step's placements, traffic, and ways of treating activations."""
    reference, places = build(), Places()
    list(steps(reference, sgd(reference), lengths=lengths, ranks=range(torch.distributed.get_world_size())))
    settings = {"placement": "auto", "device_memory": BUDGET, "unit_size": "10KB", "observers": [places]} | settings
    engine, model, optimizer = prepared(build(), **settings)
    change(engine)
    moved = [simdevice.moved() for _ in steps(model, optimizer, "sim", lengths, [engine.rank])]
    done = ways(engine)
    assert_close({key: value.cpu() for key, value in model.state_dict().items()}, reference.state_dict())
    return places.latest, moved[-1] - moved[-2], done


def recomputing_costs(seconds):
    def change(engine):
        engine.activations._keeper._costs.seconds = lambda kind: 1e-3 if kind[0] == "move" else seconds

    return change


def test_the_update_stays_on_the_device_and_transfers_overlap_while_activations_are_recomputed():
    def rank():
        simdevice.set_link_rate(SLOW_LINK)
        places, moved, done = trained()
        assert all(place.weights == place.optimizer == "device" and place.prefetch for place in places)
        assert done.keys() == {"recomputed"} and moved == batch(0).nbytes

    spawn_on_sim(rank, 1)


@pytest.mark.slow
@pytest.mark.needs("zcore-shard-bucket")
@pytest.mark.parametrize("stage", [1, 3])
def test_so_it_does_on_several_ranks_and_no_weight_stays_gathered_at_their_cost(stage):
    def rank():
        places, _, done = trained(stage=stage, change=recomputing_costs(0))
        assert all(place.optimizer == "device" and place.prefetch for place in places)
        assert done["recomputed"] and sum(place.keep_gathered for place in places) <= 1

    spawn_on_strict_sim(rank, 2)


@pytest.mark.parametrize("placement", ["auto", "host"])
def test_transfers_overlap_where_the_update_is_on_the_host(placement):
    def rank():
        settings = {"placement": placement, "activations": "auto", "offload": "host"}
        places, _, done = trained(change=recomputing_costs(0), **settings)
        assert done["recomputed"] and all(place.prefetch for place in places)

    spawn_on_sim(rank, 1)


def test_activations_move_after_all_where_recomputing_proves_dearer():
    def rank():
        assert trained(change=recomputing_costs(1e6))[2].keys() == {"moved to host"}

    spawn_on_sim(rank, 1)


def test_the_state_leaves_where_nothing_can_be_recomputed():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(layer for _ in range(40) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))

    def rank():
        places, _, done = trained(build, device_memory=BUDGET // 2, change=recomputing_costs(0))
        assert done.keys() == {"moved to host"} and all(place.optimizer == "host" for place in places)

    spawn_on_sim(rank, 1)


class Heavy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(UNTOUCHED // 400))

    def forward(self, x):
        return x * self.weight[0]


def heavy_net():
    return nn.Sequential(*(Heavy() for _ in range(16)), *net())


@pytest.mark.parametrize(("longest", "stays"), [(1, True), (4, False)])
def test_a_batch_that_needs_the_states_room_takes_it_back(longest, stays):
    def rank():
        lengths = ROWS, ROWS, longest * ROWS, longest * ROWS
        places, _, done = trained(heavy_net, lengths, recomputing_costs(0), device_memory=UNTOUCHED * 3 // 2)
        assert done["recomputed"] and all(place.optimizer == "device" for place in places) == stays

    spawn_on_sim(rank, 1)


@pytest.mark.parametrize("short", [0, 2], ids=["from the start", "after short batches"])
def test_the_placement_settles_in_one_step_although_activations_move_and_the_loss_is_short_of_room(short):
    def rank():
        places, counts = Places(), []
        settings = {"device_memory": UNTOUCHED * 3 // 2, "unit_size": "10KB", "observers": [places]}
        engine, model, optimizer = prepared(heavy_net(), placement="auto", **settings)
        recomputing_costs(1e6)(engine)
        for rows in (8,) * short + (ROWS,) * 4:
            model(batch(0, rows, "sim")).repeat(1, 8).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            counts.append(places.count)
        assert ways(engine).keys() == {"moved to host"} and len(set(counts[short:])) == 1
        assert any(place.optimizer == "device" for place in places.latest)

    spawn_on_sim(rank, 1)


def need_of_the_first_step(build, **settings):
    engine, model, optimizer = prepared(build(), unit_size="10KB", **settings)
    with engine:
        next(steps(model, optimizer, "sim"))
        return engine.placement.stats._highest


@pytest.mark.parametrize("placement", ["host", {"name": "auto", "guard": False}], ids=str)
def test_a_pass_that_has_fitted_is_followed_again_once_prefetching_has_its_room(placement):
    def rank():
        settings = {"placement": placement, "activations": "auto", "offload": "host"}
        budget = need_of_the_first_step(net, **settings) + 1000
        places, _, done = trained(device_memory=budget, change=recomputing_costs(0), **settings)
        assert done["recomputed"] and places[0].prefetch

    spawn_on_sim(rank, 1)


def test_an_operator_that_cannot_be_run_again_keeps_the_room_that_it_needs():
    def rank():
        @torch.library.custom_op("test::note_largest", mutates_args=["largest"])
        def note_largest(x: torch.Tensor, largest: torch.Tensor) -> None:
            largest.copy_(x.repeat(1, 40).max())

        class Noting(nn.Module):
            def forward(self, x):
                note_largest(x.detach(), x.new_zeros(()))
                return x

        def build():
            return nn.Sequential(*net(), Noting())

        budget = need_of_the_first_step(build, placement="auto", activations="keep") + 20_000
        assert trained(build, device_memory=budget, change=recomputing_costs(0))[2]["recomputed"]

    spawn_on_sim(rank, 1)


def test_a_move_is_not_judged_by_the_latency_of_a_tiny_tensor_that_happens_to_be_the_oldest():
    class Tiny(nn.Linear):
        def forward(self, x):
            return x + super().forward(x[:16].clone()).sin().sin().sin().mean()

    def build():
        torch.manual_seed(0)
        return nn.Sequential(Tiny(WIDTH, WIDTH), *(Gated() for _ in range(6)))

    def change(engine):
        """That is 50 ns for a byte of an MLP's tensors. Moving one takes about 1, and moving a tiny one 200."""
        seconds = (costs := engine.activations._keeper._costs).seconds
        costs.seconds = lambda kind: seconds(kind) if "move" in str(kind) else 0.05

    def rank():
        assert trained(build, change=change, device_memory=16 * 32 * HIDDEN)[2].keys() == {"moved to host"}

    spawn_on_sim(rank, 1)


def test_a_kind_of_work_is_timed_again_in_later_passes_and_then_never_waited_for():
    def rank():
        costs, waits = Costs(torch.device("sim")), []
        for seconds in (0.2, 0, 0, 0):
            costs.begin_pass()
            before = simdevice.counts()
            for _ in range(3):
                costs.run("kind", lambda: [time.sleep(seconds)])  # noqa: B023
            waits.append(simdevice.counts().since(before).waits)
        assert waits == [4, 4, 4, 0] and costs.seconds("kind") < 0.2

    spawn_on_sim(rank, 1)


def test_logits_that_fit_only_without_the_update_are_tiled():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(WIDTH, 64), *(nn.Linear(64, 64) for _ in range(32)), nn.Linear(64, 1024))

    def rank():
        places, logits, weights = Places(), 4 * ROWS * 1024, sum(each.nbytes for each in build().parameters())
        saved = 33 * 4 * ROWS * 64
        budget = saved + 4 * logits + 3 * weights  # the loss's backward fits, but not beside AdamW
        settings = {"placement": "auto", "device_memory": budget, "unit_size": 0, "observers": [places]}
        engine, model, optimizer = prepared(build(), lambda m: torch.optim.AdamW(m.parameters()), **settings)
        for step in range(2):
            model(batch(step, device="sim")).logsumexp(-1).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert ways(engine).keys() == {"tiled"} and all(place.optimizer == "device" for place in places.latest)

    spawn_on_sim(rank, 1)
