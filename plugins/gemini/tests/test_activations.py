"""`activations="auto"` keeps to a budget, does no more than that needs, and composes with the other settings."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import zcore
from activation_support import (
    BUDGET,
    HIDDEN,
    ROWS,
    UNTOUCHED,
    WIDTH,
    Gated,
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


def test_an_mlp_that_does_not_fit_by_itself_runs_in_tiles():
    def rank():
        done = compare(lambda: net(Gated, 2), device_memory=48 * HIDDEN)
        assert done["tiled"] == 2 * 2 * 32 * HIDDEN

    spawn(rank, 1)


@pytest.mark.parametrize(("device", "copies"), [("cpu", 2.5), pytest.param("sim", 3.2, marks=pytest.mark.slow)])
def test_an_mlp_with_dropout_runs_in_tiles_with_the_same_random_numbers(device, copies):
    """An accelerator has a fused kernel for it."""

    def block():
        return nn.Sequential(nn.Linear(WIDTH, 32 * WIDTH), nn.GELU(), nn.Dropout(0.2), nn.Linear(32 * WIDTH, WIDTH))

    def rank():
        done = compare(lambda: net(block, 3), device, device_memory=int(copies * 32 * HIDDEN))
        assert done["tiled"] == 3 * 32 * HIDDEN

    (spawn_on_sim if device == "sim" else spawn)(rank, 1)


@pytest.mark.parametrize("copies", [7, 8, 9, 10, 11])
def test_more_memory_is_never_too_little_for_an_mlp_whose_activation_is_a_formula(copies):
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))

    spawn(lambda: compare(lambda: net(lambda: Gated(gelu), 2), device_memory=copies * 32 * HIDDEN), 1)


@pytest.mark.parametrize("read", [lambda wide: wide[-1].tolist(), lambda wide: wide.std()])
def test_an_mlp_is_tiled_again_after_a_hook_has_read_its_wide_tensor(read):
    def hook(module, args):
        read(args[0].detach())

    def rank():
        engine, model, optimizer = prepared(net(Gated, 4), placement="auto", device_memory=160 * HIDDEN)
        with model[3].down.register_forward_pre_hook(hook):
            model(batch(0))
        train(model, optimizer)
        assert ways(engine)["tiled"] == 4 * 2 * 32 * HIDDEN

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
