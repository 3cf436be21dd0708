"""The kit gives ranks that share a batch the same data, and catches what goes wrong between them."""

import pytest
import torch
import torch.distributed as dist
from planted import shared_batches

from zcore_zoo import Case, compare, model_zoo, spawn
from zcore_zoo._kit.checks import checks

FAULTS = {
    "SumsOverThePair": "the gradient .* at step 0 .* 2 times what it should be.* needs no further factor",
    "AttendsToItsOwnTokens": "the loss at step 0 .* must get the loss of all of it",
    "KeepsItsOwnLoss": "the loss at step 0 .* must get the loss of all of it",
    "AveragesTheMeans": "the loss at step 0",
}


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    from zcore._kernel.registry import Plugin, Registry

    read = Registry.__init__
    provides = {name: getattr(shared_batches, name) for name in ["DividesTheRows", "DividesTheTokens", *FAULTS]}

    def with_one_more(self):
        read(self)
        self.plugins.append(Plugin("third-party", "1", "planted", {"topology": provides}))

    monkeypatch.setattr(Registry, "__init__", with_one_more)


def check_of(topology, part, models="attention_net"):
    return next(each for each in checks("topology", topology, models=models) if part in each.id)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught_and_laid_to_its_topology(name):
    with pytest.raises(AssertionError, match=f'The topology "{name}" is at fault.*{FAULTS[name]}'):
        check_of(name, "many_units-stage3").run()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DividesTheRows", "DividesTheTokens"])
def test_a_sound_topology_passes_in_two_groups(name):
    assert check_of(name, "4ranks").run() is None


@pytest.mark.slow
def test_ranks_that_do_not_divide_into_its_groups_are_skipped():
    assert check_of("DividesTheRows", "3ranks").run() == "it shares each batch among 2 ranks, which does not divide 3"


def test_a_group_has_one_batch_and_a_divided_result_is_compared_whole():
    batches = []

    class Recorded(Case):
        steps = 1

        def model(self):
            return torch.nn.Linear(7, 3)

        def step(self, trainer, step):
            batches.append(self.batch())
            output = trainer.model(batches[-1])
            trainer.backward(self.criterion(output))
            trainer.step()
            return output

    def rank():
        compare(Recorded, topology=shared_batches.DividesTheRows())
        own = torch.randn(5, 7, generator=torch.Generator().manual_seed(100 + dist.get_rank() // 2))
        torch.testing.assert_close(batches, [own, own])

    spawn(rank, 4)


@pytest.mark.parametrize("tag", ["own_routes", "attention_dropout", "activation_hooks", "autocast"])
def test_an_entry_that_cannot_apply_is_left_out_by_its_tag_and_only_where_batches_are_shared(tag, monkeypatch):
    monkeypatch.setattr(model_zoo, "_entries", dict(model_zoo))
    model_zoo.register_case(type("Tagged", (Case,), {"tags": (tag,)}))
    assert "ranks that" in check_of("DividesTheRows", "tagged", models="tagged").skipped
    assert check_of("data", "tagged", models="tagged").skipped is None
