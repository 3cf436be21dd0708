"""Expert parallelism on real ranks, against plain data parallelism."""

import copy
import functools
import itertools
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import zcore
from support import ROOT, run, spawn_on_sim, torchrun
from zcore import ZcoreError
from zcore_moe_ep import MoE, is_moe_tensor
from zcore_zoo import Case, compare, conformance, live_bytes, model_zoo, spawn

PAIRS = {"name": "expert", "size": 2}

test_conforms = pytest.mark.sample(8)(pytest.mark.slow(keep=3)(conformance("topology", PAIRS, ranks=(4, 2))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.extra, self.last = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 3)
        self.a, self.b = MoE(7, 5, 4), MoE(7, 3, 4, gated=False)  # an expert of b has an odd size, so it is padded

    def forward(self, x, route="a b"):
        x = self.first(x)
        for name in route.split():
            x = x + getattr(self, name)(x)
        return self.last(x)


class Ordinary(Case):
    clip = 0.5

    def model(self):
        return Net()


class EmptyBatches(Ordinary):
    def data(self):
        return torch.randn([0, 9, 0, 0][self.rank], 7, generator=self.random)

    def criterion(self, output):
        return output.square().sum()


class DenseRoutesDiffer(Ordinary):
    def loss(self, model, step):
        routes = ["a b", "extra a b", "a extra b extra", "a b extra"]
        return self.criterion(model(self.batch(), routes[(self.rank + step) % 4]))


class GroupsDiffer(Ordinary):
    """Only the ranks of one group have to keep step."""

    def step(self, trainer, step):
        for _ in range(self.rank // 2 * 2):
            trainer.backward(self.criterion(trainer.model(self.batch(), "b")), alone=True)
        trainer.backward(self.criterion(trainer.model(self.batch(), "a b" if self.rank < 2 else "b a b")))
        trainer.step()


class UsedAsWholeTensors(Ordinary):
    def loss(self, model, step):
        return super().loss(model, step) + model.b.experts.up_proj.square().sum() * (1 + self.rank) / 50

    def step(self, trainer, step):
        experts = trainer.model.b.experts
        trainer.backward(self.loss(trainer.model, step))
        norm = nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.1)
        trainer.step()
        with torch.no_grad():
            experts.up_proj[3] *= 0.5
            experts.down_proj.mul_(0.9)
            experts.down_proj.data = experts.down_proj.flip(0)
        return norm + copy.deepcopy(trainer.model)(self.batch()).sum()


class RolledBack(Ordinary):
    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)

    def step(self, trainer, step):
        super().step(trainer, step)
        if step == 0:
            self.saved = copy.deepcopy((trainer.model.state_dict(), trainer.optimizer.state_dict()))
        if step == 1:
            trainer.model.load_state_dict(self.saved[0])
            trainer.optimizer.load_state_dict(self.saved[1])


class Adafactor(Ordinary):
    """It scales a step by the norm of all of a layer's experts."""

    def optimizer(self, model):
        return torch.optim.Adafactor(model.parameters(), lr=0.05)


class FrozenExperts(Ordinary):
    """Only some ranks' tokens need a gradient."""

    def model(self):
        return nn.Sequential(MoE(7, 5, 4).requires_grad_(False), nn.Linear(7, 7), MoE(7, 5, 4))

    def loss(self, model, step):
        return self.criterion(model(self.batch().requires_grad_(self.rank == 1)))


class Reentrant(Ordinary):
    backwards = 2

    def loss(self, model, step):
        return self.criterion(checkpoint(model, self.batch().requires_grad_(), use_reentrant=True))


class Compiled(Ordinary):
    def model(self):
        model = Net()
        model.a.compile(backend="eager")
        return model


@pytest.mark.needs("zcore-shard-tensor")
@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize(("size", "adjacent"), [(2, True), (2, False), (1, True), (4, True)])
def test_every_size_layout_and_stage(size, adjacent):
    def rank():
        for stage, sharding in zip((1, 2, 3), itertools.cycle(["bucket", "tensor"][:: 1 if adjacent else -1])):
            topology = {"name": "expert", "size": size, "adjacent": adjacent}
            compare(Ordinary, topology=topology, stage=stage, sharding=sharding, init=stage > 1)
        return zcore.launch(topology=topology).topology.ranks

    groups = {(2, True): [[0, 1], [0, 1], [2, 3], [2, 3]], (2, False): [[0, 2], [1, 3], [0, 2], [1, 3]]}
    groups |= {(1, True): [[0], [1], [2], [3]], (4, True): [[0, 1, 2, 3]] * 4}
    assert spawn(rank, 4) == groups[size, adjacent]


