"""The three placements on the simulated device, whose capacity is enforced and whose traffic is counted."""

import gc

import numpy
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import zcore
from support import prepared, sgd, spawn_on_sim, stack, train
from zcore_zoo import compare, conformance, live_bytes, model_zoo, simdevice, spawn

LAYERS, WIDTH = 16, 64
LAYER = (WIDTH + 1) * WIDTH * 4
MODEL = LAYERS * LAYER

test_auto_conforms = pytest.mark.sample(2)(conformance("placement", "auto", models="custom_simple_net", device="sim"))
test_host_conforms = pytest.mark.sample(2)(conformance("placement", "host", models="nested_model", device="sim"))
test_static_conforms = pytest.mark.sample(2)(
    conformance("placement", {"name": "static", "weights": 0.5, "gathered": 0.5}, models="simple_net")
)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def job(optimizer=adam, **settings):
    return prepared(stack(LAYERS, WIDTH), optimizer, **{"unit_size": 0, "placement": "auto"} | settings)


def step(model, optimizer, rows=2):
    device = next(model.parameters()).device
    model(torch.linspace(-1, 1, rows * WIDTH).view(rows, WIDTH).to(device)).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def traffic(action):
    before = simdevice.moved()
    action()
    return simdevice.moved() - before


def steady_traffic(**settings):
    engine, model, optimizer = job(**settings)
    with engine:
        train(model, optimizer, steps=2, width=WIDTH)
        return traffic(lambda: train(model, optimizer, width=WIDTH))


@pytest.mark.slow
def test_gpt2_whose_state_is_ten_times_the_device_trains_to_the_plain_result():
    import transformers

    def build():
        torch.manual_seed(0)
        sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 64, "n_layer": 24, "n_head": 2, "use_cache": False}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))

    def losses(model, optimizer):
        for seed in range(3):
            torch.manual_seed(seed)
            tokens = torch.randint(64, (1, 4)).to(model.device)
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    def rank():
        reference = build().to("sim")
        expected, weights = list(losses(reference, adam(reference))), reference.cpu().state_dict()
        capacity = sum(parameter.nbytes for parameter in reference.parameters()) * 4 // 10
        simdevice.set_capacity(capacity)
        _, model, optimizer = prepared(build(), adam, placement="auto")
        assert list(losses(model, optimizer)) == pytest.approx(expected, rel=1e-5)
        assert_close(model.state_dict(), weights)

    model_zoo["gpt2"].preload()
    spawn_on_sim(rank, 1)


@pytest.mark.slow(keep=1)
@pytest.mark.sample(2)
@pytest.mark.parametrize(("stage", "precision"), [(3, "fp32"), (3, "bf16"), (2, "fp32"), (1, "bf16")])
def test_auto_moves_nothing_with_ample_memory_and_less_than_host_with_half(stage, precision):
    def rank():
        low = MODEL if precision == "fp32" else MODEL // 2
        shards, whole = 4 * MODEL // 2, low * {3: 0, 2: 1, 1: 2}[stage]
        loads = 2 * low / 2 if stage == 3 else MODEL / 2  # for two passes; or for the update and back
        on_host = steady_traffic(stage=stage, precision=precision, placement="host")
        assert on_host == pytest.approx(
            MODEL / 2 + (loads if stage == 3 or precision == "fp32" else MODEL / 2), rel=0.5
        )
        assert steady_traffic(stage=stage, precision=precision) == 0
        assert (
            0
            < steady_traffic(stage=stage, precision=precision, device_memory=whole + shards // 2 + 8 * LAYER)
            < on_host
        )

    spawn_on_sim(rank, 2)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("placement", "share"),
    [
        ("host", 0),
        ("static", 1 / 2),
        ({"name": "static", "weights": 0.5, "optimizer": 0.25}, (0.5 + 3 * 0.25) / 2),
        ({"name": "static", "weights": 1, "gradients": 0.5, "gathered": 0.25}, (1 + 0.5 + 0.25) / 2),
        ("auto", 1 + 3 / 2),
    ],
    ids=str,
)
def test_the_stated_share_stays_on_the_device(placement, share):
    def rank():
        _, model, optimizer = job(placement=placement)
        step(model, optimizer)
        model(torch.ones(WIDTH, device="sim")).sum().backward()
        optimizer.step()
        assert simdevice.used() == share * MODEL

    spawn_on_sim(rank, 2)


