"""The list of checks for a strategy: strategies x models x checks."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

import zcore
from zcore_zoo import simdevice
from zcore_zoo._compare import compare
from zcore_zoo._kit import KINDS, contract, memory
from zcore_zoo._registry import Entry, model_zoo
from zcore_zoo._spawn import spawn


@attrs.frozen
class Check:
    """One test of the kit, and the ranks that it needs."""

    id: str
    ranks: int
    body: Callable[[], None]
    device: str = "cpu"
    entry: Entry | None = None

    def run(self) -> None:
        """Raises an AssertionError that points at the fault, or whatever the strategy raised."""
        if self.entry is not None:
            self.entry.preload()
        if self.device == "sim":
            simdevice.build()
        spawn(functools.partial(_on_device, self.device, self.body), self.ranks)


def _on_device(device: str, body: Callable[[], None]) -> None:
    if device == "sim":
        simdevice.install()
    body()


def adam(parameters: Any) -> torch.optim.Optimizer:
    # With the default eps, a gradient that is zero but for rounding would move its weight by a whole step.
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3, weight_decay=0.1)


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
    options = {key: value for key, value in table.items() if key != "name"}
    if kind not in KINDS:
        raise zcore.ZcoreError(f'"{kind}" is no kind of strategy. The kinds: {", ".join(KINDS)}.')
    if table["name"] not in (known := zcore.installed(kind)):
        raise zcore.ZcoreError(f'{kind} "{table["name"]}" is not installed (installed: {", ".join(known) or "none"}).')
    make = functools.partial(known[table["name"]], **options)
    settings: dict[str, Any] = {**_some_sharding(), kind: table, "device": device}
    prefix, found = f"{kind}-{table['name']}", []
    if kind == "sharding":
        for rule, size in itertools.product(contract.RULES, sorted({1, 2, 3, *ranks})):
            found.append(
                Check(f"{prefix}-{rule.__name__}-{size}ranks", size, functools.partial(rule, make, device), device)
            )
    strategy_itself, leaks = make(), memory.memory_is_flat_and_given_back
    tag = getattr(strategy_itself, "zoo_tag", None)
    sample = next(iter(model_zoo.get_sub_registry(tag or "simple_net").values()))
    body = functools.partial(leaks, sample.name, settings)
    found.append(Check(f"{prefix}-{leaks.__name__}", max(ranks), body, device, sample))
    # Rounding errors in the weights can send a loop that takes a sign or an argmax anywhere.
    lossy = bool(getattr(strategy_itself, "tolerance", 0))
    entries = model_zoo.get_sub_registry(models or "model") if models or lossy else model_zoo
    suited = [entry for entry in entries.values() if tag is None or tag in entry.tags]
    runs = [run for entry in suited for run in _runs(entry, device, lossy)]
    shapes = list(itertools.product(ranks, (3, 2, 1)))
    for turn, (entry, label, extra) in enumerate(runs):
        for size, stage in shapes if exhaustive else [shapes[(turn + turn // len(shapes)) % len(shapes)]]:
            body = functools.partial(compare, entry.name, **settings | extra, stage=stage)
            found.append(Check(f"{prefix}-{entry.name}-{label}stage{stage}-{size}ranks", size, body, device, entry))
    return found


def _runs(entry: Entry, device: str, lossy: bool) -> Iterator[tuple[Entry, str, dict[str, Any]]]:
    if (device != "cpu" and "cpu_only" in entry.tags) or (lossy and "moe" in entry.tags):  # a router takes an argmax
        return
    yield entry, "", {}
    if "model" in entry.tags and "checkpointed" not in entry.tags and not lossy:
        yield entry, "adam-", {"optimizer": adam}
        if "fp32_only" not in entry.tags:
            yield entry, "bf16-", {"precision": "bf16"}


def _some_sharding() -> dict[str, str]:
    """Another than the default, if that is not installed."""
    known = zcore.installed("sharding")
    return next(({"sharding": name} for name in ("tensor", *known) if name in known and "bucket" not in known), {})
