"""The transform hook, and the pickles that a prepared model leaves."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import zcore
from support import ROOT, prepared, stack, train
from zcore_zoo import spawn


class Noting(zcore.Transform):
    def __init__(self, name, notes):
        self.name, self.notes = name, notes

    def adapt(self, model):
        self.notes.append((self.name, "adapt", type(model[0][0].weight) is nn.Parameter))

    def prepared(self, model):
        self.notes.append((self.name, "prepared", type(model[0][0].weight) is nn.Parameter))

    def after_forward(self, graph):
        parameters = [each for node in graph.nodes if (each := graph.parameter_at(node)) is not None]
        self.notes.append((self.name, "forward", len(parameters)))

    def close(self):
        self.notes.append((self.name, "close"))


def test_transforms_are_called_in_their_order_and_closed_in_reverse():
    def rank():
        notes = []
        engine, model, optimizer = prepared(transforms=[Noting("a", notes), Noting("b", notes)])
        train(model, optimizer)
        with torch.no_grad():
            model(torch.ones(8))
        engine.close()
        return notes

    calls = [(name, *call) for call in (("adapt", True), ("prepared", False), ("forward", 8)) for name in "ab"]
    assert spawn(rank, 2) == [[*calls, ("b", "close"), ("a", "close")]] * 2


def test_a_transform_can_keep_a_layer_in_fp32():
    class KeepTheFirst(zcore.Transform):
        def kept_in_fp32(self, module, low):
            return ["0.0"] if len(list(module.children())) == 4 else []

    def rank():
        _, model, _ = prepared(precision="bf16", transforms=KeepTheFirst())
        return [layer[0].weight.dtype for layer in model]

    assert spawn(rank, 1) == [[torch.float32, *[torch.bfloat16] * 3]]


def test_a_wrong_or_unequal_list_is_refused():
    def rank(rank):
        with pytest.raises(zcore.ZcoreError, match=r'transforms "tied_embedding" is not installed.*"tied_embeddings"'):
            zcore.launch(transforms=["tied_embedding"])
        with pytest.raises(zcore.ZcoreError, match=r"which is not a zcore\.Transform"):
            zcore.launch(transforms=[nn.Tanh()])
        with pytest.raises(zcore.ZcoreError, match="disagree at launch, on transforms"):
            zcore.launch(transforms=[zcore.Transform()] * rank)

    spawn(rank, 2)


def test_a_model_that_release_0_1_pickled_opens_as_a_plain_one():
    """It is `stack()`, prepared and then given to `torch.save` whole."""
    model = torch.load(ROOT / "tests/pickles/model-0.1.pt", weights_only=False)
    assert_close(model(torch.ones(8)), stack()(torch.ones(8)))
    model.load_state_dict(model.state_dict())
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
