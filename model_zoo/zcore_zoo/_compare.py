"""Trains a case twice, in plain PyTorch and through zcore, and says where they first part."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import zcore
from zcore_zoo._case import Case
from zcore_zoo._registry import Entry, model_zoo
from zcore_zoo._trainers import Plain, PlainAutocast, PlainMixed, Trainer, Zcore

_Values = dict[str, torch.Tensor]
_FP16_WARM_UP = 3  # further steps, because loss scaling skips the first ones
_AMPLIFICATION = 25  # how much a few steps of training may magnify an error in the weights
_MOST_DRIFT = 0.5  # of the distance that training covers, which no tolerance of an offload's goes beyond
_ARRANGING = {"topology", "sharding", "device", "timeout"}  # the settings that it takes to arrange the ranks

_STALE = "Its master was updated, but the low-precision copy that the model computes with is not that, rounded."
# What a first difference means, by the kind of strategy that is under test.
_HINTS: dict[str | None, dict[str, str]] = {
    "sharding": {
        "loss": "The weights that the model saw were not the stored ones: a gather is wrong or stale.",
        "gradient": "The loss was right, so the reduction is at fault.",
        "weight": "The gradients were right, so a gather is stale, a transfer writes to shards, or they share memory.",
        "working": "Its master is right, so a gather is wrong or stale.",
    },
    "offload": {
        "loss": "The stored weights were right, so a tier gives back other values than it was given.",
        "gradient": "The loss was right, so a tier has changed the gradient, or the last update left some of it.",
        "weight": "The gradients were right, so the update, or the tier that holds its result, is at fault.",
        "working": f"{_STALE} An update must write `shard.working` too.",
    },
    "placement": dict.fromkeys(
        ("loss", "gradient", "weight", "working"),
        "No choice of tiers changes a result, so look at what the watcher's `run` returns, and at what it writes to.",
    ),
    "activations": {
        "loss": "Look at what `run` returns.",
        "gradient": "The loss was right, so what `pack` gives back is not what was saved.",
    },
    "topology": {
        "loss": "Look at what `adapt` does to the model's forward pass.",
        "gradient": "The loss was right, so look at the backward of what `adapt` installs. The engine averages.",
    },
}
_HINTS[None] = _HINTS["sharding"] | {"weight": _HINTS["offload"]["weight"], "working": _STALE}
_HINTS_FOR_SHARED_BATCHES = {
    "loss": "Each rank that shares a batch must get the loss of all of it. Look at its changes to forward.",
    "gradient": "The loss was right, so look at backward. The engine's mean over all ranks needs no further factor.",
}


class _Share(NamedTuple):
    """Which of how many distinct batches a rank reads."""

    rank: int
    size: int


class _Slack(NamedTuple):
    """What a comparison allows beyond the rounding of fp32."""

    lossy: float
    """The relative error of a lossy way to send tensors."""
    coarse: float
    """The rounding of a low precision."""
    drift: float
    """The share of the distance trained that a lossy offload may be off by."""
    edits: bool
    """Whether the case writes to weights, and so rounds them."""


class _Difference(NamedTuple):
    """The first value that is wrong on one rank."""

    place: int
    """Among all that were seen, so that the earliest on any rank can be named."""
    name: str
    detail: str


def compare(
    entry: str | Entry | type[Case],
    *,
    optimizer: Callable[[Any], torch.optim.Optimizer] | None = None,
    init: bool = False,
    under_test: str | None = None,
    steps: int | None = None,
    **settings: Any,
) -> None:
    """Raise an AssertionError unless `zcore.launch(**settings)` trains an entry as plain PyTorch does.

    Every rank calls it. `optimizer` takes the parameters, and replaces the case's own. With `init`, the model is
    built under `engine.init()`. `under_test` is the kind of strategy that a difference is explained by.
    `steps` replaces the case's own number. Ranks that share a batch get the same data and seeds in both runs.
    """
    entry = model_zoo[entry] if isinstance(entry, str) else entry
    case = entry.case if isinstance(entry, Entry) else entry
    case = case if steps is None else type(case.__name__, (case,), {"steps": steps})
    settings = {"device": "cpu"} | settings
    reference = {"fp32": Plain, "bf16-mixed": PlainAutocast}.get(settings.get("precision", "fp32"), PlainMixed)
    share = _share_of_the_data(settings)

    def both(observe: bool) -> _Difference | None:
        expected, start = _train(case, share.rank, reference(settings), settings, optimizer, observe)
        trainer = Zcore(settings, init)
        actual, _ = _train(case, share.rank, trainer, settings, optimizer, observe)
        rounding = {"bf16": 2**-8, "bf16-mixed": 2**-8, "fp16": 2**-11}
        error = trainer.engine.sharding.tolerance + rounding.get(settings.get("reduce_dtype", ""), 0)
        coarse = rounding.get(settings.get("precision", ""), 0)
        drift = min(_AMPLIFICATION * trainer.engine.offload.tolerance, _MOST_DRIFT)
        slack = _Slack(_AMPLIFICATION * error, coarse, drift, "edits" in case.tags)
        return _first_difference(expected, actual, start, slack)

    refusal = difference = None
    try:
        difference = both(observe=False)
    except zcore.ZcoreError as error:
        if not case.may_refuse:
            raise
        refusal = str(error)
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, (refusal, difference))
    refusals, differences = zip(*outcomes, strict=True)
    assert all(refusals) or not any(refusals), f"Only some ranks refused: {refusals}"
    if any(differences):
        dist.all_gather_object(outcomes, both(observe=True))  # again, watching each stage of each step
        closely = [(found, rank) for rank, found in enumerate(outcomes) if found]
        (_, name, detail), rank = min(closely or [(found, rank) for rank, found in enumerate(differences) if found])
        is_shared = under_test == "topology" and share.size < dist.get_world_size()
        hint = (_HINTS_FOR_SHARED_BATCHES if is_shared else _HINTS[under_test]).get(name.split()[0], "")
        raise AssertionError(f"On rank {rank}, the {name} is not plain PyTorch's: {detail}. {hint}".rstrip())


def _share_of_the_data(settings: Mapping[str, Any]) -> _Share:
    """The reference must know it too, and runs while there is no engine. So one is launched just to be asked."""
    if "topology" not in settings:
        return _Share(dist.get_rank(), dist.get_world_size())
    with zcore.launch(**{key: settings[key] for key in settings.keys() & _ARRANGING}) as engine:
        return _Share(engine.data_rank, engine.data_size)


def _train(
    case_class: type[Case],
    data_rank: int,
    trainer: Trainer,
    settings: Mapping[str, Any],
    optimizer: Callable[[Any], torch.optim.Optimizer] | None,
    observe: bool,
) -> tuple[_Values, _Values]:
    """Returns what was seen, in order, and the reference's first weights."""
    seen: _Values = {}

    def note(kind: str, read: Callable[[], Mapping[str, torch.Tensor]], when: str = "") -> None:
        for name, tensor in read().items():
            label = f"{kind}{'' if name == kind else ' ' + name} {when or f'at step {step}'}"
            while label in seen:
                label += "'"
            seen[label] = _plain_copy(tensor)

    step = None
    try:
        torch.manual_seed(0)
        case = case_class(data_rank, settings["device"])
        make_optimizer = case.optimizer if optimizer is None else lambda model: optimizer(model.parameters())
        trainer.model, trainer.optimizer = trainer.add(case.model, make_optimizer)
        start = (
            {k: v.detach().cpu().clone() for k, v in trainer.weights().items()} if isinstance(trainer, Plain) else {}
        )
        if observe:
            trainer._observe = note
        for step in range(case.steps + _FP16_WARM_UP * (trainer.dtype == torch.float16)):
            torch.manual_seed(1000 * case.rank + step)
            value = case.step(trainer, step)
            if value is not None:
                note("value", lambda: {"value": value})  # noqa: B023
        note("final", trainer.weights, "after training")
    except Exception as error:
        who = "plain PyTorch" if isinstance(trainer, Plain) else "zcore"
        error.add_note(f"It was raised {'at prepare' if step is None else f'in step {step}'}, under {who}.")
        raise
    finally:
        trainer._close()
    return seen, start


