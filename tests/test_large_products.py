"""The gradients of large linear layers on the host are computed into reused memory."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import zcore
from zcore._runtime.storage.pool import Pool
from zcore_zoo import spawn

ROWS, COLUMNS = 2049, 4096  # just above 32 MiB


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(ROWS, COLUMNS), nn.Parameter(torch.randn(COLUMNS, ROWS) / 64)

    def forward(self, x):
        return (self.up(x).tanh() @ self.down).square().mean()


def batch(index=0):
    return torch.linspace(-1, 1 + index, 3 * ROWS).view(3, ROWS).requires_grad_()


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize(("stage", "settings", "pooled"), [(1, {}, 4), (2, {}, 4), (2, {"host_memory": "20GB"}, 0)])
def test_micro_batches_give_plain_pytorchs_gradients(stage, settings, pooled, monkeypatch):
    def rank():
        expected, (model, _) = Wide(), zcore.launch(stage=stage, device="cpu", **settings).prepare(Wide())
        sizes, empty = [], Pool.empty
        monkeypatch.setattr(Pool, "empty", lambda pool, size, *rest: sizes.append(size) or empty(pool, size, *rest))
        for index in range(2):
            expected(batch(index)).backward()
            model(batch(index)).backward()
        assert sizes.count(ROWS * COLUMNS) == pooled
        assert_close([p.grad.clone() for p in model.parameters()], [p.grad for p in expected.parameters()])

    spawn(rank, 2)


@pytest.mark.slow
def test_the_gradients_that_a_user_keeps_stay_theirs_and_other_modes_see_the_same_operators():
    def rank():
        expected, (model, _) = Wide(), zcore.launch(device="cpu").prepare(Wide())
        results = []
        for each in (expected, model):
            kept = [torch.autograd.grad(each(batch(index)), [*each.parameters()]) for index in range(2)]
            loss = each(batch())
            with FlopCounterMode(display=False) as counter:
                loss.backward()
            results.append((kept, counter.get_total_flops()))
        assert_close(*results)

    spawn(rank, 2)


def test_recomputation_runs_as_it_would_without_the_engine():
    def rank():
        model, modes = zcore.launch(device="cpu").prepare(Wide())[0], []
        model.up.register_forward_pre_hook(lambda *_: modes.append(torch._C._len_torch_dispatch_stack()))
        model.forward = lambda x: checkpoint(model.up, x, use_reentrant=False).sum()
        model(batch()).backward()
        assert modes == [0, 0]

    spawn(rank, 1)


def test_a_product_that_raises_leaves_no_mode_behind():
    def rank():
        model, _ = zcore.launch(device="cpu").prepare(nn.Linear(ROWS, COLUMNS))
        loss = model(x := batch()).sum()
        x.detach().zero_()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        assert torch._C._len_torch_dispatch_stack() == 0

    spawn(rank, 1)
