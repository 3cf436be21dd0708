"""Quantized weights in a loop of one's own, against the same model unsharded. Each rank has its own batch."""

import copy

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig, IntxWeightOnlyConfig, quantize_

import zcore
from support import prepared, spawn_on_sim, train
from zcore._cli import main
from zcore_zoo import spawn

WIDTH, LAYERS = 128, 4
BITSANDBYTES = {
    "nf4-double": lambda: bnb.nn.Linear4bit(WIDTH, WIDTH, quant_type="nf4"),
    "fp4": lambda: bnb.nn.Linear4bit(WIDTH, WIDTH, bias=False, compress_statistics=False),
    "nf4-in-bf16": lambda: bnb.nn.LinearNF4(WIDTH, WIDTH, compute_dtype=torch.bfloat16, quant_storage=torch.bfloat16),
    "int8": lambda: bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False, threshold=6.0),
}
TORCHAO = {"ao-int8": Int8WeightOnlyConfig, "ao-float8": Float8WeightOnlyConfig, "ao-intx": IntxWeightOnlyConfig}
KINDS = [*BITSANDBYTES, *TORCHAO]
one_of_each = pytest.mark.parametrize("kind", ["nf4-double", "int8", "ao-int8"])


class Adapted(nn.Module):
    def __init__(self, kind, recomputes=False):
        super().__init__()
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)
        self.base, self.recomputes = BITSANDBYTES.get(kind, lambda: nn.Linear(WIDTH, WIDTH))(), recomputes
        self.base.requires_grad_(False)
        if kind in TORCHAO:
            quantize_(self.base, TORCHAO[kind]())

    def forward(self, x):
        return checkpoint(self.compute, x, use_reentrant=False) if self.recomputes else self.compute(x)

    def compute(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


def build(kind, seed=0, moved=True, **options):
    """bitsandbytes quantizes when a model is moved."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(Adapted(kind, **options) for _ in range(LAYERS)))
    return model.to("cpu") if moved else model


def evaluating(model):
    """With the kernel of training. On some CPUs, bitsandbytes would repack the weights and compute in bf16."""
    for layer in model:
        layer.base.support_avx512bf16_for_cpu = False
    return model.eval()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def trained(kind, steps=3, ranks=None):
    train(model := build(kind), sgd(model), steps, WIDTH, ranks)
    return model


def assert_same(model, plain):
    batch = torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH)
    adapters = [{k: v for k, v in each.state_dict().items() if ".base." not in k} for each in (model, plain)]
    assert_close(*adapters, rtol=1e-4, atol=2e-5)
    assert_close(model(batch.to(model[0].up.weight.device)).cpu(), plain(batch), rtol=1e-4, atol=2e-4)


def inner_tensors(state):
    """Of a state dict's frozen layers, as bytes."""
    found = {}
    for key, value in state.items():
        names = value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else []
        tensors = {f"{key}.{name}": getattr(value, name) for name in names} or {key: value}
        found |= tensors if ".base." in key else {}
    return {key: each.reshape(-1).view(torch.uint8) for key, each in found.items()}  # codes in bf16 may be NaNs


@pytest.mark.parametrize("kind", KINDS)
def test_adapters_train_as_unsharded_and_each_rank_holds_half_of_the_bytes(kind):
    def rank(rank):
        engine, model, optimizer = prepared(build(kind, seed=rank, moved=False), sgd, unit_size=0)
        train(model, optimizer, 3, WIDTH)
        report, plain = engine.report(), trained(kind)
        assert_same(model, plain)
        frozen = inner_tensors(model.state_dict())
        assert {type(each) for each in frozen.values()} == {torch.Tensor}
        assert_close(frozen, inner_tensors(build(kind).state_dict()), rtol=0, atol=0)
        size = sum(each.nbytes for key, each in frozen.items() if "quant_" not in key) + LAYERS * 16 * WIDTH
        assert report["memory"]["host"]["weights"] == pytest.approx(size / 2, rel=0.01)
        assert not report["served"]

    spawn(rank, 2)


@one_of_each
def test_they_may_be_built_and_moved_under_init(kind):
    def rank():
        with (engine := zcore.launch()).init():
            model = build(kind)
        train(*engine.prepare(model, sgd(model)), 3, WIDTH)
        assert_same(model, trained(kind))

    spawn(rank, 2)


def test_a_dequantized_layer_that_keeps_its_sharded_bias_has_a_plain_state_dict():
    def rank():
        block = prepared(build("nf4-double"), sgd)[1][0]
        old, block.base = block.base, nn.Linear(WIDTH, WIDTH)
        block.base.bias = old.bias
        assert {type(each) for each in block.state_dict().values()} == {torch.Tensor}

    spawn(rank, 1)


@one_of_each
@pytest.mark.sample(8)
@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 1},
        {"stage": 2},
        {"topology": {"name": "hybrid", "size": 1}},
        pytest.param({"placement": "auto"}, marks=pytest.mark.needs("zcore-gemini")),
        pytest.param({"placement": "host"}, marks=pytest.mark.needs("zcore-gemini")),
        pytest.param({"sharding": "tensor"}, marks=pytest.mark.needs("zcore-shard-tensor")),
    ],
    ids=str,
)
def test_any_stage_and_placement_gives_the_same_with_recomputation(kind, settings):
    def rank():
        _, model, optimizer = prepared(build(kind, recomputes=True), sgd, unit_size=0, **settings)
        train(model, optimizer, 3, WIDTH)
        assert_same(model, trained(kind))

    spawn(rank, 2)


