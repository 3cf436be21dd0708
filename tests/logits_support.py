"""A model whose logits are far larger than all else, and the losses that people compute from them."""

import torch
import torch.nn.functional as F
from torch import nn

BATCH, LENGTH, WIDTH, VOCABULARY = 4, 128, 8, 1000
LOGITS = BATCH * LENGTH * VOCABULARY * 4
TIGHT, FITS_ONCE_OR_TWICE = LOGITS * 3 // 4, 7 * LOGITS


class Model(nn.Module):
    def __init__(self, head=lambda self, hidden: self.head(hidden), tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head, self.run_head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY), head
        self.temperature = nn.Parameter(torch.tensor(1.5))
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.run_head(self, self.embedding(tokens).tanh())


def batch(seed=0, device="cpu"):
    return torch.randint(VOCABULARY, (BATCH, LENGTH), generator=torch.Generator().manual_seed(seed)).to(device)


def cross_entropy(logits, tokens, **options):
    return F.cross_entropy(logits.flatten(0, 1), tokens.flatten(), **options)


def some_ignored(tokens, index=-100):
    return tokens.masked_fill(tokens % 3 == 0, index)


def class_weights(tokens):
    return torch.linspace(0.1, 2, VOCABULARY, device=tokens.device)


def scaled_in_place(logits, tokens):
    logits /= 3
    return cross_entropy(logits.add_(class_weights(tokens)), tokens)


def a_slice_scaled_in_place(logits, tokens):
    return cross_entropy(logits[:, :-1].div_(0.7), tokens[:, 1:])


def parts_written(logits, tokens):
    before = logits[:, 1:]
    logits[..., 5] = -3.0
    logits[1:3, 4:, 10:500] /= 1 + tokens[1:3, 4:, None] / 999
    logits.transpose(1, 2)[0].mul_(0.5)
    logits[..., 6] = tokens / 999
    logits[2, :, 7] += logits[3, :, 8]
    return cross_entropy(before, tokens[:, 1:])


def banned_and_padded(logits, tokens):
    logits[..., [0, 3, 3]] = -5.0
    logits[tokens % 7 == 0] = 0
    logits[1, :, class_weights(tokens) > 1.9] = torch.tensor(-2.0)
    return cross_entropy(logits.index_fill_(-1, tokens[0, :9], -1), tokens)


def expected_value(logits, tokens):
    probabilities, values = logits.softmax(-1), class_weights(tokens)
    return ((probabilities @ values) * torch.einsum("...v,v->...", probabilities, values)).mean()


def entropy_by_products(logits, tokens):
    probabilities = logits.softmax(-1)
    first = torch.einsum("btv, btv -> bt", probabilities, logits.log_softmax(-1))
    return (torch.linalg.vecdot(probabilities, logits) - first).mean()


def centred(logits, tokens):
    centre = class_weights(tokens)
    loss = (logits - centre).logsumexp(-1).mean()
    centre.zero_()
    return loss


def few(logits):
    return logits[..., 5].std() + logits.abs().max() + max(logits[0, -1].tolist())


def entropy(logits, tokens):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()


LOSSES = {
    "cross entropy": cross_entropy,
    "sum": lambda x, t: cross_entropy(x, some_ignored(t), reduction="sum") / 500,
    "none": lambda x, t: (cross_entropy(x, some_ignored(t), reduction="none") * t.flatten() / 999).mean(),
    "every option": lambda x, t: cross_entropy(
        x, some_ignored(t, 7), weight=class_weights(t), ignore_index=7, label_smoothing=0.2
    ),
    "the module, with classes second": lambda x, t: nn.CrossEntropyLoss()(x.transpose(1, 2), some_ignored(t)),
    "probabilities": lambda x, t: cross_entropy(x, t) + F.cross_entropy(x[0], x[1].detach().softmax(-1)),
    "targets in bytes": lambda x, t: cross_entropy(x, (t % 200).to(torch.uint8)),
    "nll": lambda x, t: F.nll_loss(F.log_softmax(x.view(-1, VOCABULARY), dim=1), t.view(-1), class_weights(t)),
    "shifted": lambda x, t: cross_entropy(x[..., :-1, :].contiguous(), t[..., 1:]),
    "cast, scaled and capped": lambda x, t: cross_entropy((x.double() / 2).tanh().mul(2).float(), t),
    "scaled in place": scaled_in_place,
    "a slice scaled in place": a_slice_scaled_in_place,
    "parts written": parts_written,
    "banned and padded": banned_and_padded,
    "scaled with classes second": lambda x, t: F.cross_entropy(x.mT.double() * class_weights(t)[:, None], t).float(),
    "scaled with the sequence first": lambda x, t: cross_entropy((x.transpose(0, 1) * 2).transpose(0, 1), t),
    "beside new tensors": lambda x, t: x.new_ones(()) * cross_entropy(x + torch.ones_like(x[0, 0]), t),
    "a part of the vocabulary": lambda x, t: cross_entropy(x[..., 10:900], t % 890),
    "masked rows": lambda x, t: F.cross_entropy(x[t % 5 > 0], t[t % 5 > 0]),
    "masked columns": lambda x, t: cross_entropy(x.masked_fill(class_weights(t) > 1.9, -1e4), t % 900),
    "masked in place": lambda x, t: cross_entropy(F.hardswish(x.masked_fill_(t[..., None] > 900, 1), inplace=True), t),
    "a factor for each sample": lambda x, t: cross_entropy(x * (1 + t[:, :1, None] / 999), t),
    "gather": lambda x, t: -x.log_softmax(-1).gather(2, t[..., None]).mean(),
    "take along": lambda x, t: -torch.take_along_dim(x.log_softmax(-1), t[..., None], dim=-1).mean(),
    "index": lambda x, t: -x.flatten(0, 1).log_softmax(1)[torch.arange(t.numel()), t.flatten()].mean(),
    "logsumexp": lambda x, t: (torch.logsumexp(x, dim=-1, keepdim=True) - torch.gather(x, -1, t[..., None])).mean(),
    "sample by sample": lambda x, t: torch.stack([each.logsumexp(-1) for each in x]).square().mean() / 50,
    "argmax": lambda x, t: cross_entropy(x, t) + x.argmax(-1).float().mean() + x.max(-1).values.mean(),
    "top k": lambda x, t: x.topk(3).values.mean() + x.mean(),
    "entropy": entropy,
    "entropy by products": entropy_by_products,
    "expected value": expected_value,
    "nothing but ignored targets": lambda x, t: cross_entropy(x, torch.full_like(t, -100)).nan_to_num(),
    "squared error": lambda x, t: F.mse_loss(x, x.detach().tanh()),
    "a centre that moves before backward": centred,
    "a few values": lambda x, t: cross_entropy(x, t) * x[0, 0, 0].item() + few(x.detach()),
    "a distribution": lambda x, t: torch.distributions.Categorical(logits=x).entropy().mean(),
    "divergence": lambda x, t: F.kl_div(x.log_softmax(-1), (x.detach() * 2).softmax(-1), reduction="batchmean") / 99,
}


def gradients(model):
    return {name: each.grad.cpu().clone() for name, each in model.named_parameters() if each.grad is not None}


def each_of(cases, check):
    """One process runs them all, since starting it takes longer than they do."""
    for name, case in cases.items():
        try:
            check(case)
        except Exception as error:
            error.add_note(f"In the case: {name}")
            raise
