"""The list of checks for a strategy: those of its kind, which are always made, and then the zoo's entries."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist

import zcore
from zcore_zoo._case import Case
from zcore_zoo._compare import compare
from zcore_zoo._kit import KINDS, budgets, contract, memory, tiers, updates
from zcore_zoo._kit.check import Body, Check, unless_it_refuses
from zcore_zoo._kit.units import ManyUnits, ManyUnitsTwice
from zcore_zoo._registry import Entry, model_zoo

_CONTRACT_SECONDS = 60  # a collective that some ranks do not join never ends
_NOT_ON_SHARED_BATCHES = {
    "own_routes": "each of its ranks takes a route of its own, and ranks that share a batch must take the same",
    "attention_dropout": "ranks that divide attention drop other weights of it than one rank would",
    "activation_hooks": "ranks that divide a tensor have no whole gradient of it to give to a hook",
    "autocast": "ranks that divide a sum each round their part of it to bf16, and the entry is held to fp32's digits",
}


def adam(parameters: Any) -> torch.optim.Optimizer:
    # With the default eps, a gradient that is zero but for rounding would move its weight by a whole step.
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, weight_decay=0.1)


@attrs.frozen
class _Subject:
    """The strategy that is under test."""

    kind: str
    table: Mapping[str, Any]
    make: Callable[[], Any]
    instance: Any
    device: str
    ranks: Sequence[int]
    sharding: str | None
    """The one to run beside another kind. None if there is none, so that only one rank can run."""

    @property
    def settings(self) -> dict[str, Any]:
        beside: dict[str, Any] = {} if self.sharding is None else {"sharding": self.sharding}
        return beside | {self.kind: self.table, "device": self.device}

    @property
    def tag(self) -> str | None:
        return getattr(self.instance, "zoo_tag", None)

    @property
    def sample(self) -> Entry | None:
        """For a strategy that suits only some models: one of those."""
        return None if self.tag is None else next(iter(model_zoo.get_sub_registry(self.tag).values()))

    def check(self, name: str, ranks: int, body: Body, **options: Any) -> Check:
        if ranks > 1 and self.sharding is None:
            options["skipped"] = "several ranks need a sharding plugin. Install one, such as zcore-shard-bucket."
        title = self.table["name"]
        return Check(f"{self.kind}-{title}-{name}", f'{self.kind} "{title}"', ranks, body, self.device, **options)

    def training(self, entry: str | type[Case], **extra: Any) -> Body:
        return functools.partial(compare, entry, under_test=self.kind, **self.settings | extra)

    def training_of_units(self, case: type[Case], **extra: Any) -> Body:
        """With each module as a unit. The sample stands in for a case of the kit's own."""
        if (sample := self.sample) is None:
            return self.training(case, unit_size=0, **extra)
        options = self.settings | extra | {"unit_size": 0, "under_test": self.kind}
        return functools.partial(_unclipped_at_first, sample.name, **options)

    def optionally(self, body: Body) -> Body:
        if self.kind == "topology":
            body = functools.partial(_if_the_ranks_divide, self.make, body)
        return functools.partial(unless_it_refuses, body, type(self.instance).__module__)


def _shared_sizes(topology: zcore.TopologyStrategy, ranks: int) -> list[int | None]:
    """Of the axes along which it has ranks share a batch. None takes the ranks that are left."""
    return [axis.size for axis in topology.named_axes([0] * ranks) if axis.shares_batch and axis.size != 1]


def _if_the_ranks_divide(make: Callable[[], Any], body: Body) -> str | None:
    """The engine refuses other numbers on the topology's behalf."""
    ranks = dist.get_world_size()
    size = math.prod(size or 1 for size in _shared_sizes(make(), ranks))
    return f"it shares each batch among {size} ranks, which does not divide {ranks}" if ranks % size else body()


def _unclipped_at_first(entry: str, **options: Any) -> None:
    """Clipping would hide a wrongly scaled gradient."""
    case: Any = model_zoo[entry].case

    def step(self: Any, trainer: Any, number: int) -> Any:
        self.clip = case.clip if number else None
        return case.step(self, trainer, number)

    compare(type(case.__name__, (case,), {"step": step}), **options)


def checks(
    kind: str,
    strategy: str | Mapping[str, Any],
    *,
    models: str | None = None,
    ranks: Sequence[int] = (2,),
    device: str = "cpu",
    exhaustive: bool = False,
) -> list[Check]:
    """Unless `exhaustive`, each entry runs once, and the stages and numbers of ranks take turns."""
    table = {"name": strategy} if isinstance(strategy, str) else dict(strategy)
    if kind not in KINDS:
        raise zcore.ZcoreError(f'"{kind}" is no kind of strategy. The kinds: {", ".join(KINDS)}.')
    if table["name"] not in (known := zcore.installed(kind)):
        raise zcore.ZcoreError(f'{kind} "{table["name"]}" is not installed (installed: {", ".join(known) or "none"}).')
    make = functools.partial(known[table["name"]], **{key: value for key, value in table.items() if key != "name"})
    shardings = zcore.installed("sharding")
    sharding = next((name for name in ("bucket", "tensor", *shardings) if name in shardings), None)
    subject = _Subject(kind, table, make, make(), device, ranks if sharding else [1], sharding)
    required = [*_of_every_kind(subject), *_of_the_zoo(subject, models, exhaustive)]
    if kind == "topology":  # which may need another number of ranks than the one that was asked for
        others = (4, 3, 6, 8) if sharding else ()
        required = [attrs.evolve(each, body=subject.optionally(each.body), else_on=others) for each in required]
    return [required[0], *_OF_A_KIND[kind](subject), *required[1:]]