@one_of_each
@pytest.mark.needs("zcore-gemini")
def test_they_go_to_a_device_from_the_host(kind):
    def rank():
        torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels for this device
        _, model, optimizer = prepared(build(kind, moved=False), sgd, placement="host", unit_size=0)
        assert model[0].base.weight.device.type == "sim"
        train(model, optimizer, 2, WIDTH)
        expected = build(kind, moved=False).to("sim")
        train(expected, sgd(expected), 2, WIDTH)
        assert_close(model[0].up.weight.cpu(), expected[0].up.weight.cpu(), rtol=1e-4, atol=2e-5)

    spawn_on_sim(rank, 2)


@one_of_each
@pytest.mark.needs("zcore-optim-nvme")
def test_they_spill_to_a_disk(kind):
    class OnDisk(zcore.PlacementStrategy):
        def place(self, units, budget):
            return [zcore.UnitPlacement(weights="disk")] * len(units)

    def rank():
        engine, model, optimizer = prepared(build(kind), sgd, placement=OnDisk(), offload="nvme", unit_size=0)
        train(model, optimizer, 3, WIDTH)
        assert engine.report()["memory"]["host"]["weights"] == 0
        assert_same(model, trained(kind))

    spawn(rank, 2)


@pytest.mark.needs("zcore-gemini", "zcore-optim-nvme")
def test_a_budget_makes_room_for_the_weight_that_a_kernel_decodes():
    def rank():
        width, held = 512, []
        model = nn.Sequential(*(bnb.nn.LinearNF4(width, width, bias=False) for _ in range(12)))
        decoded = 4 * width * width
        engine = zcore.launch(placement="auto", offload="nvme", device_memory=2 * decoded, unit_size=0)
        engine.prepare(model)
        for layer in model:
            layer.register_forward_hook(lambda *_: held.append(engine.report()["memory"]["host"]["weights"]))
        model(torch.ones(2, width))
        assert max(held) <= decoded

    spawn(rank, 1)


@one_of_each
@pytest.mark.parametrize("placement", ["device", pytest.param("auto", marks=pytest.mark.needs("zcore-gemini"))])
def test_autocast_reaches_into_their_kernels_as_it_does_unsharded(kind, placement):
    def rank(rank):
        batch = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(rank))
        with torch.autocast("cpu"):
            expected = evaluating(build(kind))(batch)
        _, model, _ = prepared(build(kind), precision="bf16-mixed", placement=placement, device_memory="20MB")
        assert_close(model.eval()(batch).float(), expected.float(), rtol=0, atol=0)

    spawn(rank, 2)


@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
@pytest.mark.parametrize("kind", ["nf4-in-bf16", "int8", "ao-int8"])
def test_no_precision_casts_them(kind, precision):
    def rank():
        _, model, optimizer = prepared(build(kind), sgd, precision=precision)
        train(model, optimizer, 2, WIDTH)
        weights = [
            {key: each for key, each in inner_tensors(state).items() if "bias" not in key}
            for state in (model.state_dict(), build(kind).state_dict())
        ]
        assert_close(*weights, rtol=0, atol=0)
        start, expected = build(kind)[0].up.weight, trained(kind, 2)[0].up.weight
        assert (model.state_dict()["0.up.weight"] - expected).norm() < 0.05 * (expected - start).norm()

    spawn(rank, 2)


