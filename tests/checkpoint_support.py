"""A job that has one of everything that a checkpoint holds."""

import collections
import random

import torch
from torch import nn

import zcore

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, amsgrad=False),
    "adafactor": lambda parameters: torch.optim.Adafactor(parameters, lr=0.05),
    "whole": lambda parameters: Whole(parameters, lr=0.05, momentum=0.9),
}
NOTES = {"epoch": 3, (1, "a"): [1.5, float("inf"), None, b"\0"], "seen": collections.Counter("aab"), "tags": {"x"}}
NOTES["history"] = collections.defaultdict(list, loss=[2.0])


class Whole(torch.optim.SGD):
    zcore_update = "whole"


class Net(nn.Module):
    def __init__(self, dropout=0.0, width=5):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, width), nn.Linear(width, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.frozen, self.unused = nn.Linear(width, width).requires_grad_(False), nn.Linear(1, 1)
        self.turned, self.gain = nn.Parameter(torch.randn(width, width).T), nn.Parameter(torch.tensor(1.5))
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("shift", torch.linspace(0, 1, width), persistent=False)

    def forward(self, tokens):
        self.calls += 1
        x = self.frozen(self.embedding(tokens)) @ self.turned
        return self.head(self.dropout(x.tanh() * self.gain + self.shift.to(x.dtype))).float()


class Job:
    """With no settings it is plain PyTorch."""

    def __init__(self, settings=None, optimizer="adamw", seed=0, make=Net):
        torch.manual_seed(seed)
        self.engine, self.model = None if settings is None else zcore.launch(**settings), make()
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 4], 0.5)
        if self.engine:
            self.engine.prepare(self.model, self.optimizer)
        self.objects = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler, "notes": {}}

    def train(self, steps, randomly=False):
        """Unless `randomly`, every rank has the same batch, so that any number of them give one result."""
        for _ in range(steps):
            step = self.scheduler.last_epoch
            tokens = torch.randint(11, (random.randint(3, 6),)) if randomly else (torch.arange(4) * 3 + step) % 11
            tokens = tokens.to(self.engine.device if self.engine else "cpu")
            loss = nn.functional.cross_entropy(self.model(tokens), tokens.flip(0))
            self.engine.backward(loss) if self.engine else loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
        return self

    def save(self, path):
        self.engine.save(path, **self.objects)
        return self

    def load(self, path):
        self.engine.load(path, **self.objects)
        return self

    def state(self):
        return self.model.state_dict(), self.optimizer.state_dict()["state"], self.optimizer.param_groups[0]["lr"]
