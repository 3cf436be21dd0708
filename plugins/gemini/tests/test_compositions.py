"""Fitted activations with code that the dispatcher does not show plainly: compiled, nested and custom."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import zcore
from activation_support import (
    BUDGET,
    HIDDEN,
    ROWS,
    UNTOUCHED,
    WIDTH,
    Block,
    compare,
    net,
    peak,
    peak_from_now,
    train,
    ways,
)
from support import prepared, sgd, spawn_on_sim
from zcore_gemini._plan.job import Job
from zcore_gemini._plan.options import options
from zcore_gemini._plan.recording import record
from zcore_gemini._targets import Target, Workload
from zcore_zoo import spawn


def compiled(model, backend):
    for block in model:
        block.compile(backend=backend)
    return model


@pytest.mark.slow
@pytest.mark.needs("zcore-optim-nvme")
def test_inductors_blocks_stay_inside_host_memory_or_are_refused_before_they_would_not(tmp_path):
    """Left to itself, its code allocates without any operator."""

    def trained(layers, **settings):
        engine, model, optimizer = prepared(compiled(net(layers=layers), "inductor"), placement="auto", **settings)
        with engine:
            return train(model, optimizer, rows=lambda step, rank: 64 * ROWS), ways(engine)

    def rank():
        trained(2)  # which compiles
        resident = peak_from_now()
        tight, budget = resident + 64 * 12 * HIDDEN, resident + 64 * UNTOUCHED
        with pytest.raises(zcore.ZcoreError, match=r"too small: 0 needs.* next tensor is from .*activation_support.py"):
            trained(2, host_memory=tight)
        assert peak() <= tight
        actual, done = trained(24, host_memory=budget, offload={"name": "nvme", "dir": str(tmp_path)})
        assert done["moved to disk"]
        with pytest.raises(zcore.ZcoreError, match=r"host_memory=.* is too small"):
            trained(24, host_memory=budget)
        assert peak() <= budget
        reference = net(layers=24)
        assert_close(actual, train(reference, sgd(reference), rows=lambda step, rank: 64 * ROWS))

    spawn(rank, 1)


@pytest.mark.slow
def test_a_model_that_is_compiled_whole_is_fitted_too():
    def rank():
        reference, model = net(layers=12).to("sim"), net(layers=12)
        expected = train(reference, sgd(reference), "sim")
        model.compile(backend="aot_eager")
        _, model, optimizer = prepared(model, placement="auto", device_memory=BUDGET * 3 // 5)
        assert_close(train(model, optimizer, "sim"), expected)

    spawn_on_sim(rank, 1)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torchs_encoder_may_evaluate_on_nested_tensors(mode):
    def rank():
        plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True), 2).eval()
        x, padding = torch.randn(32, 64, 64), torch.arange(64) >= torch.randint(30, 64, (32, 1))
        _, model, _ = prepared(copy.deepcopy(plain), placement="auto", device_memory="20MB")
        with mode():
            actual, expected = (each(x, src_key_padding_mask=padding)[~padding] for each in (model, plain))
        assert_close(actual, expected)

    spawn(rank, 1)


@pytest.mark.parametrize("placement", ["host", "auto"])
@pytest.mark.parametrize("inside", ["prepare", "step", "close"])
def test_dispatch_modes_work_after_a_call_under_inference_mode(placement, inside):
    """Leaving that mode restores the thread's dispatch keys, whatever modes the engine has entered or left."""

    def flops(work):
        with FlopCounterMode(display=False) as counter:
            work()
        return counter.get_total_flops()

    def rank():
        def call(name, function, *args):
            with torch.inference_mode() if name == inside else contextlib.nullcontext():
                return function(*args)

        engine, model, x = zcore.launch(placement=placement), nn.Linear(4, 4, bias=False), torch.ones(4, 4)
        nn.init.zeros_(model.weight)
        model, optimizer = call("prepare", engine.prepare, model, torch.optim.SGD(model.parameters(), lr=1))
        for _ in range(2):
            assert flops(lambda: model(x).sum().backward()) == 2 * 2 * 4**3
            call("step", optimizer.step)
            optimizer.zero_grad()
        assert model.weight.tolist() == [[-8] * 4] * 4
        call("close", engine.close)
        assert flops(lambda: x @ x) == 2 * 4**3

    spawn(rank, 1)


class Jagged(nn.Module):
    def forward(self, x):
        return torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 100, ROWS])).sin().values()


@pytest.mark.slow
def test_a_nested_view_of_a_deferred_product_gets_its_values():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(Block(), nn.Linear(WIDTH, 64 * WIDTH), Jagged())

    spawn(lambda: compare(build, device_memory=7 * 64 * HIDDEN), 1)  # too little for a loss's eight copies


class Routed(nn.Module):
    def __init__(self):
        from zcore_moe_ep import MoE

        super().__init__()
        self.norm, self.experts = nn.LayerNorm(WIDTH), MoE(WIDTH, 4 * WIDTH, 4, top_k=2)

    def forward(self, x):
        return x + self.experts(self.norm(x))


@pytest.mark.needs("zcore-moe-ep", "zcore-shard-bucket")
def test_blocks_of_experts_are_recomputed_in_about_the_memory_that_is_planned():
    job = Job(device="cpu", capacities={"host": BUDGET}, process_memory=0, ranks=2, expert_size=2, optimizer="momentum")
    recording = record(Target("model", lambda: Workload(net(Routed), torch.ones(ROWS, WIDTH), torch.sum)), job)
    least = options(recording, job, stages=[3])[-1].peak["host"]

    def rank(rank, share):
        reference = net(Routed)
        expected, _ = train(reference, sgd(reference), ranks=(0, 1))
        budget = int(share * least)
        engine, model, optimizer = prepared(net(Routed), placement="auto", topology="expert", device_memory=budget)
        assert_close(train(model, optimizer, ranks=[rank])[0], expected)
        assert ways(engine)["recomputed"]

    spawn(lambda index: rank(index, 1.1), 2)
    with pytest.raises(zcore.ZcoreError, match="nothing left to evict"):
        spawn(lambda index: rank(index, 0.9), 2)
