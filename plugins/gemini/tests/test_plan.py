"""The plan agrees with the real engine, and with arithmetic."""

import functools
import runpy

import attrs
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zcore
from support import ROOT
from zcore_gemini._plan.job import PROCESS, UNLIMITED, Job
from zcore_gemini._plan.options import best, options
from zcore_gemini._plan.recording import record
from zcore_gemini._targets import Target, Workload, find
from zcore_zoo import model_zoo

WIDTH, LAYERS = 1024, 8
WEIGHTS = LAYERS * WIDTH * WIDTH
JOB = Job(device="cuda", capacities={"device": UNLIMITED, "host": UNLIMITED}, ranks=4)


def layers():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    return Workload(model, torch.ones(1, WIDTH), torch.sum)


def plan(make=layers, **changes):
    job = attrs.evolve(JOB, **changes)
    return {(option.stage, option.placement): option for option in options(record(Target("model", make), job), job)}


@pytest.mark.slow
def test_the_peak_and_traffic_are_within_a_tenth_of_the_engines(request):
    pytest.importorskip("transformers")
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "planner.py"))
    row = benchmark["Row"]
    few = [row("GPT-2", "fp32", False, 1), row("BERT", "bf16", True, 2), row("Llama", "fp32", True, 3, "host")]
    few += [row("Llama", "bf16-mixed", True, 2, "host"), row("Llama", "fp32", False, 3, "auto", 6_000_000)]
    few += [row("BERT", "fp32", False, 3, sequence=512)]  # most of it is attention's dropout
    few += [row("Llama", "fp32", False, 3, "auto", 30_000_000, sequence=256)]  # a block saves a quarter of that
    few += [row("Llama", "fp32", True, 3, "auto", 10_000_000)]  # its logits fit, and its blocks are used three times
    for each in benchmark["rows"]() if request.config.getoption("--zcore-all") else few:
        (peak, moved), (real_peak, real_moved) = benchmark["planned"](each), benchmark["measured"](each)
        assert peak == pytest.approx(real_peak, rel=0.1), each
        is_chosen_by_timing = each.placement == "auto" and not each.checkpointing
        # A router's counts, which the host reads, are a few kilobytes that no plan has.
        assert is_chosen_by_timing or moved == pytest.approx(real_moved, rel=0.1, abs=10_000), each


def test_a_layer_that_is_kept_in_fp32_is_planned_so():
    holds, layer = plan(precision="bf16", keep_fp32=["3"])[3, "host"].holds["host"], WIDTH * WIDTH // 4
    assert holds["weights"] == layer * (2 * (LAYERS - 1) + 4)
    assert holds["optimizer state"] == layer * (12 * (LAYERS - 1) + 8)  # it needs no master


@pytest.mark.parametrize(("device", "itemsize"), [("cuda", 4), ("sim", 4), ("cpu", 2)])
def test_a_power_under_autocast_saves_fp32_on_a_device(device, itemsize):
    class Cubing(nn.Linear):
        def forward(self, x):
            return (super().forward(x) ** 3).sum()

    def make():
        return Workload(Cubing(1, WIDTH, bias=False), torch.ones(WIDTH, 1), torch.sum)

    recording = record(Target("model", make), attrs.evolve(JOB, device=device, precision="bf16-mixed"))
    assert recording.forward[-1].live == pytest.approx(WIDTH * WIDTH * itemsize, rel=0.01)


