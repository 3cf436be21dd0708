"""The simulated device: streams."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from sim_support import SIM, full, on_sim, unwritten
from zcore_zoo import simdevice

WAITS: dict[str, Callable[[torch.Stream], object]] = {
    "stream.synchronize": lambda side: side.synchronize(),
    "event.synchronize": lambda side: side.record_event().synchronize(),
    "event.wait": lambda side: side.record_event().wait(),
    "wait_event": lambda side: torch.accelerator.current_stream().wait_event(side.record_event()),
    "wait_stream": lambda side: torch.accelerator.current_stream().wait_stream(side),
    "accelerator.synchronize": lambda side: torch.accelerator.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
@on_sim()
def test_a_result_is_missing_until_it_is_waited_for(wait: str) -> None:
    with torch.Stream(SIM) as side:
        tensor = torch.ones(4).to(SIM, non_blocking=True).mul_(3)
    assert unwritten(tensor)
    WAITS[wait](side)
    assert tensor.tolist() == [3] * 4


@on_sim()
def test_functional_in_place_and_out_operators_are_all_queued() -> None:
    operators: list[Callable[[Tensor], Tensor]] = [
        lambda x: x.clone(),
        lambda x: x.half(),
        lambda x: (x @ x.t()).softmax(1).sum(0),
        lambda x: torch.cat([x, x.relu()]),
        lambda x: nn.functional.layer_norm(x, (3,)),
        lambda x: torch.index_select(x, 0, x[0].long().clamp(max=1), out=x.new_empty(0)),
        lambda x: torch.empty_like(x).fill_(2).addcmul_(x, x),
        lambda x: torch.empty_like(x).normal_(generator=torch.Generator().manual_seed(0)),
    ]
    host = torch.arange(6.0).reshape(2, 3)
    source = host.to(SIM)
    for operator in operators:
        with torch.Stream(SIM) as side:
            result = operator(source)
        assert unwritten(result)
        side.synchronize()
        assert_close(result.cpu(), operator(host))


@on_sim()
def test_what_needs_values_drains_its_own_stream_only() -> None:
    with torch.Stream(SIM):
        other = full(1)
    with torch.Stream(SIM):
        assert full(2).cpu().tolist() == [2] * 4
        assert full(2).sum().item() == 8
        assert full(2)[full(2) > 0].shape == (4,)
        assert (full(7).long() // full(2).long()).tolist() == [3] * 4
        with pytest.raises(RuntimeError, match="inconsistent tensor size"):
            torch.dot(full(1, size=2), full(1, size=3))
    assert unwritten(other)


@on_sim()
def test_an_event_covers_only_the_work_before_it() -> None:
    event = torch.Event()
    with torch.Stream(SIM) as side:
        before = full(1)
        event.record()
        after = full(2)
    event.synchronize()
    assert before.tolist() == [1] * 4 and unwritten(after)
    assert event.query() and not side.query()


@on_sim()
def test_polling_ends_but_one_poll_is_no_wait() -> None:
    with torch.Stream(SIM) as side:
        tensor = full(1)
    event = side.record_event()
    assert not event.query() and unwritten(tensor)
    assert any(event.query() for _ in range(100))
    assert tensor.tolist() == [1] * 4


@pytest.mark.parametrize("waits", [True, False])
@on_sim()
def test_a_side_stream_overtakes_another_unless_it_waits(waits: bool) -> None:
    with torch.Stream(SIM) as producer:
        made = full(1)
    with torch.Stream(SIM) as consumer:
        if waits:
            consumer.wait_stream(producer)
        doubled = made * 2
    assert unwritten(made)
    torch.accelerator.synchronize()
    assert doubled.tolist() == [2] * 4 if waits else unwritten(doubled)


@pytest.mark.parametrize("source", ["cpu", SIM])
@pytest.mark.parametrize("waits", [True, False])
@on_sim()
def test_a_buffer_reused_too_early_spoils_the_copy(source: str, waits: bool) -> None:
    buffer, target = torch.ones(4, device=source), torch.zeros(4, device="cpu" if source == SIM else SIM)
    with torch.Stream(SIM) as side:
        target.copy_(buffer, non_blocking=True)
    if waits:
        side.synchronize()
    buffer.fill_(9)
    side.synchronize()
    assert target.tolist() == [1 if waits else 9] * 4


@pytest.mark.parametrize("free", ["del", "resize_"])
@pytest.mark.parametrize("remedy", ["none", "record_stream", "wait", "record_another_stream"])
@on_sim()
def test_freeing_what_another_stream_has_yet_to_read_is_an_error(free: str, remedy: str) -> None:
    source = full(1)
    with torch.Stream(SIM) as side:
        copied = source.clone()
    if remedy == "wait":
        torch.accelerator.current_stream().wait_stream(side)
    elif remedy != "none":
        source.record_stream(side if remedy == "record_stream" else torch.Stream(SIM))
    if free == "resize_":
        source.untyped_storage().resize_(0)
    else:
        del source
    assert simdevice.used() == 16
    if remedy in ("record_stream", "wait"):
        side.synchronize()
        assert copied.tolist() == [1] * 4
    else:
        with pytest.raises(RuntimeError, match=r"copy_ on stream 1 uses memory that was freed.*record_stream"):
            side.synchronize()


@on_sim()
def test_memory_may_be_freed_once_its_own_stream_has_waited_for_the_reader() -> None:
    with torch.Stream(SIM) as owner:
        source = full(1)
    with torch.Stream(SIM) as reader:
        reader.wait_stream(owner)
        copied = source.clone()
    owner.wait_stream(reader)
    del source
    reader.synchronize()
    assert copied.tolist() == [1] * 4


@pytest.mark.parametrize("pinned", [True, False])
@on_sim()
def test_only_pinned_host_memory_may_be_taken_from_a_queued_copy(pinned: bool) -> None:
    host = torch.ones(4, pin_memory=pinned)
    with torch.Stream(SIM) as side:
        copied = host.to(SIM, non_blocking=True)
    host.untyped_storage().resize_(0)
    if pinned:
        side.synchronize()
        assert copied.tolist() == [1] * 4
    else:
        with pytest.raises(RuntimeError, match="memory that was freed"):
            side.synchronize()


@on_sim()
def test_threads_have_their_own_current_stream_and_can_share_one() -> None:
    default, shared = torch.accelerator.current_stream(), torch.Stream(SIM)
    started = threading.Barrier(3, timeout=10)

    def serve(value: int) -> None:
        torch.accelerator.set_stream(shared)
        started.wait()
        for step in range(200):
            host = torch.zeros(4).copy_(full(value) + step, non_blocking=True)
            torch.zeros(4).copy_(full(value), non_blocking=True)  # freed by whichever thread runs the copy
            shared.record_event().synchronize()
            assert host.tolist() == [value + step] * 4

    with ThreadPoolExecutor(2) as pool:
        services = [pool.submit(serve, value) for value in (1000, 2000)]
        started.wait()
        while not all(service.done() for service in services):
            assert torch.accelerator.current_stream() == default
            assert (full(1) * 2).tolist() == [2] * 4
            torch.accelerator.synchronize()
    for service in services:
        service.result()
    assert simdevice.used() == 0
