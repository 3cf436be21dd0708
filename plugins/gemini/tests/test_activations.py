"""Saved tensors that are moved or recomputed, and MLPs that run in tiles, under budgets that need them to."""

import collections
import contextlib
from pathlib import Path

import attrs
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import zcore
from support import Evicting, guide, prepared, sgd, spawn_on_sim, spawn_on_strict_sim
from zcore_gemini._activations.strategy import AutoActivations
from zcore_zoo import compare as zoo_compare
from zcore_zoo import conformance, model_zoo, simdevice, spawn

LAYERS, WIDTH, ROWS = 8, 16, 512
HIDDEN = ROWS * WIDTH * 4
UNTOUCHED = LAYERS * 14 * HIDDEN  # a little less than what Block saves: 2 tensors of the width, and 3 of four times it
BUDGET = UNTOUCHED // 2

test_auto_conforms = pytest.mark.sample(2)(conformance("activations", "auto", models="custom_simple_net"))


class Block(nn.Module):
    def __init__(self, middle=nn.GELU, factor=4):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, factor * WIDTH)
        self.middle, self.down = middle(), nn.Linear(factor * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.middle(self.up(self.norm(x))).tanh() * 2)


def net(block=Block, layers=LAYERS):
    torch.manual_seed(0)
    return nn.Sequential(*(block() for _ in range(layers)))


def batch(seed, rows=ROWS, device="cpu"):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed)).to(device)


