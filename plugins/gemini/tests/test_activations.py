"""`activations="auto"` keeps to a budget, does no more than that needs, and composes with the other settings."""

import gc
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import zcore
from activation_support import (
    BUDGET,
    ROWS,
    UNTOUCHED,
    batch,
    compare,
    loose_layers,
    net,
    peak,
    train,
    ways,
)
from support import Evicting, prepared, sgd, spawn_on_sim, spawn_on_strict_sim
from zcore_zoo import simdevice, spawn


def test_with_nowhere_to_move_them_they_are_recomputed_and_with_keep_they_are_refused():
    def rank():
        assert compare().keys() == {"recomputed"}
        with pytest.raises(zcore.ZcoreError, match=r'\d of .*activation_support.py:\d+.*activations="auto"'):
            compare(activations="keep")

    spawn(rank, 1)


def test_only_as_much_is_done_as_the_budget_needs():
    def rank():
        done = [compare(device_memory=int(share * UNTOUCHED)).total() / UNTOUCHED for share in (0.4, 0.8, 2)]
        assert done[0] - done[1] == pytest.approx(0.4, abs=0.1)
        assert done[2] == 0

    spawn(rank, 1)


def test_a_job_that_fits_is_left_alone_until_a_longer_batch_comes():
    def steps(model, optimizer):
        for rows in (64, 64, 64, 32, ROWS, 64, 64):
            model(batch(rows, rows)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            yield

    def rank():
        reference, followed = net(), []
        list(steps(reference, sgd(reference)))
        engine, model, optimizer = prepared(net(), placement="auto", device_memory=BUDGET)
        model[0].register_forward_hook(lambda *_: followed.append(torch._C._len_torch_dispatch_stack() > 1))
        assert [bool(ways(engine)) for _ in steps(model, optimizer)] == [False] * 4 + [True, False, False]
        assert followed[2:] == [False, False, True, True, False]
        assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 1)


@pytest.mark.slow(keep=2)
@pytest.mark.needs("zcore-shard-bucket")
@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 3},
        {"stage": 1, "placement": "device", "activations": "auto"},
        {"stage": 2, "offload": "host"},
        {"stage": 3, "unit_size": 0, "placement": "host", "activations": "auto"},
        {"stage": 3, "placement": {"name": "auto", "guard": False}},
    ],
    ids=str,
)
def test_ranks_whose_batches_differ_evict_differently_and_train_as_plain_pytorch(settings):
    def rows(step, rank):
        return ROWS if step == rank else 16

    def rank(rank):
        reference = net()
        expected, _ = train(reference, sgd(reference), ranks=(0, 1), rows=rows)
        simdevice.set_capacity(BUDGET)
        engine, model, optimizer = prepared(net(), **{"placement": "auto"} | settings)
        assert_close(train(model, optimizer, "sim", [rank], rows)[0], expected)
        assert bool(ways(engine)) == (rank == 1)

    spawn_on_strict_sim(rank, 2)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed", "fp16"])
def test_each_precision_gives_what_it_gives_with_room_to_spare(precision):
    def trained(budget):
        engine, model, optimizer = prepared(net(), placement="auto", precision=precision, device_memory=budget)
        with engine:
            return train(model, optimizer, "sim", backward=engine.backward), bool(ways(engine))

    def rank():
        (expected, touched), (actual, evicted) = trained(None), trained(BUDGET * 2 // 3)
        assert_close(actual, expected, atol=0, rtol=0)
        assert evicted and not touched

    spawn_on_sim(rank, 1)


def test_a_model_is_freed_once_its_engine_has_closed():
    def job():
        with zcore.launch(placement="auto") as engine:
            train(*engine.prepare(model := net(), sgd(model)))
        return weakref.ref(model)

    def rank():
        model = job()
        gc.collect()
        assert model() is None

    spawn(rank, 1)


def test_it_works_beside_another_plugins_watcher():
    class Counting(zcore.Watcher):
        intercepts, operators = True, 0

        def run(self, op, args, kwargs):
            self.operators += 1
            return op(*args, **kwargs)

        def before_step(self):
            return False

        def reserved(self):
            return {}

    class Watched(Evicting):
        def watch(self, memory):
            return watcher

    def rank():
        assert compare(placement=Watched(), activations="auto")["recomputed"] and watcher.operators

    watcher = Counting()
    spawn(rank, 1)


@pytest.mark.slow
def test_weights_that_a_long_batch_pushed_off_the_device_return_when_batches_stay_short():
    def rank():
        _, model, optimizer = prepared(loose_layers(), placement="auto", unit_size=0, device_memory=BUDGET // 2)
        moved = []
        for rows in (ROWS, *[16] * 6):
            x, before = batch(0, rows, "sim"), simdevice.moved()
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            moved.append(simdevice.moved() - before)
        assert moved[1] > 0 and moved[-1] == 0

    spawn_on_sim(rank, 1)


@pytest.mark.slow
def test_lora_under_a_budget_gives_the_plain_result():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

    def trained(**settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 112, "num_hidden_layers": 6, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000, use_cache=False, **sizes))
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1))
        optimizer = sgd(model)
        engine = zcore.launch(**settings) if settings else None
        if engine is not None:
            engine.prepare(model, optimizer)
        for _ in range(2):
            tokens = torch.randint(2000, (8, 64))
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), engine and ways(engine).keys()

    def rank():
        expected, _ = trained()
        actual, done = trained(placement="auto", device_memory="6MB")
        assert_close(actual, expected)
        assert done == {"recomputed", "tiled"}

    spawn(rank, 1)


