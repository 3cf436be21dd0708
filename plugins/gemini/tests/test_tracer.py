"""The tracer computes what the plain model does, counts exactly, and leaves the model as it was."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import zcore
from zcore_gemini import RuntimeMemTracer
from zcore_zoo import model_zoo, simdevice, spawn


class Published(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj1 = nn.Linear(512, 512)
        self.weight = nn.Parameter(torch.randn(1024, 512) / 32)
        self.proj2 = nn.Linear(1024, 512)

    def forward(self, x):
        return self.proj2(F.linear(self.proj1(x), self.weight))


def on(device, fn):
    def rank():
        simdevice.install()
        return fn()

    if device == "cpu":
        return fn()
    simdevice.build()
    return spawn(rank, 1)[0]


def state_of(model):
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    hooks = [(len(module._forward_pre_hooks), len(module._forward_hooks)) for module in model.modules()]
    return [(name, id(t), type(t), t.device, t.dtype, t.data_ptr(), t.tolist()) for name, t in tensors], hooks


def assert_as_plain(model_fn, data, loss_fn, device, dtype=None):
    def made():
        torch.manual_seed(0)
        return model_fn()

    def moved(value):
        return value.to(device, dtype if value.is_floating_point() else None)

    plain = made().to(device, dtype)
    expected = loss_fn(plain(**{key: moved(value) for key, value in data.items()}))
    expected.backward()
    model = made()
    if hasattr(model, "config"):  # transformers adds hooks of its own in the first forward
        with torch.random.fork_rng([]):
            model(**data)
    before, tracer = state_of(model), RuntimeMemTracer(model, dtype=dtype)
    loss = loss_fn(tracer(**data))
    assert state_of(model) == before
    tracer.backward(loss)
    assert state_of(model) == before
    assert loss.device.type == device
    torch.testing.assert_close(loss.cpu(), expected.cpu())
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            assert (ours.grad.dtype, ours.grad.device) == (ours.dtype, ours.device)
            torch.testing.assert_close(ours.grad.to(theirs.dtype), theirs.grad.cpu())
    assert len(tracer.non_model_data_list()) == len(tracer.periods) > 0


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("dtype", [None, torch.half])
def test_every_zoo_model_gets_the_plain_loss_and_gradients(device, dtype, request):
    everything = dtype is None or request.config.getoption("--zcore-all")
    entries = model_zoo.get_sub_registry("model" if everything else "small").values()

    def run():
        for entry in entries:
            assert_as_plain(entry.model_fn, entry.data_fn(), entry.loss_fn, device, dtype)

    for entry in entries:
        entry.preload()
    on(device, run)


class Awkward(nn.Module):
    """It writes a weight and its buffers, checkpoints the reentrant way, and has frozen and unused weights."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(9, 4, max_norm=0.5), nn.BatchNorm1d(4)
        self.frozen, self.unused = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
        self.block, self.recurrent = nn.Linear(4, 4), nn.GRU(4, 4)

    def forward(self, tokens):
        x = self.frozen(self.norm(self.embedding(tokens)))
        x = self.recurrent(checkpoint(self.block, x, use_reentrant=True))[0]
        return x @ self.embedding.weight[2:].T * self.block.bias.tolist()[0]


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_writes_reach_the_computation_and_not_the_model(device):
    on(device, lambda: assert_as_plain(Awkward, {"tokens": torch.arange(6)}, lambda y: y.square().sum(), device))


@pytest.mark.parametrize("name", ["other_dtypes", "embeddings", "raw_pointer", "hook_attribute_and_reference"])
def test_odd_parameters_get_the_plain_gradients(name):
    def gradients(traced):
        torch.manual_seed(0)
        case = model_zoo[name].case()
        model = case.model()
        tracer = RuntimeMemTracer(model, device="cpu")
        tracer.backward(case.loss(tracer, 0)) if traced else case.loss(model, 0).backward()
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradients(traced=True), gradients(traced=False))


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_the_published_model_has_six_periods(device):
    def run():
        tracer = RuntimeMemTracer(Published(), dtype=torch.half)
        tracer.backward(tracer(torch.randn(2, 512)).mean())
        return [(period.module, period.backward) for period in tracer.periods], tracer.non_model_data_list()

    periods, sizes = on(device, run)
    assert periods == [("", False), ("proj1", False), ("proj2", False), ("", True), ("proj2", True), ("proj1", True)]
    assert sizes[0] > sizes[1] and sizes[-2] > sizes[-1]
    row = 2 * 512 * 2  # the input, and the output of proj1
    assert sizes[:2] == [1024 * 512 * 2 + row, 513 * 512 * 2 + 2 * row]


def test_the_cpus_counts_are_those_of_an_allocator():
    def run():
        model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 500))
        tracer = RuntimeMemTracer(model)
        tracer.backward(tracer(torch.ones(128, 32)).log_softmax(1).sum())
        return tracer.non_model_data_list()

    assert on("cpu", run) == on("sim", run)


def test_a_model_of_ten_times_the_devices_memory_is_traced():
    def run():
        model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(30)))
        simdevice.set_capacity(sum(parameter.nbytes for parameter in model.parameters()) // 10)
        tracer = RuntimeMemTracer(model)
        tracer.backward(tracer(torch.ones(1, 128)).sum())
        return len(tracer.non_model_data_list()), simdevice.used()

    assert on("sim", run) == (60, 0)


def test_gradients_accumulate_and_the_list_is_the_latest_calls():
    model = nn.Linear(3, 2)
    plain, tracer = copy.deepcopy(model), RuntimeMemTracer(model, device="cpu")
    for rows in (4, 1):
        plain(torch.ones(rows, 3)).sum().backward()
        tracer.backward(tracer(torch.ones(rows, 3)).sum())
    assert torch.equal(model.weight.grad, plain.weight.grad)
    assert tracer.non_model_data_list()[0] == 4 * (8 + 3 + 2) and len(tracer.periods) == 2


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_an_exception_leaves_the_model_as_found(when):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    before, tracer = state_of(model), RuntimeMemTracer(model, dtype=torch.double)
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        output = tracer(torch.ones(2, 5 if when == "forward" else 3))
        output.register_hook(lambda gradient: 1 / 0)
        tracer.backward(output.sum())
    assert state_of(model) == before
    tracer.backward(tracer(torch.ones(2, 3)).sum())
    assert len(tracer.non_model_data_list()) == 6


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: RuntimeMemTracer(len), "takes a torch.nn.Module"),
        (lambda: RuntimeMemTracer(nn.Linear(1, 1), dtype=torch.int8), "floating-point"),
        (lambda: RuntimeMemTracer(nn.Linear(1, 1), device="nowhere"), "not available"),
        (lambda: RuntimeMemTracer(nn.Linear(1, 1, device="meta"))(torch.ones(1)), "real weights"),
        (lambda: RuntimeMemTracer(nn.LazyLinear(1))(torch.ones(1)), "real weights"),
        (lambda: RuntimeMemTracer(nn.Linear(1, 1)).backward(torch.ones(1)), "Call the tracer"),
        (lambda: (tracer := RuntimeMemTracer(nn.Linear(1, 2))).backward(tracer(torch.ones(1))), "one number"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(zcore.ZcoreError, match=message):
        misuse()