def test_transfers_run_ahead_on_their_own_stream_from_pinned_buffers_of_exact_size():
    def rank():
        _, model, optimizer = job(placement="host")
        step(model, optimizer)
        copies, entered = [], []
        original = torch.Tensor.copy_

        def copy_(to, source, non_blocking=False):
            if to.device.type != source.device.type:
                host = to if to.is_cpu else source
                aside = torch.accelerator.current_stream().stream_id != 0
                copies.append((non_blocking, aside, host.is_pinned(), host.untyped_storage().nbytes() == host.nbytes))
            return original(to, source, non_blocking)

        torch.Tensor.copy_ = copy_
        model[5].register_forward_hook(lambda *_: entered.append(len(copies)))
        model(torch.ones(WIDTH, device="sim")).sum().backward()
        assert entered == [2 * (6 + 1)]  # the weight and bias of each layer so far, and of the next
        assert set(copies) == {(True, True, True, True)} and len(copies) > 4 * LAYERS

    spawn_on_sim(rank, 2)


@pytest.mark.sample(1)
@pytest.mark.parametrize("told", [True, False], ids=["a budget", "a device that runs out"])
@pytest.mark.needs("zcore-shard-bucket")
def test_a_larger_batch_on_one_rank_makes_room_and_changes_nothing(told):
    def rank():
        reference, limit = stack(LAYERS, WIDTH), 3 * MODEL
        _, model, optimizer = job(device_memory=limit if told else None, sharding="bucket")
        simdevice.set_capacity(None if told else limit)
        own, moved = adam(reference), []
        for rows in ([2, 2], [2, 2], [2, 100], [2, 100], [2, 100]):
            moved.append(traffic(lambda: step(model, optimizer, rows[torch.distributed.get_rank()])))  # noqa: B023
            sum(reference(torch.linspace(-1, 1, n * WIDTH).view(n, WIDTH)).square().mean() / 2 for n in rows).backward()
            own.step()
            own.zero_grad()
        assert simdevice.peak() <= limit and moved[1] < moved[4]
        assert_close(model.state_dict(), reference.state_dict())

    spawn_on_sim(rank, 2)


def test_an_operator_that_is_run_again_draws_and_counts_once():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(
            *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout()) for _ in range(8))
        )

    def trained(model, optimizer):
        torch.manual_seed(1)
        for rows in (2, 2, 40):
            step(model, optimizer, rows)
        return model.state_dict()

    def rank():
        reference = build().to("sim")
        expected = {key: value.cpu() for key, value in trained(reference, sgd(reference)).items()}
        del reference
        _, model, optimizer = prepared(build(), unit_size=0, placement="auto", device_memory=26 * LAYER)
        assert_close(trained(model, optimizer), expected)

    spawn_on_sim(rank, 1)


class Chosen(nn.Sequential):
    def forward(self, x, layers):
        for index in layers:
            x = self[index](x)
        return x


def test_the_unit_that_is_needed_furthest_ahead_is_evicted_first():
    def rank():
        _, model, optimizer = prepared(
            Chosen(*stack(LAYERS, WIDTH).requires_grad_(False)), unit_size=0, placement="auto"
        )
        x, order = torch.ones(WIDTH, device="sim", requires_grad=True), [*range(8, LAYERS), *range(8)]
        for _ in range(2):
            model(x, order).sum().backward()
            optimizer.step()
        loss = model(x, order).sum()
        simdevice.set_capacity(simdevice.used())
        ballast = torch.empty(3 * LAYER - 1, dtype=torch.uint8, device="sim")
        simdevice.set_capacity(None)
        del ballast, loss
        with torch.no_grad():
            assert [index for index in range(LAYERS) if traffic(lambda: model[index](x))] == [8, 9, 10]  # noqa: B023

    spawn_on_sim(rank, 1)


def test_a_new_route_gets_the_device():
    def rank():
        model = Chosen(*stack(LAYERS, WIDTH))
        _, model, optimizer = prepared(model, adam, unit_size=0, placement="auto", device_memory=36 * LAYER)

        def take(layers):
            model(torch.ones(WIDTH, device="sim"), layers).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        for layers in (range(4), range(12, 16), range(4, 8)):
            assert [traffic(lambda: take(layers)) for _ in range(4)][-1] == 0  # noqa: B023

    spawn_on_sim(rank, 1)


