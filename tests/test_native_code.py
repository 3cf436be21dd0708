"""Code that reads a weight's memory without an operator: C++ extensions and compiled blocks."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils import cpp_extension
from torch.utils.checkpoint import checkpoint

from support import ROOT, prepared, run, sgd, train
from zcore_zoo import Case, compare, live_bytes, spawn

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    library = tmp_path_factory.mktemp("extension") / "raw_scale.so"
    paths = [f"-I{path}" for path in cpp_extension.include_paths()] + [f"-L{cpp_extension.TORCH_LIB_PATH}"]
    source = ROOT / "tests" / "raw_scale.cpp"
    run(["c++", "-std=c++20", "-shared", "-fPIC", *paths, source, "-o", library, "-lc10", "-ltorch_cpu"])
    torch.ops.load_library(library)


class SavesItsWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.ops.zcore_test.raw_scale(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return torch.ops.zcore_test.raw_scale(grad, weight), (grad * x).sum(0)


SCALES = {
    "python function": lambda x, weight: SavesItsWeight.apply(x, weight),
    "c++ function": lambda x, weight: torch.ops.zcore_test.scale(x, weight),
    "c++ function of a copy": lambda x, weight: torch.ops.zcore_test.scale(x, weight.clone()),
}


class Scaled(nn.Module):
    def __init__(self, scale, recompute):
        super().__init__()
        self.scale, self.recompute = scale, recompute
        self.layers = nn.ModuleList(nn.Linear(7, 7) for _ in range(4))
        self.gains = nn.ModuleList(nn.ParameterList([torch.randn(7)]) for _ in range(4))
        self.gains[1].requires_grad_(False)

    def run(self, x):
        for layer, gain in zip(self.layers, self.gains, strict=True):
            x = self.scale(layer(x), gain[0])
        return x

    def forward(self, x):
        return checkpoint(self.run, x, use_reentrant=False) if self.recompute else self.run(x)


@pytest.mark.parametrize("name", SCALES)
def test_an_extension_reads_a_saved_weight_in_backward(extension, name):
    def rank():
        for stage, recompute in ((3, False), (3, True), (2, False)):

            class Native(Case):
                def model(self, recompute=recompute):
                    return Scaled(SCALES[name], recompute)

            compare(Native, stage=stage, unit_size=0)

    spawn(rank, 2)


def test_outside_a_pass_an_extension_gets_an_error_or_gathered_weights(extension):
    def rank():
        engine, model, _ = prepared()
        bias = model[0][0].bias
        with pytest.raises(RuntimeError, match=r"data pointer|not allocated"):
            torch.ops.zcore_test.raw_scale(torch.ones(8), bias)
        with engine.gathered(model):
            assert_close(torch.ops.zcore_test.raw_scale(torch.ones(8), bias), bias.detach().clone())

    spawn(rank, 2)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x):
        return x + self.down(self.norm(self.up(x)).relu())


def blocks(count=3, width=8):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(count)))


@pytest.mark.parametrize(("backend", "when"), [("inductor", "after"), ("aot_eager", "before")])
def test_a_block_compiles_as_one_graph(backend, when):
    def rank():
        reference, model, counter = blocks(), blocks(), CompileCounterWithBackend(backend)
        if when == "after":
            prepared(model)
        for block in model:
            block.compile(backend=counter, fullgraph=True)
        if when == "before":
            prepared(model)
        train(model, sgd(model), steps=3)
        train(reference, sgd(reference), steps=3)
        assert_close(model.state_dict(), reference.state_dict())
        assert (counter.frame_count, counter.op_count) == (2, 10)  # the first block's input needs no gradient

    spawn(rank, 2)


def test_compiled_blocks_keep_no_whole_weights_for_backward():
    """Counted on the host: Python sees what saved-tensor hooks keep."""

    def rank():
        _, model, _ = prepared(blocks(16, 64))
        for block in model:
            block.compile(backend="aot_eager", fullgraph=True)
        before, loss = live_bytes(), model(torch.ones(1, 64)).sum()
        assert live_bytes() - before < 3 * 2 * 64 * 64 * 4
        loss.backward()

    spawn(rank, 2)


def test_a_compiled_block_may_be_checkpointed():
    class Recomputed(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False)
            return x

    def rank():
        reference, (_, model, optimizer) = blocks(), prepared(Recomputed(*blocks()))
        for block in model:
            block.compile(backend="aot_eager", fullgraph=True)
        train(model, optimizer, steps=2)
        train(reference, sgd(reference), steps=2)
        assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 2)


def test_compiling_the_whole_model_gives_the_plain_result():
    def rank():
        reference, (_, model, optimizer) = blocks(), prepared(blocks())
        train(torch.compile(model, backend="aot_eager"), optimizer, steps=2)
        train(reference, sgd(reference), steps=2)
        assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 2)