def train(model, optimizer, device="cpu", ranks=(0,), rows=lambda step, rank: ROWS, around=contextlib.nullcontext):
    torch.manual_seed(1)
    for step in range(2):
        for rank in ranks:
            with around():
                loss = model(batch(10 * step + rank, rows(step, rank), device)).float().square().mean()
            (loss / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {key: value.cpu().clone() for key, value in model.state_dict().items()}, torch.rand(3, device=device).cpu()


def ways(engine):
    return sum(map(collections.Counter, engine.report()["activations"].values()), collections.Counter())


def compare(build=net, device="cpu", around=contextlib.nullcontext, change=lambda model: None, **settings):
    """Returns the bytes that were treated in each way."""
    reference = build().to(device)
    expected = train(reference, sgd(reference), device, around=around)
    del reference
    engine, model, optimizer = prepared(build(), **{"placement": "auto", "device_memory": BUDGET} | settings)
    with engine:
        change(model)
        assert_close(train(model, optimizer, device, around=around), expected)
        return ways(engine)


def test_with_nowhere_to_move_them_they_are_recomputed_and_with_keep_they_are_refused():
    def rank():
        assert compare().keys() == {"recomputed"}
        with pytest.raises(zcore.ZcoreError, match=r'8 of 131.1KB|\d of .*test_activations.py:\d+.*activations="auto"'):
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


class InPlace(nn.Module):
    def forward(self, x):
        x = x * 2
        x[:, ::2] += 1
        return F.silu(x.sin().mul_(3), inplace=True)


class ChangesABuffer(nn.Module):
    """What it saves follows from values that are gone by backward."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(4 * WIDTH))

    def forward(self, x):
        x = x + self.shift
        self.shift += 1
        return x.sin()


class ChangesAWeight(nn.Module):
    """As a codebook does, behind autograd's back."""

    def __init__(self, assigns):
        super().__init__()
        self.shift, self.assigns = nn.Parameter(torch.zeros(4 * WIDTH)), assigns

    def forward(self, x):
        x = x + self.shift
        if self.assigns:
            self.shift.data = self.shift.data + 1
        else:
            self.shift.data.add_(1)
        return x.sin()


class ReadsItsStatistics(nn.BatchNorm1d):
    def forward(self, x):
        return (x + 100 * self.running_mean).sin() + super().forward(x)


class RoundsBehindAutogradsBack(nn.Module):
    def forward(self, x):
        x = x.sigmoid()
        x.data.mul_(8).round_().div_(8)
        return x


class WithItsOwnGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(5)

    def forward(self, x):
        return x * torch.bernoulli(x.detach().sigmoid(), generator=self.generator)


MIDDLES = {
    "dropout": lambda: nn.Dropout(0.3),
    "batch norm": lambda: nn.BatchNorm1d(4 * WIDTH),
    "writes in place": InPlace,
    "a buffer that changes": ChangesABuffer,
    "a weight that is written": lambda: ChangesAWeight(assigns=False),
    "a weight that is assigned": lambda: ChangesAWeight(assigns=True),
    "statistics that are read first": lambda: ReadsItsStatistics(4 * WIDTH),
    "a write through data": RoundsBehindAutogradsBack,
    "a generator": WithItsOwnGenerator,
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_recomputing_draws_the_same_numbers_and_repeats_no_side_effect(middle):
    def rank():
        calls = []

        def build():
            model = net(lambda: Block(MIDDLES[middle]))
            model[1].middle.register_forward_hook(lambda *_: calls.append(1))
            return model

        assert compare(build, device_memory=UNTOUCHED * 3 // 4)["recomputed"]
        assert len(calls) == 2 * 2

    spawn(rank, 1)


def test_recomputing_keeps_to_autocast():
    def rank():
        done = compare(around=lambda: torch.autocast("cpu", torch.bfloat16), device_memory=BUDGET * 3 // 4)
        assert done.keys() == {"recomputed"}

    spawn(rank, 1)


def test_what_a_collective_has_written_to_is_not_recomputed_without_it():
    class Summed(nn.Module):
        def forward(self, x):
            torch.distributed.all_reduce(x.data)
            return x.sin()

    def rank():
        assert compare(lambda: net(lambda: Block(Summed)), device_memory=UNTOUCHED)["recomputed"]

    spawn(rank, 2)


class Native(torch.autograd.Function):
    """It writes through a pointer, as a fused kernel does, so no operator shows that."""

    @staticmethod
    def forward(ctx, x):
        x.detach().numpy()[:] *= 2
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class WithNativeCode(nn.Module):
    def forward(self, x):
        return Native.apply(x).sin()


@pytest.mark.needs("zcore-optim-nvme")
def test_a_block_with_native_code_goes_to_the_disk_and_is_not_recomputed(tmp_path):
    def rank():
        done = compare(lambda: net(lambda: Block(WithNativeCode)), offload={"name": "nvme", "dir": tmp_path})
        assert done.keys() == {"moved to disk"}

    spawn(rank, 1)


class Viewed(nn.Module):
    """It saves one storage three times, by two views."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return torch.cat([x[:, :8] * x[:, 8:], x[:, 8:] * self.scale], dim=1).clamp(-1, 1).detach() + x * self.scale


def test_a_storage_moves_once_from_and_to_pinned_memory_and_the_host_never_waits_for_a_copy():
    def rank():
        layers = 32
        engine, model, optimizer = prepared(net(Viewed, layers), activations="auto", device_memory=16 * HIDDEN)
        x = batch(0, device="sim")
        for _ in range(2):
            before, moved = simdevice.counts(), simdevice.moved()
            model(x).sum().backward()
            after, moved = simdevice.counts(), simdevice.moved() - moved
            optimizer.step()
        assert after.blocking_copies == before.blocking_copies
        assert (layers - 16) * HIDDEN < ways(engine)["moved to host"] <= layers * HIDDEN
        assert moved == 2 * ways(engine)["moved to host"]

    spawn_on_sim(rank, 1)


def test_they_come_back_before_backward_needs_them():
    def rank():
        layers, uploads = 32, []
        _, model, _ = prepared(net(Viewed, layers), activations="auto", device_memory=24 * HIDDEN)
        model[0].register_full_backward_pre_hook(lambda *_: uploads.append(simdevice.moved()))
        loss = model(batch(0, device="sim").requires_grad_()).sum()
        downloads = simdevice.moved()
        loss.backward()
        assert downloads > 0 and uploads == [simdevice.moved()]

    spawn_on_sim(rank, 1)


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
@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
def test_each_precision_gives_what_it_gives_with_room_to_spare(precision):
    def trained(budget):
        engine, model, optimizer = prepared(net(), placement="auto", precision=precision, device_memory=budget)
        with engine:
            return train(model, optimizer, "sim"), bool(ways(engine))

    def rank():
        (expected, touched), (actual, evicted) = trained(None), trained(BUDGET * 2 // 3)
        assert_close(actual, expected, atol=0, rtol=0)
        assert evicted and not touched

    spawn_on_sim(rank, 1)


def test_an_mlp_that_does_not_fit_by_itself_runs_in_tiles():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(WIDTH, 32 * WIDTH), nn.Linear(WIDTH, 32 * WIDTH)
            self.down = nn.Linear(32 * WIDTH, WIDTH)

        def forward(self, x):
            return x + self.down(F.silu(self.gate(x)) * self.up(x))

    def rank():
        done = compare(lambda: net(Gated, 2), device_memory=48 * HIDDEN)
        assert done["tiled"] == 2 * 2 * 32 * HIDDEN

    spawn(rank, 1)


class Checkpointed(Block):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=self.reentrant)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_inputs_that_the_users_own_checkpointing_keeps_are_moved(reentrant):
    def rank():
        Checkpointed.reentrant = reentrant
        done = compare(lambda: net(Checkpointed, 40), "sim", device_memory=56 * HIDDEN)
        assert done["moved to host"]

    spawn_on_sim(rank, 1)


def test_the_users_own_hooks_see_every_saved_tensor_and_what_they_keep_is_evicted():
    def rank():
        seen = []

        def hooks():
            return torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append(x.shape) or -x, lambda x: -x)

        assert compare(device="sim", around=hooks)["moved to host"]
        assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
        assert not compare(device="sim", around=torch.autograd.graph.save_on_cpu)

    spawn_on_sim(rank, 1)


@pytest.mark.slow
def test_what_a_compiled_block_saves_is_moved():
    def compile_blocks(model):
        for block in model:
            block.compile(backend="aot_eager", fullgraph=True)

    def rank():
        assert compare(device="sim", change=compile_blocks)["moved to host"]

    spawn_on_sim(rank, 1)


def test_a_saved_tensor_or_a_weight_that_was_changed_in_place_is_still_caught():
    def rank():
        _, model, optimizer = prepared(net(), placement="auto", device_memory=BUDGET)
        hook = model[0].middle.register_forward_hook(lambda module, args, output: (args[0].add_(1), None)[1])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            model(batch(0)).sum().backward()
        hook.remove()
        loss = model(batch(0)).sum()
        loss.backward(retain_graph=True)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    spawn(rank, 1)


def test_another_optimizers_step_does_not_hide_a_later_write_from_a_pending_backward():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("shift", torch.zeros(4 * WIDTH))

        def forward(self, x):
            return (x + self.shift).sin()

    def gradients(prepare):
        model, other = net(lambda: Block(Shifted)), net(layers=1)
        (model, _), (other, optimizer) = (prepare(each, sgd(each)) for each in (model, other))
        loss = model(batch(0)).square().mean()
        other(batch(1, 4)).sum().backward()
        optimizer.step()
        for block in model:
            block.middle.shift.add_(1)
        loss.backward()
        return [each.grad.clone() for each in model.parameters()]

    def rank():
        expected = gradients(lambda *pair: pair)
        assert_close(gradients(zcore.launch(placement="auto", device_memory=UNTOUCHED * 3 // 4).prepare), expected)

    spawn(rank, 1)


def test_a_graph_that_is_kept_can_be_gone_through_again_and_differentiated_again():
    def gradients(model):
        x = batch(0).requires_grad_()
        loss = model(x).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
        small = x[:32]
        (first,) = torch.autograd.grad(model(small).square().sum(), small, create_graph=True)
        first.square().mean().backward()
        return [each.grad.clone() for each in model.parameters()]

    def rank():
        expected = gradients(net())
        assert_close(gradients(prepared(net(), placement="auto", device_memory=BUDGET)[1]), expected)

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
        _, model, optimizer = prepared(net(), placement="auto", unit_size=0, device_memory=BUDGET)
        moved = []
        for rows in (ROWS, *[16] * 6):
            x, before = batch(0, rows, "sim"), simdevice.moved()
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            moved.append(simdevice.moved() - before)
        assert moved[1] > 0 and moved[-1] == 0

    spawn_on_sim(rank, 1)


class Ruthless(AutoActivations):
    """Evicts all it can after each module, and defers every wide product, so that the zoo's small models test it."""

    defers = True

    def setup(self, memory, stash, watcher):
        watcher = super().setup(memory, stash, watcher)
        self._keeper._smallest = 1
        self._keeper._beats_a_transfer = lambda held: True
        self._deferrer._is_too_large = lambda *_: self._is_exact and self.defers
        self._deferrer.make_if_it_fits = lambda formula: False
        self._deferrer.tiling = lambda *args, tiling=self._deferrer.tiling: attrs.evolve(tiling(*args), rows_at_once=3)
        return watcher

    def run(self, op, args, kwargs):
        self._is_exact = getattr(args and args[0], "itemsize", 0) >= 4  # a half's sum over tiles rounds another way
        return super().run(op, args, kwargs)

    def leave(self, module, output):
        super().leave(module, output)
        self._watcher.make_room(1 << 60, only_activations=True)


def pytest_generate_tests(metafunc):
    if "entry" in metafunc.fixturenames:
        metafunc.parametrize("entry", list(model_zoo))


@pytest.mark.slow
@pytest.mark.sample(6)
def test_the_zoo_trains_as_plain_pytorch_with_everything_recomputed_moved_or_tiled(entry):
    def rank():
        device = "cpu" if "cpu_only" in model_zoo[entry].tags else "sim"
        Ruthless.defers = "moe" not in model_zoo[entry].tags  # a router's logits get a hook after their use
        zoo_compare(entry, activations=Ruthless(), device=device)

    model_zoo[entry].preload()
    spawn_on_sim(rank, 2)


def test_the_guides_strategy_moves_what_is_saved():
    def rank():
        compare(device="sim", placement="device", activations=guide()["MoveEverything"]())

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


def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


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
        engine.activations._keeper._costs.seconds = lambda kind: float(kind != "move")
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