def _of_a_sharding(subject: _Subject) -> Iterator[Check]:
    for rule, size in itertools.product(contract.RULES, sorted({1, 2, 3, *subject.ranks})):
        body = functools.partial(contract.on_all_ranks, rule, subject.make, subject.device)
        yield subject.check(f"{rule.__name__}-{size}ranks", size, body, timeout=_CONTRACT_SECONDS)
    body = functools.partial(contract.on_subgroups, subject.make, subject.device)
    yield subject.check("contract_on_subgroups-4ranks", 4, body, timeout=_CONTRACT_SECONDS)
    pairs = {"name": "hybrid", "size": 2}
    yield subject.check("training_on_subgroups-4ranks", 4, subject.training(ManyUnits, topology=pairs, unit_size=0))


def _of_an_offload(subject: _Subject) -> Iterator[Check]:
    def body(make: Any, precision: str) -> Body:
        return functools.partial(updates.updates_are_plain_pytorchs, make, subject.settings | {"precision": precision})

    size = max(subject.ranks)
    for (name, make), precision in itertools.product(updates.OPTIMIZERS.items(), ("fp32", "bf16")):
        yield subject.check(f"updates-{name}-{precision}", size, body(make, precision))
    yield subject.check("updates-adamw-fp16", size, subject.optionally(body(updates.OPTIMIZERS["adamw"], "fp16")))
    for name, make in updates.RARER.items():
        yield subject.check(f"updates-{name}-fp32", size, subject.optionally(body(make, "fp32")))
    rule = tiers.tiers_give_back_what_they_hold
    yield subject.check(rule.__name__, size, functools.partial(rule, subject.make, subject.settings))


def _of_a_placement(subject: _Subject) -> Iterator[Check]:
    for rule in (budgets.totals_fit_the_budget, budgets.trains_within_a_budget):
        yield subject.check(rule.__name__, max(subject.ranks), functools.partial(rule, subject.settings))


def _of_a_topology(subject: _Subject) -> Iterator[Check]:
    sample = subject.sample
    for size in sorted({1, 3, 4} - {*subject.ranks}):
        body = subject.optionally(subject.training_of_units(ManyUnits))
        yield subject.check(f"another_number_of_ranks-{size}ranks", size, body, entry=sample)


def _of_activations(subject: _Subject) -> Iterator[Check]:
    rule = budgets.activations_fit_the_budget
    yield subject.check(rule.__name__, max(subject.ranks), functools.partial(rule, subject.settings))


_OF_A_KIND = dict(
    zip(KINDS, (_of_a_sharding, _of_a_placement, _of_an_offload, _of_a_topology, _of_activations), strict=True)
)


def _of_every_kind(subject: _Subject) -> Iterator[Check]:
    sample, size, leaks = subject.sample, max(subject.ranks), memory.memory_is_flat_and_given_back
    body = functools.partial(leaks, sample.name if sample else "simple_net", subject.settings)
    yield subject.check(leaks.__name__, size, body, entry=sample)
    for case, stage in ((ManyUnitsTwice, 3), (ManyUnits, 2), (ManyUnits, 1)):
        training = subject.training_of_units(case, stage=stage)
        yield subject.check(f"many_units-stage{stage}-{size}ranks", size, training, entry=sample)


def _of_the_zoo(subject: _Subject, models: str | None, exhaustive: bool) -> Iterator[Check]:
    entries = model_zoo.get_sub_registry(models) if models else model_zoo
    suited = [entry for entry in entries.values() if subject.tag is None or subject.tag in entry.tags]
    if left_out := len(entries) - len(suited):
        reason = f'it suits only entries with the tag "{subject.tag}", which leaves out {left_out}'
        yield subject.check("other_entries", 1, lambda: None, skipped=reason)
    shapes, turn = list(itertools.product(subject.ranks, (3, 2, 1))), 0
    for entry, (label, extra) in ((each, run) for each in suited for run in _runs(subject, each)):
        if reason := _reason_to_skip(subject, entry, label, is_chosen=bool(models)):
            yield subject.check(f"{entry.name}-{label}".rstrip("-"), 1, lambda: None, skipped=reason)
            continue
        for size, stage in shapes if exhaustive else [shapes[(turn + turn // len(shapes)) % len(shapes)]]:
            training = subject.training(entry.name, **extra, stage=stage)
            yield subject.check(f"{entry.name}-{label}stage{stage}-{size}ranks", size, training, entry=entry)
        turn += 1


def _runs(subject: _Subject, entry: Entry) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "", {}
    if "model" in entry.tags and "checkpointed" not in entry.tags:
        yield "adam-", {"optimizer": adam}
        if "fp32_only" not in entry.tags:
            # A topology may round a gradient in another place. From then on a router can break a tie the other way.
            may_reroute = subject.kind == "topology" and "moe" in entry.tags
            yield "bf16-", {"precision": "bf16"} | ({"steps": 1} if may_reroute else {})


def _reason_to_skip(subject: _Subject, entry: Entry, label: str, is_chosen: bool) -> str:
    if subject.device != "cpu" and "cpu_only" in entry.tags:
        return "plain PyTorch can run it only on the CPU"
    if subject.kind == "topology" and _shared_sizes(subject.instance, max(subject.ranks)):
        return next((reason for tag, reason in _NOT_ON_SHARED_BATCHES.items() if tag in entry.tags), "")
    if subject.kind == "sharding" and subject.instance.tolerance:
        if label:
            return "the error of a lossy sharding's gathers has no bound under Adam, or after a further rounding"
        if "moe" in entry.tags or not (is_chosen or "model" in entry.tags):
            return "a router's argmax, or a sign in a loop of its own, can turn a lossy sharding's error into anything"
    return ""
