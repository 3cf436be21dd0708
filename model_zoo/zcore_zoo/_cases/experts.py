"""Mixtures of experts with loads that are far from even."""

from typing import Any

import torch
from torch import Tensor, nn

from zcore_zoo._case import Case
from zcore_zoo._models import language


class ExpertsWithUnevenBatches(Case):
    """Rank 0 has two tokens, so most experts get none from it."""

    backwards, clip = 2, 1.0
    tags = ("transformers", "moe")
    requires = (language.requirement("mixtral"),)

    def model(self) -> nn.Module:
        return language.build("mixtral")

    def data(self) -> dict[str, Tensor]:
        return dict.fromkeys(("input_ids", "labels"), self.tokens())

    def tokens(self) -> Tensor:
        return torch.randint(3, language.VOCABULARY, (1, 2 + 7 * self.rank), generator=self.random)

    def criterion(self, output: Any) -> Tensor:
        return output.loss


class ExpertsThatStayIdle(ExpertsWithUnevenBatches):
    """All tokens are alike, so two experts of a layer get them all."""

    backwards = 1

    def tokens(self) -> Tensor:
        return torch.full((2, 5), 9)
