"""A loss in tiles saves no logits. Its backward still fails after a write, exactly where plain PyTorch's does."""

import torch
import torch.nn.functional as F

from logits_support import LOSSES, TIGHT, Model, batch, cross_entropy
from support import prepared
from zcore_zoo import spawn


def then_written(loss, which):
    def written(*operands):
        value = loss(*operands)
        operands[which].mul_(1)
        return value

    return written


def indices_written(logits, tokens):
    values, indices = logits.max(-1)
    indices.zero_()
    return values.mean()


def weights_written(logits, tokens):
    loss = cross_entropy(logits, tokens, weight=(weights := torch.ones(logits.shape[-1])))
    weights.mul_(2)
    return loss


def mutation_allowed(logits, tokens):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        return then_written(cross_entropy, 1)(logits, tokens)


SOME = ("cross entropy", "nll", "gather", "logsumexp", "top k", "entropy", "squared error", "divergence")
WRITES = {f"{name}, then the logits": then_written(LOSSES[name], 0) for name in SOME}
WRITES |= {f"{name}, then the targets": then_written(LOSSES[name], 1) for name in SOME[:3]}
WRITES |= {
    "logits that an earlier operator saved": then_written(lambda x, t: cross_entropy(x.square(), t), 0),
    "an earlier operator's result": lambda x, t: cross_entropy(x.tanh().mul_(2), t),
    "an earlier result that is not saved": lambda x, t: cross_entropy(F.softplus(x).mul_(2), t),
    "targets that torch copies": then_written(lambda x, t: F.cross_entropy(x[:, :-1].mT, t[:, 1:]), 1),
    "logits that torch copies": then_written(lambda x, t: F.nll_loss(x.mT, t), 0),
    "logits of an image": then_written(lambda x, t: F.nll_loss(x.mT[..., None], t[..., None]), 0),
    "targets of an image": then_written(lambda x, t: F.nll_loss(x.mT[:, :, 1:, None], t[:, 1:, None]), 1),
    "a slice that torch copies": then_written(lambda x, t: torch.einsum("btv,btv->bt", *[x[:, 1:]] * 2).mean(), 0),
    "a slice that it does not": then_written(lambda x, t: x[:, 1:].logsumexp(-1).mean(), 0),
    "under the user's hooks": mutation_allowed,
    "the result": lambda x, t: x.logsumexp(-1).mul_(2).mean(),
    "a result that is not saved": lambda x, t: x.sum(-1).mul_(2).mean(),
    "its indices": indices_written,
    "the weights of the classes": weights_written,
}


def is_caught(model, loss):
    value = loss(model(batch()), batch())
    try:
        value.backward()
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        return True
    return False


def test_a_write_before_backward_is_an_error_where_torch_has_one():
    def rank():
        expected = {name: is_caught(Model(), loss) for name, loss in WRITES.items()}
        assert set(expected.values()) == {True, False}
        _, model, _ = prepared(Model(), placement="auto", device_memory=TIGHT)
        assert {name: is_caught(model, loss) for name, loss in WRITES.items()} == expected

    spawn(rank, 1)