def pytest_generate_tests(metafunc):
    if "entry" in metafunc.fixturenames:
        everything = [name for name, entry in model_zoo.items() if "cpu_only" not in entry.tags]
        some = ["gpt2_checkpointed", "accumulate_and_clip", "order_differs_by_rank", "adafactor"]
        metafunc.parametrize("entry", everything if metafunc.config.getoption("--zcore-all") else some)


@pytest.mark.slow
@pytest.mark.sample(2)
def test_whatever_fits_under_host_fits_under_auto(entry):
    def highest():
        """Collectors reset the device's peak, so it is read before they do."""
        peaks, reset = [0], torch.accelerator.reset_peak_memory_stats
        torch.accelerator.reset_peak_memory_stats = lambda *_: (peaks.append(simdevice.peak()), reset())
        compare(entry, device="sim", placement="host", unit_size=0)
        return max([*peaks[2:], simdevice.peak()])

    def rank():
        gc.disable()  # so that garbage is the same in both runs
        budget = highest()
        gc.collect()
        compare(entry, device="sim", placement="auto", unit_size=0, device_memory=budget)

    model_zoo[entry].preload()
    spawn_on_sim(rank, 2)


def test_a_budget_below_one_unit_is_refused_at_prepare_and_the_model_is_left_whole():
    def rank():
        model = stack(LAYERS, WIDTH)
        wanted = (
            r"device_memory=20KB is too small: .* at least 33.28KB \(0.0 while it is whole, with its gradient 33.28KB"
        )
        with pytest.raises(zcore.ZcoreError, match=wanted):
            prepared(model, unit_size=0, placement="auto", device_memory="20KB")
        with pytest.raises(zcore.ZcoreError, match=r"host_memory=10MB is too small: .* the process holds \d+"):
            prepared(model, placement="host", host_memory="10MB")
        assert all(type(parameter) is nn.Parameter for parameter in model.parameters())

    spawn_on_sim(rank, 2)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(("device", "placement"), [("sim", "auto"), ("sim", "host"), ("cpu", "auto")])
def test_activations_beyond_the_budget_are_refused_and_a_smaller_batch_then_trains(device, placement):
    def rank():
        reference = stack(LAYERS, WIDTH)
        _, model, optimizer = job(sgd, placement=placement, activations="keep", device_memory=4 * MODEL)
        with pytest.raises(zcore.ZcoreError, match=r"device_memory=1.065MB is too small: \d+ needs at least .*activ"):
            step(model, optimizer, rows=500)
        for each in (reference, sgd(reference)), (model, optimizer):
            train(*each, steps=2, width=WIDTH)
        assert_close(model.state_dict(), reference.state_dict())

    (spawn_on_sim if device == "sim" else spawn)(rank, 2)


@pytest.mark.slow
def test_on_the_cpu_weights_stay_gathered_as_far_as_the_budget_goes():
    def held(budget, rows=(2, 2, 2)):
        before, (engine, model, optimizer) = live_bytes(), job(device_memory=budget)
        with engine:
            for count in rows:
                step(model, optimizer, count)
            return (live_bytes() - before) / MODEL

    def rank():
        shards = 4 / 2  # with the last step's gradients, which the other rank may still read
        assert held(None) == pytest.approx(shards + 1 / 2, abs=0.01)
        assert shards + 0.05 < held(int(3.25 * MODEL)) < shards + 0.45
        assert held(int(3.75 * MODEL), rows=(2, 2, 91, 91)) < shards + 0.45

    spawn(rank, 2)


class Block(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))


def test_the_guard_lies_beneath_the_users_modes_and_compiled_blocks_and_leaves_with_the_engine():
    def rank():
        reference, model = stack(), nn.Sequential(*(Block(*layers) for layers in stack()))
        engine, model, optimizer = prepared(model, placement="auto")
        counter = torch._dynamo.testing.CompileCounter()
        with FlopCounterMode(display=False) as flops:
            train(model, optimizer)
        assert flops.get_total_flops() == 2 * 2 * 8 * 8 * (3 * 4 - 1)
        for block in model:
            block.compile(backend=counter, fullgraph=True)
        train(model, optimizer, steps=2)
        train(reference, sgd(reference), steps=3)
        assert_close(model.state_dict(), reference.state_dict())
        assert counter.frame_count == 2 and torch._C._len_torch_dispatch_stack() == 1
        engine.close()
        assert torch._C._len_torch_dispatch_stack() == 0
        train(*prepared(placement={"name": "auto", "guard": False})[1:])
        assert torch._C._len_torch_dispatch_stack() == 0

    import torch._dynamo.testing

    spawn(rank, 2)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"name": "static", "weights": 50}, "weights=50 is not valid. Give a number from 0 to 1"),
        ({"name": "static", "optimiser": 1}, 'Did you mean "optimizer"'),
        ({"name": "auto", "guard": "no"}, "guard='no' is not valid"),
    ],
)
def test_bad_options_are_named(table, message):
    with pytest.raises(zcore.ZcoreError, match=message):
        zcore.launch(placement=table)


