"""The simulated device: collectives."""

from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor

from sim_support import SIM, full, on_sim, unwritten


def received(call: Callable[..., dist.Work | None], size: int, *arguments: Any, **options: Any) -> list[float]:
    """What an asynchronous collective leaves in its first argument, having checked that it was not early."""
    output = full(dist.get_rank() + 1, size)
    work = call(output, *arguments, **options, async_op=True)
    dist.barrier(options["group"])
    assert work is not None and output.tolist() == [dist.get_rank() + 1] * size
    work.wait()
    return output.tolist()


@on_sim(2)
def test_a_collectives_result_lands_only_at_its_wait() -> None:
    group, rank = dist.new_group(backend="gloo"), dist.get_rank()
    mine = torch.tensor([10.0, 20.0], device=SIM) + rank
    gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

    def all_gather(output: Tensor, **options: Any) -> dist.Work | None:
        return dist.all_gather(list(output.chunk(2)), mine, **options)

    def gather(output: Tensor, **options: Any) -> dist.Work | None:
        return dist.gather(mine, list(output.chunk(2)) if rank == 0 else None, dst=0, **options)

    def gather_in_place(output: Tensor, **options: Any) -> dist.Work | None:
        return gather_single(output, output.chunk(2)[rank], **options)

    assert received(dist.all_reduce, 2, group=group) == [3, 3]
    assert received(dist.broadcast, 2, src=1, group=group) == [2, 2]
    assert received(dist.reduce, 2, dst=0, group=group) == [3, 3] or rank != 0
    assert received(all_gather, 4, group=group) == [10, 20, 11, 21]
    assert received(gather, 4, group=group) == [10, 20, 11, 21] or rank != 0
    assert received(gather_single, 4, mine, group=group) == [10, 20, 11, 21]
    assert received(gather_in_place, 4, group=group) == [1, 1, 2, 2]
    assert received(scatter_single, 1, mine, group=group) == [[21], [41]][rank]
    assert received(dist.all_to_all_single, 2, mine, group=group) == [[10, 11], [20, 21]][rank]
    assert received(dist.scatter, 1, None if rank else list(mine.chunk(2)), src=0, group=group) == [[10], [20]][rank]


@on_sim(2)
def test_a_message_lands_only_at_its_wait() -> None:
    group, peer = dist.new_group(backend="gloo"), 1 - dist.get_rank()
    inbox = torch.empty(4, device=SIM)
    receiving = group.recv([inbox], peer, 0)
    group.send([full(dist.get_rank())], peer, 0).wait()
    dist.barrier()
    assert unwritten(inbox)
    receiving.wait()
    assert inbox.tolist() == [peer] * 4
    if peer:
        dist.send(full(7), peer)
    else:
        assert dist.recv(inbox) == 0 and inbox.tolist() == [7] * 4


@on_sim(2)
def test_batched_messages_work_on_groups_made_before_and_after_the_device() -> None:
    peer = 1 - dist.get_rank()
    for group in (dist.group.WORLD, dist.new_group(backend="gloo")):
        inbox = torch.empty(4, device=SIM)
        send, receive = dist.P2POp(dist.isend, full(1 - peer), peer, group), dist.P2POp(dist.irecv, inbox, peer, group)
        works = dist.batch_isend_irecv([send, receive])
        assert unwritten(inbox)
        for work in works:
            work.wait()
        assert inbox.tolist() == [peer] * 4


@on_sim(2)
def test_host_collectives_are_unchanged() -> None:
    tensor, ranks = torch.ones(2), [-1, -1]
    dist.all_reduce(tensor)
    dist.all_gather_object(ranks, dist.get_rank())
    dist.barrier()
    dist.barrier(device_ids=[0])
    assert (tensor.tolist(), ranks) == ([2, 2], [0, 1])


@on_sim(2)
def test_a_collective_on_a_side_stream_follows_its_input_and_needs_that_stream_waited_for() -> None:
    with torch.Stream(SIM) as side:
        tensor = full(1)
        dist.all_reduce(tensor)
        tensor.mul_(5)
    assert tensor.tolist() == [1] * 4
    side.synchronize()
    assert tensor.tolist() == [10] * 4


@on_sim(2)
def test_touching_a_collectives_buffer_before_its_wait_is_an_error() -> None:
    mistakes: dict[str, Callable[[Tensor], object]] = {
        "overwritten": lambda tensor: tensor.zero_(),
        "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    }
    for message, mistake in mistakes.items():
        source = full(1)
        work = dist.all_to_all_single(full(0), source, async_op=True)
        mistake(source)
        with pytest.raises(RuntimeError, match=message):
            work.wait()
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(full(1)[::2])


@on_sim(2)
def test_many_coalesced_gathers_may_be_under_way() -> None:
    group, rank = dist.new_group(backend="gloo"), dist.get_rank()
    gather = getattr(group, "all_gather_single_coalesced", None) or group.allgather_into_tensor_coalesced
    outputs = [[full(0, 2), full(0, 6)] for _ in range(100)]
    for work in [gather(pair, [full(rank + 1, 1), full(rank + 3, 3)]) for pair in outputs]:
        work.wait()
    assert all(torch.cat(pair).tolist() == [1, 2, 3, 3, 3, 4, 4, 4] for pair in outputs)
