"""One-line uses of a weight. Each must give the plain value, and leave the plain weights behind."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

from support import prepared, sgd, stack, train
from zcore_zoo import spawn

OPERATIONS = {
    "view as another dtype": lambda w: w.view(torch.int32).float(),
    "write through another dtype": lambda w: w.view(torch.int16)[0].zero_().float(),
    "apply_": lambda w: w.data.apply_(lambda x: x * 2),
    "set_": lambda w: w.set_(torch.ones(8, 8)),
    "reshape a view in place": lambda w: w.detach().unsqueeze_(0),
    "to sparse": lambda w: w.to_sparse().to_dense(),
    "tensor of elements": lambda w: torch.tensor([w[0, 0], w[1, 1]]),
    "python numbers": lambda w: torch.tensor(float(w[0, 0]) + int(w[0, 1]) + bool(w[1, 1]) + len(w) + (w[0, 0] in w)),
    "as_subclass": lambda w: w.as_subclass(torch.Tensor) + 1,
    "asarray": lambda w: torch.asarray(w.data, copy=True),
    "numpy": lambda w: torch.from_numpy(np.array(w.detach().numpy())),
    "copy": copy.copy,
    "rows": lambda w: torch.stack(list(w)),
    "svd": lambda w: torch.linalg.svdvals(w),
    "several outputs": lambda w: torch.sort(w, out=(w, torch.empty(8, 8, dtype=torch.long)))[1],
    "diagonal": lambda w: w.diagonal().fill_(1),
    "split": lambda w: w.split(3)[1].zero_(),
    "unsafe_chunk": lambda w: w.unsafe_chunk(2)[1].zero_(),
    "every third": lambda w: w.flatten()[::3].neg_(),
    "as_strided": lambda w: w.as_strided((3, 3), (1, 2), 4).add(1),
    "broadcast copy": lambda w: w.copy_(torch.arange(8.0) / 8),
    "own transpose": lambda w: w.copy_(w.T.clone()),
    "added to itself": lambda w: w.add_(w),
    "times its own mean": lambda w: w.mul_(w.mean()),
    "floor division": lambda w: w.div_(0.25, rounding_mode="floor"),
    "cast to what it is": lambda w: w.cpu().float().type_as(w).contiguous().reshape(-1).mul_(2),
    "activation in place": lambda w: F.relu(w, inplace=True),
    "foreach": lambda w: torch._foreach_add([w, w], [w, w])[1],
    "all_reduce": lambda w: (dist.all_reduce(w, async_op=True).wait(), w)[1],
    "a parameter of it": lambda w: torch.nn.Parameter(w) + 0,
}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("stage", [2, 3])
def test_each_gives_the_plain_result(stage, mode):
    def outcome(model, operation):
        with mode():
            value = operation(model[0][0].weight).clone()
        train(model, sgd(model))
        return value, model.state_dict()

    def rank():
        engine = prepared(stage=stage)[0]
        for name, operation in OPERATIONS.items():
            if mode is torch.inference_mode and name in ("set_", "a parameter of it"):
                continue  # plain PyTorch cannot train on after these
            actual = outcome(engine.prepare(stack(2))[0], operation)
            assert_close(actual, outcome(stack(2), operation), msg=lambda text, name=name: f"{name}: {text}")

    spawn(rank, 2)


@pytest.mark.parametrize("operand", [torch.ones(3), 1j], ids=["shape", "dtype"])
def test_a_write_that_torch_rejects_changes_nothing(operand):
    def rank():
        _, model, optimizer = prepared()
        with pytest.raises(RuntimeError):
            model[0][0].weight.data.add_(operand)
        assert_close(model.state_dict(), stack().state_dict())
        train(model, optimizer)

    spawn(rank, 2)