@pytest.mark.parametrize("stage", [2, 3])
def test_on_the_cpu_a_later_batch_that_is_too_large_is_refused(stage):
    def rank():
        _, model, optimizer = job(stage=stage, device_memory=8 * MODEL)
        train(model, optimizer, steps=2, width=WIDTH)
        with pytest.raises(zcore.ZcoreError, match=r"device_memory=.* is too small"):
            step(model, optimizer, rows=2000)

    spawn(rank, 1)


def test_a_mapped_data_set_is_not_counted(tmp_path):
    def rank():
        _, model, optimizer = job(device_memory=8 * MODEL)
        data = torch.from_numpy(numpy.memmap(tmp_path / "data", "float32", "w+", shape=(10**5, WIDTH)))
        model(data[:2]).sum().backward()
        optimizer.step()
        return len(optimizer.state)

    assert spawn(rank, 1) == [2 * LAYERS]


def test_an_evaluation_before_training_leaves_the_first_step_to_be_measured():
    def rank():
        engine, model, optimizer = job()
        with torch.no_grad():
            for _ in range(40):
                model(torch.ones(WIDTH))
        step(model, optimizer)
        return sum(period.backward for period in engine.placement.stats.periods)

    assert spawn(rank, 1) == [LAYERS]


def test_a_per_tensor_optimizers_state_is_evicted_too():
    def muon(model):
        return torch.optim.Muon([layer[0].weight for layer in model])

    def rank():
        results = []
        for placement in ("host", "auto"):
            engine, model, optimizer = job(muon, placement=placement, device_memory=5 * MODEL)
            for rows in (2, 2, 2, 240):
                step(model, optimizer, rows)
            results.append(model.state_dict())
            engine.close()
        assert_close(*results)

    spawn_on_sim(rank, 1)


def test_an_optimizer_that_comes_after_its_model_is_counted_before_any_step():
    class Sizes(zcore.Observer):
        def placed(self, units, placements, budget):
            self.states = sum(unit.states for unit in units)

    def rank():
        engine, model = zcore.launch(placement="auto", observers=[sizes := Sizes()]), stack(LAYERS, WIDTH)
        engine.prepare(model)
        assert sizes.states == 0
        engine.prepare(model, adam(model))
        assert sizes.states == 2 * MODEL

    spawn(rank, 1)


def test_with_room_to_spare_the_guard_rests_and_a_larger_batch_wakes_it():
    def rank():
        _, model, optimizer = job(device_memory=16 * MODEL)
        plain = stack(LAYERS, WIDTH)
        plain_optimizer, guarded = adam(plain), []
        model[0].register_forward_hook(lambda *_: guarded.append(torch._C._len_torch_dispatch_stack() > 0))
        for rows in (2, 2, 2, 2, 1024, 2):  # the activations of 1,024 rows are as large as the device
            step(model, optimizer, rows)
            step(plain, plain_optimizer, rows)
        assert guarded[0] and not guarded[3] and guarded[4]
        assert_close(model.state_dict(), plain.state_dict())

    spawn_on_sim(rank, 1)


def test_a_weight_that_comes_by_the_served_path_gets_room_on_a_full_device():
    def rank():
        _, model, optimizer = job(device_memory=2 * MODEL)
        step(model, optimizer)
        filler = torch.empty(2 * MODEL - simdevice.used() - WIDTH, dtype=torch.uint8, device="sim")
        with torch.no_grad():
            found = model[4][0].bias.max().item()
        del filler
        reference = stack(LAYERS, WIDTH)
        step(reference, adam(reference))
        assert found == pytest.approx(reference[4][0].bias.max().item())

    spawn_on_sim(rank, 2)
