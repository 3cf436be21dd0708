"""The kit has teeth: each planted fault fails it, whatever the model, and is named. Sound strategies pass."""

import json

import pytest
from planted import offloads, placements, shardings, topologies

from zcore._cli import main
from zcore_zoo import compare, conformance, spawn
from zcore_zoo._kit.checks import adam, checks

test_the_default_placement = pytest.mark.sample(2)(conformance("placement", models="simple_net"))
test_the_default_topology = pytest.mark.sample(2)(conformance("topology", "data", models="simple_net", ranks=[3]))

MODULES = {"sharding": shardings, "offload": offloads, "placement": placements, "topology": topologies}
# The strategy, a check that it fails, and what that says.
FAULTS = {
    "sharding": [
        ("NoAveraging", "reduce_sums_over_ranks-2", "The sum over all ranks, which the engine turns into the average"),
        ("NoAveraging", "simple_net-stage", "the gradient .* the reduction is at fault"),
        ("AveragesTwice", "simple_net-stage", "0.5 times what it should be, as when it is not averaged"),
        ("HalvesWithAVastTolerance", "reduce_sums_over_ranks-2", "The sum over all ranks"),
        ("StaleGather", "gather_restores_current_values-2", "is the gather stale"),
        ("StaleGather", "simple_net-stage", "the weight .* at step 0 .* a gather is stale"),
        ("LostPadding", "shards_are_flat_and_padded-2", "padding makes it ceil"),
        ("Leak", "memory_is_flat", r"Memory leaks: \d+ more bytes"),
        ("MissingWait", "simple_net-stage", "the loss at step 0 .* a gather is wrong"),
        ("UsesTheGlobalRank", "contract_on_subgroups", "That was on a subgroup"),
        ("OneBufferForEachSize", "any_order-2", "do they share a buffer"),
        ("SumsInHalfPrecision", "is_lost-2", "A sum, which loses digits"),
        ("HidesOverflows", "is_lost-2", "fp16 would miss an overflow"),
    ],
    "offload": [
        ("ClimbsTheLoss", "adamw-fp32", "after step 0, .* It has moved the wrong way"),
        ("ClimbsWithAVastTolerance", "adamw-fp32", "its tolerance allows 0.5. It has moved the wrong way"),
        ("LeavesTheWorkingWeights", "adamw-bf16", "The working weight .* after step 0, .* must write `shard.working`"),
        ("IgnoresClipping", "adamw-fp32", "after step 3, the first with clipping"),
        ("RemembersTheFirstRate", "adamw-fp32", "after step 2, the first after a schedule"),
        ("HasOneGroup", "adamw-fp32", "after step 0, the first, with two groups"),
        ("CountsStepsForAll", "adamw-fp32", "after step 5, the first after some parameters missed one"),
        ("KeepsStateToItself", "adamw-fp32", "after step 8, the first after a save, and a load into a new engine"),
        ("RefreshesOnlyTheRate", "adamw-fp32", "after step 10, .* has changed the momentum"),
        ("ScalesTheGradientInPlace", "adamw-fp32", "after step 11, .* must not write to `shard.grad`"),
        ("KeepsItsOwnMasters", "adamw-fp32", "after step 12, .* other weights were loaded"),
        ("WidensWhatItsTierHolds", "tiers_give_back", r'A slot in "far" .* torch.bfloat16 reads as .* torch.float32'),
        ("IgnoresMaximize", "sgd_with_rarer", "It has moved the wrong way"),
        ("RoundsStateAndDoesNotSay", "sgd-fp32", "after step 1, the first to use the optimizer's state"),
        ("RoundsMastersToo", "sgd-bf16", "after step 0, .* its tolerance allows 0.016"),
        ("SkipsAShard", "simple_net-stage", "the weight embedding.weight at step 0 .* the update"),
    ],
    "placement": [
        ("NeverSubtracts", "totals", r'puts \d+ bytes in "device"'),
        ("ForgetsTheState", "totals", r"puts \d+ bytes in .*states"),
        ("ForgetsTheMasters", "totals", r"puts \d+ bytes in .*masters"),
        ("KeepsWeightsWholeForFree", "totals", r'puts \d+ bytes in "device" \(whole weights'),
        ("TakesTheHostToBeEndless", "totals", r'puts \d+ bytes in "host"'),
        ("IgnoresWhatItReserves", "totals", "where `budget.room` is"),
        ("AnswersOnlyOnce", "many_units-stage3", r"placed \d+ units, but there are \d+.* in step 1"),
        ("DividesByTheGradients", "many_units-stage3", "ZeroDivisionError.* at prepare"),
        ("DropsKeywords", "many_units-stage3", ""),
    ],
    "topology": [
        ("LeavesOutTheOddRank", "3ranks", "name each of the 3 ranks once"),
        ("HasAShortLastRow", "3ranks", "name each of the 3 ranks once"),
        ("NamesOnlyItsOwnPair", "4ranks", "name each of the 4 ranks once"),
        ("AveragesTheReplicasAgain", "4ranks", "the gradient .* at step 0 .* 0.5 times what it should be"),
        ("StartsWithItsOwnRank", "many_units", "disagree at prepare, on the topology's meshes"),
        ("KeepsEachOutput", "memory_is_flat", "Memory leaks"),
    ],
}
SOUND = [("offload", "OwnAdamW"), ("offload", "RoundsState"), ("placement", "Greedy"), ("topology", "Pairs")]
SOUND += [("topology", "Fours")]


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    from zcore._kernel.registry import Plugin, Registry

    read, provides = Registry.__init__, {kind: {} for kind in FAULTS}
    for kind, name in [*SOUND, *((each, fault[0]) for each in FAULTS for fault in FAULTS[each])]:
        provides[kind][name] = getattr(MODULES[kind], name)

    def with_one_more(self):
        read(self)
        self.plugins.append(Plugin("third-party", "1", "planted", provides))

    monkeypatch.setattr(Registry, "__init__", with_one_more)


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize(
    ("kind", "name", "check", "message"),
    [pytest.param(kind, *fault, id="-".join(fault[:2])) for kind in FAULTS for fault in FAULTS[kind]],
)
def test_a_planted_fault_is_caught_and_laid_to_its_strategy(kind, name, check, message):
    found = checks(kind, name, models="simple_net", device="sim" if name == "MissingWait" else "cpu")
    with pytest.raises(AssertionError, match=f'(?s)The {kind} "{name}" is at fault.*{message}'):
        next(each for each in found if check in each.id).run()


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize(("kind", "name"), SOUND)
def test_a_sound_strategy_passes_and_what_was_skipped_is_said(kind, name, capsys):
    assert main(["check", kind, name, "--models", "nested_model"]) == 0, capsys.readouterr().out
    output = capsys.readouterr().out
    assert ("3ranks\n      It was skipped because it refuses this: 3 ranks do not" in output) == (name == "Pairs")
    assert output.endswith("0 failed, 2 skipped\n" if kind == "topology" else "0 failed\n"), output


def test_a_tolerance_takes_no_check_from_an_offload():
    exact, lossy = ([(c.id.split("-", 2)[2], c.skipped) for c in checks("offload", n)] for n in ("none", "RoundsState"))
    assert exact == lossy and not any(skipped for _, skipped in lossy)


def test_a_stale_working_weight_is_laid_to_the_update_in_any_model():
    stale = {"offload": offloads.LeavesTheWorkingWeights(), "precision": "bf16", "optimizer": adam}
    with pytest.raises(AssertionError, match=r"the working weight \S+ at step 0 .* Its master was updated"):
        spawn(lambda: compare("simple_net", **stale), 2)


@pytest.mark.slow
def test_the_command_reports_each_failure(capsys):
    assert main(["check", "offload", "ClimbsTheLoss", "--models", "nested_model", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    failed = [check["id"] for check in result["checks"] if not check["passed"]]
    assert len(failed) == result["failed"] == 4 and all("adam" in name for name in failed)


def test_the_command_names_an_unknown_strategy(capsys):
    assert main(["check", "sharding", "missing"]) == 2
    assert 'sharding "missing" is not installed' in capsys.readouterr().err