def resident_after_a_first_job(device):
    """What a first step imports is no part of a test."""
    with zcore.launch(placement="auto") as engine:
        train(*engine.prepare(model := net(), sgd(model)), device)
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


@pytest.mark.slow
def test_what_the_host_has_no_room_for_is_recomputed():
    def rank():
        rows, device = 64 * ROWS, 64 * BUDGET
        # The simulated device's own memory is in this process too.
        budget = resident_after_a_first_job("sim") + device + 64 * UNTOUCHED // 4
        engine, model, optimizer = prepared(net(), placement="auto", device_memory=device, host_memory=budget)
        engine.activations._keeper._costs.seconds = lambda kind: float(kind[0] != "move")
        train(model, optimizer, "sim", rows=lambda step, rank: rows)
        assert ways(engine)["recomputed"] and 0 < ways(engine)["moved to host"] < 64 * UNTOUCHED // 2

    spawn_on_sim(rank, 1)


@pytest.mark.slow
def test_a_process_stays_inside_host_memory_and_is_refused_before_it_would_not():
    def rank():
        rows, budget = 64 * ROWS, resident_after_a_first_job("cpu") + 64 * UNTOUCHED // 2
        engine, model, optimizer = prepared(net(), placement="auto", host_memory=budget)
        train(model, optimizer, rows=lambda step, rank: rows)
        assert ways(engine)["recomputed"]
        with pytest.raises(zcore.ZcoreError, match=r"host_memory=.* is too small"):
            torch.ones(64 * UNTOUCHED, dtype=torch.uint8)
        assert peak() <= budget

    spawn(rank, 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_kernels_of_torchs_attention_layers_stay_inside_host_memory():
    """In evaluation they make all scores at once, which here take 268 MB."""

    def results(model, teacher, samples):
        x = torch.randn(64, 512, 16, generator=torch.Generator().manual_seed(0))[samples]
        padding = (torch.arange(512) > 400 + torch.arange(64)[:, None])[samples]
        with torch.no_grad():
            return model(x), model(x, src_key_padding_mask=padding), teacher(x), *model.self_attn(x, x, x)

    def rank():
        model, teacher = (nn.TransformerEncoderLayer(16, 4, 32, batch_first=True).eval() for _ in range(2))
        expected = results(model, teacher, slice(-2, None))
        budget = resident_after_a_first_job("cpu") + 200_000_000
        prepared(model, placement="auto", host_memory=budget)
        assert_close([each[-2:] for each in results(model, teacher, slice(None))], expected)
        with torch.no_grad(), pytest.raises(zcore.ZcoreError, match=r"host_memory=.* is too small"):
            model(torch.nested.nested_tensor(list(torch.ones(64, 512, 16))))
        assert peak() <= budget

    spawn(rank, 1)


def test_a_refusal_does_not_name_a_buffer_that_was_only_written_to():
    def rank():
        buffer = torch.empty(1 << 22)
        _, model, _ = prepared(placement="auto", device_memory="1MB")
        buffer[:4096].zero_()
        with pytest.raises(zcore.ZcoreError, match=r"alive: 524.3KB, float32 \[16384, 8\]"):
            model(torch.ones(16384, 8))

    spawn(rank, 1)
