"""The registry and `spawn`."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from zcore import ZcoreError
from zcore_zoo import model_zoo, spawn

SMALL = ["simple_net", "custom_simple_net", "nested_model", "repeated_computed_layers", "hanging_param_model"]


def test_a_keyword_is_an_exact_name_or_a_tag():
    assert list(model_zoo.get_sub_registry("simple_net")) == ["simple_net"]
    assert set(model_zoo.get_sub_registry("small")) == {name + end for name in SMALL for end in ("", "_checkpointed")}
    with pytest.raises(ZcoreError, match=r'"simple".* Tags: .*checkpointed'):
        model_zoo.get_sub_registry("simple")


def test_a_name_cannot_be_taken_twice():
    with pytest.raises(ZcoreError, match='already has an entry named "simple_net"'):
        model_zoo.register("simple_net", torch.nn.Identity, dict, torch.sum)


@pytest.mark.parametrize("name", model_zoo.get_sub_registry("checkpointed"))
def test_a_checkpointed_model_saves_less_and_has_the_same_gradients(name):
    def backward(entry):
        torch.manual_seed(0)
        model, saved = entry.model_fn(), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t.detach(), lambda t: t):
            loss = entry.loss_fn(model(**entry.data_fn()))
        loss.backward()
        return sum(saved), [parameter.grad for parameter in model.parameters()]

    (less, gradients), (more, expected) = backward(model_zoo[name]), backward(model_zoo[name[: -len("_checkpointed")]])
    assert less < more
    torch.testing.assert_close(gradients, expected)


def test_spawn_gives_each_ranks_result():
    def rank(rank, world_size):
        total = torch.tensor(rank)
        dist.all_reduce(total)
        return rank, world_size, total.item(), os.getpid()

    results = spawn(rank, 3)
    assert [result[:3] for result in results] == [(0, 3, 3), (1, 3, 3), (2, 3, 3)]
    assert len({os.getpid(), *(result[3] for result in results)}) == 4


def test_spawn_raises_what_a_rank_raised_while_the_others_wait():
    def rank(rank):
        if rank == 1:
            raise KeyError("lost")
        dist.barrier()

    with pytest.raises(KeyError, match="Raised on rank 1"):
        spawn(rank, 2)


def test_spawn_reports_a_rank_that_dies_or_hangs():
    with pytest.raises(ChildProcessError, match="Rank 1 died with exit code 7"):
        spawn(lambda rank: os._exit(7) if rank else None, 2)
    with pytest.raises(TimeoutError, match=r"(?s)Ranks \[0\].*On rank 0:.*test_zoo.py.* in <lambda>"):
        spawn(lambda: time.sleep(600), 1, timeout=2)


def test_spawn_works_in_a_process_that_has_a_group_already():
    def nested():
        return spawn(lambda: dist.get_world_size(), 2)

    assert spawn(nested, 1) == [[2, 2]]
