"""The simulated device. It cannot be uninstalled, so it only ever runs in child processes."""

import copy
import functools
import io
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from zcore import ZcoreError
from zcore_zoo import simdevice

SIM = "sim"
Test = Callable[..., None]


def spawn(fn: Callable[[], None], world_size: int) -> None:
    """Run `fn` on forked ranks that share a gloo group. A failing rank prints its traceback."""

    def main(rank: int, store: str) -> None:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        dist.init_process_group("gloo", store, timedelta(seconds=20), world_size, rank)
        fn()
        dist.barrier()

    with tempfile.TemporaryDirectory() as directory:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=main, args=(rank, f"file://{directory}/store")) for rank in range(world_size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(60)
            process.kill()
    assert [process.exitcode for process in ranks] == [0] * world_size


def on_sim(world_size: int = 1) -> Callable[[Test], Test]:
    """Run the test on forked ranks that have the device."""

    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def forked(**parameters: Any) -> None:
            def rank() -> None:
                simdevice.install()
                test(**parameters)

            simdevice.build()
            spawn(rank, world_size)

        return forked

    return decorate


def full(value: float, size: int = 4) -> Tensor:
    return torch.full((size,), float(value), device=SIM)


def unwritten(tensor: Tensor) -> bool:
    return bool(tensor.cpu().isnan().all())


# Building and installing


@pytest.fixture
def compiler(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Callable[[str], None]:
    """An empty cache, and a way to put a shell script, which writes to `$out`, in the compiler's place."""
    script = tmp_path / "compiler"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(script))

    def write(body: str) -> None:
        script.write_text(f'#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\nout=$2\n{body}\n')
        script.chmod(0o755)

    return write


def test_racing_builds_compile_once_and_load_nothing(compiler: Callable[[str], None], tmp_path: Path) -> None:
    compiler(f'echo run >> "{tmp_path}/runs"; echo half > "$out"; sleep 0.3; echo whole > "$out"')

    def rank() -> None:
        assert simdevice.build().read_text() == "whole\n"
        assert not hasattr(torch, "sim")

    spawn(rank, 3)
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_killed_build_does_not_spoil_the_next(compiler: Callable[[str], None], tmp_path: Path) -> None:
    started = tmp_path / "started"
    compiler(f'echo half > "$out"; touch "{started}"; sleep 0.3; echo orphan > "$out"')
    builder = os.fork()
    if builder == 0:
        try:
            simdevice.build()
        finally:
            os._exit(0)
    deadline = time.monotonic() + 10
    while not started.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    os.kill(builder, signal.SIGKILL)
    os.waitpid(builder, 0)
    (tmp_path / "compiler").unlink()  # the orphan is still reading it
    compiler('echo whole > "$out"; sleep 0.4')
    assert simdevice.build().read_text() == "whole\n"


def test_a_missing_or_failing_compiler_is_named(compiler: Callable[[str], None]) -> None:
    with pytest.raises(ZcoreError, match=r"needs a C\+\+ compiler"):
        simdevice.build()
    compiler("echo no such header >&2; exit 1")
    with pytest.raises(ZcoreError, match="no such header"):
        simdevice.build()


def test_a_backend_in_the_devices_slot_is_named(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
    with pytest.raises(ZcoreError, match='"npu" holds'):
        simdevice.build()


def test_a_gpu_clashes_only_if_it_is_present(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    simdevice.build()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ZcoreError, match='would replace "cuda"'):
        simdevice.build()


def test_counters_need_the_device() -> None:
    with pytest.raises(ZcoreError, match=r"install\(\)"):
        simdevice.used()


def test_backward_works_when_the_parent_ran_one_before_the_fork() -> None:
    simdevice.build()
    torch.ones(1, requires_grad=True).sum().backward()

    def rank() -> None:
        assert simdevice.install() == simdevice.install() == torch.device("sim", 0)
        weight = full(3).requires_grad_()
        weight.square().sum().backward()
        assert weight.grad is not None and weight.grad.tolist() == [6] * 4

    spawn(rank, 1)


def test_a_script_can_install_before_its_process_group_and_exit_with_work_queued() -> None:
    simdevice.build()
    script = """
import torch, torch.distributed as dist
from zcore_zoo import simdevice
x = torch.ones(2, device=simdevice.install(), requires_grad=True)
dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
x.sum().backward()
dist.all_reduce(x.grad)
dist.barrier()
dist.destroy_process_group()
print(x.grad.tolist())
with torch.Stream("sim"):
    torch.zeros(2).copy_(x.grad * 2, non_blocking=True)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[1.0, 1.0]\n", "")


# Memory


@on_sim()
def test_bytes_are_counted_and_capped_exactly() -> None:
    simdevice.set_capacity(1000)
    kept, dropped = torch.empty(100, device=SIM), torch.empty(150, device=SIM)
    assert unwritten(kept)
    with pytest.raises(torch.OutOfMemoryError, match="1 bytes with 1000 of 1000"):
        torch.empty(1, dtype=torch.uint8, device=SIM)
    del dropped
    assert (simdevice.used(), simdevice.peak()) == (400, 1000)
    assert torch.accelerator.get_memory_info() == (600, 1000)
    simdevice.reset_peak()
    assert simdevice.peak() == 400
    simdevice.set_capacity(None)
    torch.empty(1000, device=SIM)
    assert simdevice.peak() == 4400
    with pytest.raises(ZcoreError, match="whole number of bytes"):
        simdevice.set_capacity(-1)


@on_sim()
def test_it_is_the_accelerator() -> None:
    assert torch.accelerator.is_available()
    assert torch.accelerator.current_accelerator() == torch.device(SIM)
    torch.accelerator.set_device_index(0)
    assert torch.accelerator.current_device_index() == 0
    with pytest.raises(RuntimeError, match="no device sim:1"):
        torch.accelerator.set_device_index(1)
    torch.accelerator.empty_cache()
    assert torch.ones(4).pin_memory()[2:].is_pinned() and torch.ones(4, pin_memory=True).is_pinned()
    assert not torch.ones(4).is_pinned()
    assert simdevice.peak() == 0


@on_sim()
def test_the_host_may_supply_only_scalars_and_indices() -> None:
    assert (full(1) + torch.tensor(2.0))[torch.tensor([0, 3])].tolist() == [3, 3]
    mistakes = [
        lambda: full(1) + torch.ones(4),
        lambda: torch.dot(full(1), torch.ones(4)),
        lambda: torch.ones(4)[full(1).long()],
        lambda: torch.tensor(1.0).add_(full(1).sum()),
    ]
    for mistake in mistakes:
        with pytest.raises(RuntimeError, match="same device"):
            mistake()


@on_sim()
def test_a_storage_can_be_emptied_and_refilled() -> None:
    tensor = full(1)
    tensor.untyped_storage().resize_(0)
    assert simdevice.used() == 0
    with pytest.raises(RuntimeError, match="storage was freed"):
        tensor.sum()
    tensor.untyped_storage().resize_(16)
    assert unwritten(tensor)
    assert tensor.fill_(2).resize_(6)[:4].tolist() == [2] * 4


@on_sim()
def test_views_write_through_to_their_base() -> None:
    views: list[Callable[[Tensor], Tensor]] = [
        lambda x: torch.view_as_complex(x).conj(),
        lambda x: torch.view_as_complex(x).conj().imag,
        lambda x: torch.view_as_real(torch.view_as_complex(x)[1:]),
        lambda x: x.view(torch.int16)[1],
        lambda x: x.unfold(0, 2, 2)[1],
        lambda x: x.t().diagonal(),
        lambda x: x.reshape(-1).split(3)[1],
        lambda x: x.as_strided((2,), (3,), 1),
        lambda x: x.new_empty(0).set_(x.untyped_storage(), 2, (3,), (1,)),
    ]
    for view in views:
        expected = torch.arange(8.0).reshape(4, 2)
        actual = expected.to(SIM)
        view(expected).add_(1)
        view(actual).add_(1)
        assert_close(actual.cpu(), expected, rtol=0, atol=0)


@on_sim()
def test_a_moved_module_keeps_its_parameters_and_can_be_saved() -> None:
    layer = nn.Linear(2, 2)
    weight, expected = layer.weight, layer.weight.tolist()
    assert layer.to(SIM).weight is weight and weight.device.type == SIM
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()))["weight"]
    assert loaded.device.type == SIM and loaded.tolist() == expected
    assert layer.cpu().weight is weight and weight.is_cpu


# Streams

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


# Collectives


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


# Training

SIZES: dict[str, Any] = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


class Mixed(nn.Module):
    """The layers that the language models leave out."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(50, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.lstm, self.gru = nn.LSTM(8, 8), nn.GRU(8, 8)
        self.head = nn.Sequential(nn.Conv1d(6, 4, 3), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.Dropout())

    def forward(self, tokens: Tensor, labels: Tensor) -> tuple[Tensor]:
        hidden = checkpoint(self.encoder, self.embedding(tokens), use_reentrant=False)
        hidden = checkpoint(self.gru, self.lstm(hidden)[0], use_reentrant=True)[0]
        return (self.head(hidden).square().mean(),)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "gpt2": lambda: GPT2LMHeadModel(GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)),
    "bert": lambda: BertForMaskedLM(BertConfig(**SIZES, intermediate_size=32)),
    "llama": lambda: LlamaForCausalLM(LlamaConfig(**SIZES, intermediate_size=32)),
    "mixed": Mixed,
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    # A large eps keeps rounding noise in a zero gradient from becoming a whole step.
    "adam": functools.partial(torch.optim.Adam, eps=1e-3),
    "fused_adamw": functools.partial(torch.optim.AdamW, eps=1e-3, fused=True),
    "adamw": functools.partial(torch.optim.AdamW, eps=1e-3),
    "adafactor": functools.partial(torch.optim.Adafactor, eps=(1e-3, 1e-3)),
}