@pytest.mark.slow
@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "case",
    [
        EmptyBatches,
        DenseRoutesDiffer,
        GroupsDiffer,
        UsedAsWholeTensors,
        RolledBack,
        Adafactor,
        FrozenExperts,
        Reentrant,
    ],
)
def test_awkward_loops(case):
    spawn(lambda: [compare(case, topology=PAIRS, stage=stage, unit_size=0) for stage in (3, 1)], 4)


def test_on_a_device_a_rank_that_waits_for_its_group_issues_the_gathers_that_those_need():
    spawn_on_sim(lambda: compare(DenseRoutesDiffer, topology=PAIRS, unit_size=0, device="sim", timeout=60), 2)


@pytest.mark.slow
def test_a_compiled_layer():
    spawn(lambda: compare(Compiled, topology=PAIRS), 2)


@pytest.mark.needs("zcore-gemini", "zcore-optim-nvme")
@pytest.mark.slow
def test_it_composes_with_precision_placement_and_the_disk():
    pytest.importorskip("zcore_gemini"), pytest.importorskip("zcore_optim_nvme")

    def rank():
        for settings in (
            {"placement": "auto", "offload": "nvme", "precision": "bf16"},
            {"placement": "host", "offload": "host", "stage": 2},
            {"placement": "static", "precision": "fp16"},
        ):
            compare("moe_net_checkpointed", topology=PAIRS, device="sim", **settings)

    spawn_on_sim(rank, 4)


def test_under_autocast_the_result_is_plain_pytorchs():
    spawn(lambda: compare(Ordinary, topology=PAIRS, precision="bf16-mixed"), 2)


@pytest.mark.parametrize("size", [1, 2])
def test_under_autocast_a_model_is_prepared_again_and_so_is_its_copy(size):
    def rank():
        torch.manual_seed(0)
        engine = zcore.launch(topology={"name": "expert", "size": size}, precision="bf16-mixed")
        model, x = Net(), torch.randn(5, 7)
        with torch.autocast("cpu", torch.bfloat16):
            expected = model(x)
        engine.prepare(model)
        engine.prepare(model, torch.optim.AdamW(model.parameters()))
        teacher, _ = engine.prepare(copy.deepcopy(model))
        assert_close([model(x), teacher(x)], [expected, expected])

    spawn(rank, 2)


def test_a_forward_that_dividing_would_bypass_is_refused():
    def rank():
        model = MoE(2, 2, 4)
        forward = model.experts.forward
        model.experts.forward = functools.wraps(forward)(lambda *args: 2 * forward(*args))
        with pytest.raises(ZcoreError, match="its forward has been replaced"):
            zcore.launch(topology=PAIRS).prepare(model)

    spawn(rank, 2)


def test_experts_with_biases_and_transposed_weights():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 8, "num_attention_heads": 2, "vocab_size": 61}
    config = transformers.GptOssConfig(num_hidden_layers=2, num_key_value_heads=2, num_local_experts=4, **sizes)
    cls = transformers.GptOssForCausalLM

    class GptOss(model_zoo["mixtral"].case):
        def model(self):
            return cls(config)

    spawn(lambda: compare(GptOss, topology=PAIRS), 2)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("stage", "size", "share"), [(1, 2, 1 / 2), (2, 4, 1 / 4), (3, 2, 1 / 4)])