@one_of_each
def test_one_rank_may_evaluate_move_or_copy_a_prepared_model(kind):
    def rank(rank):
        engine, model, optimizer = prepared(build(kind), sgd, unit_size=0)
        model.to("cpu")
        train(model, optimizer, 2, WIDTH)
        plain = trained(kind, 2)
        if rank == 0:
            with torch.no_grad(), engine.gathered(model):
                assert_same(model.eval(), evaluating(plain))
            assert_same(copy.deepcopy(model), plain)
        dist.barrier()

    spawn(rank, 2)


@pytest.mark.parametrize("kind", ["fp4", "nf4-double"])
def test_a_model_that_an_evaluation_has_repacked_trains_with_its_own_scales(kind):
    def repacked():
        model = build(kind)
        for weight in (layer.base.weight for layer in model):
            weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
        return model

    def rank():
        if kind == "fp4":
            plain = build(kind)
            for state in (layer.base.weight.quant_state for layer in plain):
                state.absmax = state.absmax.bfloat16().float()  # as repacking rounds them
        else:
            plain = repacked()
            plain.state_dict()  # which quantizes the rounded scales anew
        _, model, optimizer = prepared(repacked(), sgd)
        train(model, optimizer, 2, WIDTH)
        train(plain, sgd(plain), 2, WIDTH)
        assert_same(model, plain)

    spawn(rank, 2)


@one_of_each
def test_a_checkpoint_resumes_on_other_ranks_into_other_values(kind, tmp_path):
    def save():
        engine, model, optimizer = prepared(build(kind), sgd)
        model.to("cpu")
        train(model, optimizer, 2, WIDTH)
        engine.save(tmp_path, model=model, optimizer=optimizer)

    def resume():
        engine, model, optimizer = prepared(build(kind, seed=1), sgd)
        engine.load(tmp_path, model=model, optimizer=optimizer)
        train(model, optimizer, 1, WIDTH)
        train(plain := build(kind), plain_optimizer := sgd(plain), 2, WIDTH, ranks=[0, 1])
        engine.load(tmp_path, model=(unprepared := build(kind, seed=2)))
        assert_same(unprepared, plain)
        train(plain, plain_optimizer, 1, WIDTH)
        assert_same(model, plain)
        engine, model, _ = prepared(build("fp4" if kind in TORCHAO else "ao-int8"), sgd)
        with pytest.raises(zcore.ZcoreError, match=r"0\.base\.weight is .* there, and .* here\. Quantize it as it was"):
            engine.load(tmp_path, model=model)

    spawn(save, 2)
    spawn(resume, 3)


@pytest.mark.parametrize("kind", ["nf4-double", "int8"])
def test_a_model_from_the_meta_device_is_filled_by_a_load_and_exported_in_its_librarys_form(kind, tmp_path):
    def rank():
        engine, model, _ = prepared(build(kind), sgd)
        engine.save(tmp_path / "saved", model=model)
        with torch.device("meta"):
            empty = build(kind, moved=False)
        engine.prepare(empty)
        engine.load(tmp_path / "saved", model=empty)
        assert_same(empty, build(kind))

    spawn(rank, 2)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "out")]) == 0
    assert_close(load_file(tmp_path / "out/model.safetensors"), dict(build(kind).state_dict()), rtol=0, atol=0)


def test_what_cannot_be_sharded_is_refused_with_the_cause():
    def rank():
        engine = zcore.launch()
        with pytest.raises(zcore.ZcoreError, match=r"0\.base\.weight is quantized, so it cannot be trained"):
            engine.prepare(build("ao-int8").requires_grad_(True))
        with pytest.raises(zcore.ZcoreError, match="has_fp16_weights=True"):
            engine.prepare(bnb.nn.Linear8bitLt(8, 8))
        (model := build("nf4-double"))[1].compile(backend="eager")
        with pytest.raises(zcore.ZcoreError, match="is quantized and sharded cannot be compiled"):
            engine.prepare(model)

    spawn(rank, 1)
