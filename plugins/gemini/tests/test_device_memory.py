"""A device's memory is not all the allocator's, and the allocator holds more than the tensors."""

import pytest
import torch
from torch.testing import assert_close

from support import prepared, spawn_on_strict_sim, stack
from zcore_zoo import simdevice

LAYERS, WIDTH = 16, 64
LAYER = (WIDTH + 1) * WIDTH * 4
STATE = 4 * LAYERS * LAYER


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def job(**settings):
    """With no guard, a placement that counted wrongly runs out of memory where it would otherwise evict."""
    placement = {"name": "auto", "guard": False}
    return prepared(stack(LAYERS, WIDTH), adam, unit_size=0, placement=placement, timeout=30, **settings)[1:]


def batch(rank, step):
    return torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(10 * step + rank))


def train_as_plain_pytorch(model, optimizer, rank, ranks, steps=3):
    reference = stack(LAYERS, WIDTH)
    own = adam(reference)
    for step in range(steps):
        model(batch(rank, step).to("sim")).square().mean().backward()
        (sum(reference(batch(each, step)).square().mean() for each in range(ranks)) / ranks).backward()
        for each in (optimizer, own):
            each.step()
            each.zero_grad()
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("topology", "groups"), [("data", 1), ({"name": "hybrid", "size": 2}, 3)], ids=["data", "hybrid"]
)
def test_communicators_are_made_before_free_memory_is_measured(topology, groups):
    def rank(rank, ranks):
        simdevice.set_capacity(STATE // 3 + groups * STATE)
        simdevice.set_overheads(communicator=STATE)
        train_as_plain_pytorch(*job(topology=topology), rank, ranks)

    spawn_on_strict_sim(rank, 2 if groups == 1 else 4, backend="gloo")


def test_what_a_library_takes_in_the_first_step_is_not_counted_as_free_afterwards():
    def rank(rank):
        simdevice.set_capacity(STATE)
        model, optimizer = job()
        hook = model[0].register_forward_hook(lambda *_: (simdevice.occupy(STATE // 3), hook.remove())[1])
        train_as_plain_pytorch(model, optimizer, rank, 1)

    spawn_on_strict_sim(rank, 1)


def test_the_allocator_leaves_a_margin_for_what_libraries_take_later():
    def rank():
        capacity, context = STATE // 2, STATE // 64
        simdevice.set_capacity(capacity)
        simdevice.occupy(context)
        model, optimizer = prepared(stack(LAYERS, WIDTH), adam, unit_size=0, placement="auto")[1:]
        train_as_plain_pytorch(model, optimizer, 0, 1)
        ballast = []
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(256, device="sim"))
        simdevice.occupy(context)

    spawn_on_strict_sim(rank, 1)


def test_the_placement_counts_what_the_allocator_reserves():
    def rank(rank):
        simdevice.set_overheads(segment=LAYER // 4)  # a bias and an activation then take 16 and 8 times their size
        train_as_plain_pytorch(*job(device_memory=STATE // 2), rank, 1)
        assert simdevice.used() > STATE // 16

    spawn_on_strict_sim(rank, 1)


def test_a_limit_that_the_user_has_set_on_the_allocator_is_kept():
    def rank(rank):
        simdevice.set_capacity(4 * STATE)
        torch.sim.set_per_process_memory_fraction(1 / 8)
        train_as_plain_pytorch(*job(), rank, 1)
        assert torch.sim.get_per_process_memory_fraction() <= 1 / 8

    spawn_on_strict_sim(rank, 1)