def trained(model: str, optimizer: str, device: str, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    torch.manual_seed(0)
    module = MODELS[model]().to(device, dtype)
    stepper = OPTIMIZERS[optimizer](module.parameters())
    tokens = torch.randint(50, (2, 6), device=device)
    for _ in range(2):
        module(tokens, labels=tokens)[0].backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        stepper.step()
        stepper.zero_grad()
    return {name: tensor.cpu() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [("gpt2", "adamw"), ("bert", "adam"), ("llama", "adafactor"), ("llama", "fused_adamw"), ("mixed", "sgd")],
)
@on_sim()
def test_training_matches_the_host_on_any_stream(model: str, optimizer: str) -> None:
    expected = trained(model, optimizer, "cpu")
    assert_close(trained(model, optimizer, SIM), expected)
    with torch.Stream(SIM):
        assert_close(trained(model, optimizer, SIM), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@on_sim()
def test_half_precision_matches_the_host_to_its_rounding(dtype: torch.dtype) -> None:
    tolerance = 2 * torch.finfo(dtype).eps
    assert_close(trained("llama", "sgd", SIM, dtype), trained("llama", "sgd", "cpu", dtype), rtol=0, atol=tolerance)


@on_sim()
def test_autocast_lowers_products_and_keeps_sums_in_fp32() -> None:
    layer = nn.Linear(4, 4, device=SIM)
    with torch.autocast(SIM, torch.bfloat16):
        output = layer(full(1))
        assert (output.dtype, output.sum().dtype, output.exp().dtype) == (torch.bfloat16, torch.float32, torch.float32)
    output.sum().backward()
    assert layer.weight.grad is not None
    assert_close(layer.weight.grad.cpu(), torch.ones(4, 4))


@on_sim()
def test_generation_matches_the_host() -> None:
    torch.manual_seed(0)
    host: Any = MODELS["llama"]().eval()
    prompt = torch.tensor([[3, 4, 5]])
    with torch.inference_mode():
        actual = copy.deepcopy(host).to(SIM).generate(prompt.to(SIM), max_new_tokens=5)
        assert actual.tolist() == host.generate(prompt, max_new_tokens=5).tolist()