def _plain_copy(tensor: torch.Tensor) -> torch.Tensor:
    """One that is divided over ranks could not be read once the engine has closed."""
    copy = tensor.detach().cpu().clone()
    return copy if type(copy) is torch.Tensor else torch.empty(copy.shape, dtype=copy.dtype, device="cpu").copy_(copy)


def _first_difference(expected: _Values, actual: _Values, start: _Values, slack: _Slack) -> _Difference | None:
    ends = [(expected.get(f"final {name} after training", first), first) for name, first in start.items()]
    travelled = max((_largest(last - first) for last, first in ends if _comparable(last, first)), default=0)
    for place, (name, wanted) in enumerate(expected.items()):
        if name not in actual:
            return _Difference(place, name, "it is missing")
        got = actual[name]
        if got.shape != wanted.shape:
            return _Difference(place, name, f"its shape is {list(got.shape)}, not {list(wanted.shape)}")
        # A weight is judged by how far training moves weights: by its size, a wrong gradient could hide.
        is_weight = name.startswith(("weight", "final"))
        scale = 0 if name.startswith("working") else travelled if is_weight else _largest(wanted)
        rtol = 2e-4 + 2 * slack.coarse * (slack.edits or not is_weight or got.dtype.itemsize < 4)
        got, wanted = (t.to(torch.promote_types(wanted.dtype, torch.float32)) for t in (got, wanted))
        wrong = ~torch.isclose(got, wanted, rtol, 2e-5 + (slack.lossy + 4 * slack.coarse) * scale, equal_nan=True)
        # A small error in an optimizer's state can flip a sign or a router's choice, so drift is judged on average.
        if wrong.any() and not ((got - wanted) * wrong).abs().square().mean().sqrt() < slack.drift * scale:
            return _Difference(place, name, _describe(got, wanted, name))
    extra = [name for name in actual if name not in expected]
    return _Difference(len(expected), extra[0], "plain PyTorch has no such thing") if extra else None


def _comparable(last: torch.Tensor, first: torch.Tensor) -> bool:
    return last.shape == first.shape and first.is_floating_point()


def _largest(tensor: torch.Tensor) -> float:
    return tensor.abs().nan_to_num(0, 0).max().item() if tensor.numel() and tensor.dtype != torch.bool else 0


def _describe(got: torch.Tensor, wanted: torch.Tensor, name: str) -> str:
    if name.startswith("working"):
        return f"{int((got != wanted).sum())} of its {got.numel()} elements are out of date"
    ratio = (got.norm() / wanted.norm()).item()
    if abs(ratio - 1) > 0.1 and wanted.numel() > 1 and torch.allclose(got, wanted * ratio, 1e-2, 1e-3 * _largest(got)):
        return f"it is {ratio:.3g} times what it should be, as when it is not averaged over the ranks exactly once"
    return f"it is off by up to {(got - wanted).abs().max().item():.3g}, where values reach {_largest(wanted):.3g}"
