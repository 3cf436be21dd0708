"""Saved tensors that are computed again are the ones that were saved, whatever has happened in between."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import zcore
from activation_support import BUDGET, HIDDEN, UNTOUCHED, WIDTH, Block, batch, compare, net
from support import prepared, sgd
from zcore_gemini._activations.blocks import blocks_of
from zcore_zoo import spawn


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


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_parts_of_a_model_that_has_no_list_are_its_blocks(is_wrapped):
    class Staged(nn.Module):
        def __init__(self, stages):
            super().__init__()
            for number, stage in enumerate(stages):
                self.add_module(f"stage{number}", stage)

        def forward(self, x):
            for stage in self.children():
                x = stage(x)
            return x

    def rank():
        assert compare(lambda: Staged([Staged(net())] if is_wrapped else net()))["recomputed"]

    spawn(rank, 1)


def test_a_stage_of_many_blocks_is_recomputed_block_by_block():
    class Stage(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.merge = nn.ModuleList(net(layers=4)), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return self.merge(x)

    assert spawn(lambda: compare(lambda: net(Stage, 2), device_memory=32 * HIDDEN), 1)[0]["recomputed"]


def test_a_module_that_only_holds_others_is_no_block():
    holder = nn.Module()
    holder.first, holder.second = blocks = [Block(), Block()]
    assert blocks_of(nn.ModuleList([holder])) == blocks
    assert not blocks_of(nn.ModuleList(nn.ModuleList(block.children()) for block in blocks))


@pytest.mark.slow
def test_the_blocks_of_real_models_are_their_layers():
    transformers = pytest.importorskip("transformers")
    for name, block in [("Swin", "SwinLayer"), ("MobileBert", "MobileBertLayer"), ("T5", "T5Block")]:
        with torch.device("meta"):
            model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")())
        kinds = {type(each).__name__ for each in blocks_of(model)}
        assert kinds - {"SwinPatchMerging"} == {block}
