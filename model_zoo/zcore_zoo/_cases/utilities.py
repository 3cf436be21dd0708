"""torch.nn.utils and torch.optim.swa_utils."""

import warnings
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import swa_utils

from zcore_zoo._cases.stack import AfterStep, BeforeStep, Net, Stack


class Parametrized(Stack):
    """Weights are computed by `torch.nn.utils.parametrize`."""

    tags = ("fp32_only",)

    def model(self) -> Net:
        net = Net(self.route)
        parametrizations.weight_norm(net.blocks[0][0])
        parametrizations.spectral_norm(net.blocks[1][0])
        parametrizations.orthogonal(net.blocks[2][0], orthogonal_map="cayley")
        return net


class ParametrizedAfterPrepare(AfterStep):
    """A parametrization is added during training."""

    tags = ("edits",)

    def after(self, model: Any) -> None:
        if self.now == 0:
            parametrize.register_parametrization(model.head, "weight", nn.Tanh())
        if self.now == 1:
            parametrize.remove_parametrizations(model.head, "weight")


class ReparametrizedByHooks(Stack):
    """The older utilities, which compute a weight in a hook."""

    tags = ("fp32_only", "cpu_only")

    def model(self) -> Net:
        net = Net(self.route)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            nn.utils.weight_norm(net.blocks[0][0])
        nn.utils.spectral_norm(net.blocks[1][0])
        prune.l1_unstructured(net.blocks[2][0], "weight", 0.3)
        return net


class PrunedAfterPrepare(AfterStep):
    """A weight is pruned during training."""

    tags = ("edits",)

    def after(self, model: Any) -> None:
        if self.now == 0:
            prune.ln_structured(model.blocks[0][0], "weight", 0.3, n=2, dim=0)
        if self.now == 1:
            prune.remove(model.blocks[0][0], "weight")


class AsOneVector(AfterStep):
    """All weights are read and written as one vector."""

    tags = ("edits",)

    def after(self, model: Any) -> Tensor:
        vector = nn.utils.parameters_to_vector(model.parameters())
        nn.utils.vector_to_parameters(vector / 2, model.parameters())
        return vector


class ClippedInEveryWay(BeforeStep):
    """Each of torch's own ways to clip."""

    def before(self, trainer: Any) -> Tensor:
        first, second, third = (list(layer.parameters()) for layer in trainer.model.blocks)
        nn.utils.clip_grad_value_(first, 0.01)
        nn.utils.clip_grad_norm_(second, 0.01, norm_type=float("inf"))
        foreach = self.device.type != "sim"
        return nn.utils.clip_grad_norm_(third, 0.01, foreach=foreach) + trainer.clip(0.1)


class AveragedWeights(AfterStep):
    """A running average of the model is kept beside it."""

    tags = ("fp32_only",)

    def after(self, model: Any) -> Tensor:
        if self.now == 0:
            self.average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
        self.average.update_parameters(model)
        return self.average(self.batch())