def test_a_rank_holds_its_share_of_the_experts(stage, size, share):
    def rank():
        engine, before, held = zcore.launch(stage=stage, topology={"name": "expert", "size": size}), live_bytes(), []
        hook = nn.modules.module.register_module_parameter_registration_hook(lambda *_: held.append(live_bytes()))
        with engine.init():
            model = nn.Sequential(*(MoE(32, 64, 8, gated=False) for _ in range(4)))
        hook.remove()
        engine.prepare(model)
        with torch.no_grad():
            model(torch.ones(1, 32))
        sizes = [parameter.numel() * 4 for parameter in model.parameters() if is_moe_tensor(parameter)]
        assert max(held) - before <= 1.02 * (sum(sizes) / 4 + 2 * max(sizes))  # the last one, and the one being made
        return (live_bytes() - before) / sum(sizes)

    assert spawn(rank, 4) == [pytest.approx(share, abs=0.01)] * 4


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("stray", "message"),
    [
        (
            lambda model, x, optimizer: model(x, "b a"),
            "0 came for the experts of a.experts; rank 1 came for the experts of b",
        ),
        (lambda model, x, optimizer: optimizer.step(), "experts of a.experts, but rank 1 waits for the step"),
        (
            lambda model, x, optimizer: dist.barrier(),
            "experts of a.experts, but rank 1 is in torch.distributed.barrier",
        ),
        (
            lambda model, x, optimizer: [model(x), optimizer.step()],
            "gradient of the results of call 1 of the experts of b",
        ),
        (lambda model, x, optimizer: None, "experts of a.experts, but rank 1 waits for the others to finish"),
    ],
)
def test_a_rank_that_strays_from_its_group_is_named(stray, message):
    def rank(rank):
        engine, model, x = zcore.launch(topology=PAIRS, timeout=100), Net(), torch.ones(3, 7)
        model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters()))
        start = time.monotonic()
        try:
            stray(model, x, optimizer) if rank == 1 else model(x).sum().backward()
        except ZcoreError as error:
            assert time.monotonic() - start < 100
            if rank == 0 and "barrier" in message:
                dist.barrier()
            return str(error)
        return engine.close()

    first, second = spawn(rank, 2)
    assert re.search(message, first) and (second is None or "must all come here" in second)


def test_the_other_groups_learn_of_it_too():
    def rank(rank):
        engine, model = zcore.launch(topology=PAIRS), Net()
        model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters()))
        with pytest.raises(ZcoreError, match="rank 3 came for the experts of b"):
            model(torch.ones(3, 7), "b" if rank == 3 else "a b").sum().backward()
            optimizer.step()

    spawn(rank, 4)


def test_a_gradient_that_no_rank_has_is_refused():
    def rank():
        model, _ = zcore.launch(topology=PAIRS).prepare(MoE(4, 4, 2))
        with pytest.raises(ZcoreError, match=r"only its own part of experts\.down_proj"):
            torch.autograd.grad(model(torch.ones(3, 4)).sum(), model.experts.down_proj)

    spawn(rank, 2)


def test_bad_input_is_refused_with_the_arithmetic_and_the_model_is_left_working():
    def rank():
        with pytest.raises(ZcoreError, match=r"4 ranks do not divide into groups of size=3. Use size 1, 2 or 4\."):
            zcore.launch(topology={"name": "expert", "size": 3})
        for options in ({"size": 0}, {"size": "two"}, {"adjacent": "perhaps"}):
            with pytest.raises(ZcoreError, match=f"{next(iter(options))}=.* is not valid"):
                zcore.launch(topology={"name": "expert", **options})
        engine = zcore.launch(topology="expert")
        with pytest.raises(ZcoreError, match="Linear has no expert layer"):
            engine.prepare(nn.Linear(2, 2))
        with pytest.raises(ZcoreError, match=r"6 experts do not divide over size=4, in experts. Use size 1 or 2,"):
            engine.prepare(MoE(2, 2, 6))
        model, x = nn.Sequential(MoE(2, 2, 4), nn.LazyLinear(2)), torch.randn(3, 2)
        expected = model[0](x)
        with pytest.raises(ZcoreError, match="lazy"):
            engine.prepare(model)
        assert_close(model[0](x), expected)
        with pytest.raises(ZcoreError, match="Linear has no expert layer"):
            engine.prepare(nn.Linear(2, 2))

    spawn(rank, 4)


@pytest.mark.slow
@pytest.mark.needs("zcore-shard-bucket")
def test_the_example_learns_and_shows_the_load():
    printed = run(torchrun(ROOT / "examples" / "moe.py", "--steps", "15")).stdout
    first, last = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert last < first - 1
    assert sum(map(int, re.findall(r"(\d+)%", printed.splitlines()[-1]))) == pytest.approx(100, abs=4)


def test_the_manuals_code_runs():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "experts.md").read_text(), re.DOTALL)[1]
    spawn(lambda: exec(code, {}), 2)