@pytest.mark.parametrize(("precision", "size"), [("fp32", 4), ("bf16", 2), ("bf16-mixed", 2)])
@pytest.mark.parametrize("count", [1, 5])
def test_traffic_between_ranks(precision, size, count):
    found = plan(precision=precision, micro_batches=count)
    gather, reduce = WEIGHTS * size * 3 // 4, WEIGHTS * 4 * 3 // 4
    assert found[1, "device"].between_ranks == found[3, "auto"].between_ranks == gather + reduce
    assert found[2, "device"].between_ranks == gather + count * reduce
    # Backward finds the last two layers still there, and the input needs no gradient through the first.
    assert found[3, "device"].between_ranks == count * (gather + gather * (LAYERS - 3) // LAYERS + reduce)


@pytest.mark.parametrize(("optimizer", "states"), [("adamw", 2), ("momentum", 1), ("sgd", 0)])
def test_the_host_holds_the_shards_and_the_process(optimizer, states):
    option = plan(precision="bf16", optimizer=optimizer)[3, "host"]
    shard = WEIGHTS // 4
    expected = {"weights": 2 * shard, "gradients": 4 * shard, "optimizer state": 4 * shard * (1 + states)}
    assert option.holds["host"].items() >= (expected | {"the process itself": PROCESS}).items()
    assert option.holds["device"].keys().isdisjoint(expected)


def test_the_process_may_be_given_another_size():
    assert plan(process_memory=2 * 10**9)[3, "device"].peak["host"] == 2 * 10**9


def test_on_the_cpu_there_is_one_tier():
    found = plan(device="cpu", capacities={"host": UNLIMITED})
    assert {placement for _, placement in found} == {"device", "auto"}
    assert all(list(option.peak) == ["host"] and not option.moved for option in found.values())
    expected = {"the process itself": PROCESS, "weights": 4 * WEIGHTS // 4, "optimizer state": 8 * WEIGHTS // 4}
    assert found[3, "device"].holds["host"].items() >= (expected | {"idle buffers": 2 * 4 * WIDTH * WIDTH}).items()


@pytest.mark.slow
@pytest.mark.parametrize(("room", "placement", "on_disk"), [(14, "device", 0.5), (10, "device", 1), (3, "auto", 1)])
def test_the_disk_takes_the_share_that_fits_and_moves_least(room, placement, on_disk):
    """`room` is in bytes for each weight, of the 16 that it needs."""
    weights = 256 * WIDTH * WIDTH * 16

    def deep():
        return Workload(
            nn.Sequential(*(nn.Linear(4 * WIDTH, 4 * WIDTH, False) for _ in range(256))),
            torch.ones(4 * WIDTH),
            torch.sum,
        )

    found = plan(deep, device="cpu", ranks=1, unit_size=0, capacities={"host": room * weights, "disk": UNLIMITED})
    option = found[3, placement]
    assert (option.fits, option.on_disk) == (True, on_disk)
    assert option.holds["disk"]["optimizer state"] == 8 * weights * on_disk
    if placement == "auto":
        assert option.holds["disk"]["gradients"] == 4 * weights and option.holds["disk"]["weights"] > weights
    else:
        assert option.moved["disk"] == 2 * option.peak["disk"]


def test_auto_fits_wherever_host_does_and_moves_less():
    for capacity in (14, 20, 30, 45, 60):
        found = plan(capacities={"device": capacity * 10**6, "host": UNLIMITED})
        assert found[3, "host"].fits and found[3, "auto"].fits
        assert found[3, "auto"].moved["host"] <= found[3, "host"].moved["host"]
        assert best(list(found.values())).fits


def test_activations_are_recomputed_before_any_shard_leaves_an_accelerator():
    def blocks():
        model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), *[nn.Tanh()] * 8) for _ in range(16)))
        return Workload(model, torch.ones(256, 256), torch.sum)

    untouched = plan(blocks, ranks=1)[3, "device"].peak["device"]
    found = plan(blocks, ranks=1, capacities={"device": untouched * 9 // 10, "host": UNLIMITED})
    chosen = best(list(found.values()))
    assert found[3, "host"].fits and chosen.placement == "auto"
    assert chosen.activations["evicted"] > 0 and chosen.moved["host"] == 0


def test_recomputing_gathers_a_blocks_weights_again():
    def block():
        return nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(256, 256, False), nn.Tanh())))

    def blocks():
        return Workload(nn.Sequential(*(block() for _ in range(8))), torch.ones(4096, 256), torch.sum)

    once, saved = 48 * 256 * 256 * 4 * 3 // 4, 48 * 4096 * 256 * 4
    option = plan(blocks, unit_size=0, capacities={"device": saved // 3, "host": UNLIMITED})[3, "auto"]
    assert 3 * once < option.between_ranks < 4 * once  # forward, backward and the reduction are one each


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.scale, self.dropout = nn.Parameter(torch.ones(8)), dropout

    def forward(self, x):
        x = x * self.scale
        return F.scaled_dot_product_attention(x, x, x, None, self.dropout, True)


@pytest.mark.parametrize(
    ("device", "dropout", "fused"), [("cuda", 0.1, True), ("cpu", 0.0, True), ("cpu", 0.1, False), ("sim", 0.0, False)]
)
def test_attention_follows_the_device(device, dropout, fused):
    length = 8192
    target = Target("model", lambda: Workload(Attention(dropout), torch.ones(1, 2, length, 8), torch.sum))
    recording = record(target, attrs.evolve(JOB, device=device))
    assert (recording.forward[-1].live < 2 * length * length * 4) == fused


def test_a_gpu_fuses_the_dropout_of_torchs_own_attention_layer_too():
    length = 8192
    layer = functools.partial(nn.TransformerEncoderLayer, 8, 2, 8, batch_first=True)
    target = Target("model", lambda: Workload(layer(), torch.ones(1, length, 8), torch.sum))
    assert record(target, attrs.evolve(JOB, device="cuda")).forward[-1].live < length * length


def test_a_model_of_petabytes_takes_no_memory():
    def huge():
        return Workload(nn.Linear(1 << 24, 1 << 24, bias=False), torch.ones(4096, 1 << 24), torch.sum)

    assert plan(huge)[1, "device"].holds["device"]["weights"] == 4 << 48


@pytest.mark.parametrize("name", ["other_dtypes", "embeddings", "hook_attribute_and_reference"])
def test_odd_parameters_can_be_planned(name):
    assert best(options(record(find(name), JOB), JOB))


def test_native_code_is_refused_before_it_reads_a_null_address():
    with pytest.raises(zcore.ZcoreError, match="at data_ptr"):
        record(find("raw_pointer"), JOB)


def test_every_zoo_model_can_be_planned(request):
    names = model_zoo.get_sub_registry("model" if request.config.getoption("--zcore-all") else "small")
    for name, entry in names.items():
        recording, model = record(find(name), JOB), entry.model_fn()
        entry.loss_fn(model(**entry.data_fn())).backward()
        trained = {name for name, parameter in model.named_parameters() if parameter.grad is not None}
        assert {event.parameter for event in recording.backward if event.kind == "gradient"} == trained
        assert best(options(recording, JOB))


@pytest.mark.slow
def test_the_longest_sequence_is_within_a_tenth_of_what_the_engine_trains_on(request):
    pytest.importorskip("transformers")
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "planner.py"))
    for row in benchmark["LONGEST"] if request.config.getoption("--zcore-all") else benchmark["LONGEST"][2:3]:
        longest = benchmark["planned_longest"](row)
        assert benchmark["trains"](row, round(longest / 1.1)), row
        assert not benchmark["trains"](row, round(longest / 0.9)), row


@pytest.mark.needs("zcore-moe-ep")
def test_divided_experts_are_gathered_and_reduced_only_among_their_holders():
    from zcore_moe_ep import MoE

    experts, hidden, rows = 8, 64, 32

    def layer():
        return Workload(MoE(WIDTH, hidden, experts, top_k=2), torch.ones(rows, WIDTH), torch.sum)

    weights, router = 3 * experts * WIDTH * hidden * 4, experts * WIDTH * 4
    whole, divided = (plan(layer, expert_size=size)[1, "device"] for size in (None, 4))
    assert whole.holds["device"]["weights"] == weights + router
    assert divided.holds["device"]["weights"] == weights // 4 + router
    tokens_sent = 3 * (2 * rows * 3 // 4) * WIDTH * 4  # there, back, and the results' gradient
    assert divided.between_ranks == tokens_sent + 2 * router * 3 // 4
