"""What an offload must do with an optimizer's step.

The gradients here are given, and do not depend on the weights. So no error grows from one step to the next, and even
bf16's master weights can be held to plain PyTorch's, to the rounding of fp32.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import zcore

_SHAPES = {"large": (521, 523), "matrix": (7, 5), "bias": (5,), "scalar": (), "faint": (33,), "rare": (3, 4)}
_SPREAD = 4  # how far beyond its `tolerance` a lossy offload may be, after several steps
_MOST_ERROR = 0.5  # of the distance moved, which no tolerance goes beyond
_RETUNED = {"momentum": 0.7, "betas": (0.6, 0.8), "weight_decay": 0.05}
_Groups = list[dict[str, Any]]
_Values = Mapping[str, torch.Tensor]


def _sgd(groups: _Groups) -> torch.optim.Optimizer:
    groups[1] |= {"lr": 0.3, "momentum": 0.5, "weight_decay": 0.0}
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9, weight_decay=0.01)


def _adamw(groups: _Groups) -> torch.optim.Optimizer:
    groups[1] |= {"lr": 0.03, "betas": (0.7, 0.9), "eps": 1e-5, "weight_decay": 0.0}
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.3)


def _sgd_with_rarer_options(groups: _Groups) -> torch.optim.Optimizer:
    groups[0] |= {"nesterov": True}
    groups[1] |= {"dampening": 0.3, "maximize": True}
    return _sgd(groups)


def _adam_with_rarer_options(groups: _Groups) -> torch.optim.Optimizer:
    groups[0] |= {"weight_decay": 0.01, "maximize": True}
    groups[1] |= {"amsgrad": True, "betas": (0.9, 0.5), "eps": 1e-5}
    return torch.optim.Adam(groups, lr=0.01)


OPTIMIZERS: dict[str, Callable[[_Groups], torch.optim.Optimizer]] = {"sgd": _sgd, "adamw": _adamw}
RARER = {"sgd_with_rarer_options": _sgd_with_rarer_options, "adam_with_rarer_options": _adam_with_rarer_options}


class _Step(NamedTuple):
    """One step of the script. Each brings in one new thing, so the first that fails tells what is wrong."""

    what: str
    lr: float = 1.0
    """Times that of the step before."""
    clip: bool = False
    without: tuple[str, ...] = ()
    """The parameters that get no gradient."""
    overflows: bool = False
    reloads: bool = False
    retunes: bool = False
    """Whether the options other than the learning rate change."""
    keeps_gradients: bool = False
    edits: bool = False


_SCRIPT = [
    _Step("the first, with two groups of options"),
    _Step("the first to use the optimizer's state"),
    _Step("the first after a schedule has lowered the learning rate", lr=0.3),
    _Step("the first with clipping", lr=2, clip=True),
    _Step("in which some parameters have no gradient", without=("rare", "bias")),
    _Step("the first after some parameters missed one"),
    _Step("which is skipped", overflows=True),
    _Step("the first after one was skipped"),
    _Step("the first after a save, and a load into a new engine", reloads=True),
    _Step("the second after a load", lr=0.5, clip=True),
    _Step(
        "the first after a schedule has changed the momentum and the weight decay", retunes=True, keeps_gradients=True
    ),
    _Step("which adds to the gradients of the last, so an update must not write to `shard.grad`"),
    _Step("the first after other weights were loaded into the same engine", edits=True),
]


class _Model(nn.Module):
    """Its loss is linear in the weights, with the gradients that it is to have as the factors."""

    def __init__(self) -> None:
        super().__init__()
        random = torch.Generator().manual_seed(0)
        for name, shape in _SHAPES.items():
            self.add_module(name, nn.ParameterDict({"weight": torch.randn(shape, generator=random) / 8}))

    def forward(self, gradients: Callable[[], _Values]) -> tuple[torch.Tensor, _Values]:
        """A function is passed, since tensors would be cast. It also returns the weights as the model sees them."""
        seen = {name: self.get_parameter(f"{name}.weight") * 1 for name in _SHAPES}
        terms = [(seen[name].float() * each.to(seen[name].device)).sum() for name, each in gradients().items()]
        return torch.stack(terms).sum(), {name: each.detach().cpu() for name, each in seen.items()}


def _gradients(index: int, rank: int) -> _Values:
    """With few digits, so that neither bf16 nor fp16 rounds them. Their size changes, or Adam would hide a scale."""
    random, step = torch.Generator().manual_seed(100 * index + rank), _SCRIPT[index]
    sizes = {name: 2.0 ** -(index % 3 + (16 if name == "faint" else 8)) for name in _SHAPES}
    drawn = {name: torch.randint(-24, 40, shape, generator=random) * sizes[name] for name, shape in _SHAPES.items()}
    return {name: each for name, each in drawn.items() if name not in step.without}


def _optimizer(make: Callable[[_Groups], torch.optim.Optimizer], model: nn.Module) -> torch.optim.Optimizer:
    parameters = list(model.parameters())
    return make([{"params": parameters[1::2]}, {"params": parameters[::2]}])


def updates_are_plain_pytorchs(make: Callable[[_Groups], torch.optim.Optimizer], settings: Mapping[str, Any]) -> None:
    def start() -> tuple[zcore.Engine, Any, torch.optim.Optimizer]:
        engine, model = zcore.launch(**settings, unit_size=0), _Model()
        return engine, *engine.prepare(model, _optimizer(make, model))

    engine, model, optimizer = start()
    plain, first = _Model(), _Model().state_dict()
    reference = _optimizer(make, plain)
    for index, step in enumerate(_SCRIPT):
        when = f"step {index}, {step.what}"
        try:
            if step.reloads:
                with _shared_folder() as folder:
                    engine.save(folder, model=model, optimizer=optimizer)
                    engine.close()
                    engine, model, optimizer = start()
                    engine.load(folder, model=model, optimizer=optimizer)
            for group in [*optimizer.param_groups, *reference.param_groups]:
                group["lr"] *= step.lr
                group.update({key: value for key, value in _RETUNED.items() if step.retunes and key in group})
            if step.edits:
                halved, first = ({name: each / 2 for name, each in d.items()} for d in (plain.state_dict(), first))
                model.load_state_dict(halved)
                plain.load_state_dict(halved)
            _take_step(engine, model, optimizer, index)
            masters = model.state_dict()
            with torch.no_grad():
                _, working = model(lambda: _gradients(0, 0))
        except Exception as error:
            error.add_note(f"It was raised in {when}.")
            raise
        if not step.overflows:
            _take_plain_step(plain, reference, index)
        for name, wanted in plain.state_dict().items():
            _require_close(masters[name], wanted, first[name], engine.offload.tolerance, f"{name} after {when},")
            seen = working[name.removesuffix(".weight")]
            assert engine.sharding.tolerance or _is_rounded(seen, masters[name], engine.offload.tolerance), (
                f"The working weight {name} after {when}, is not its master, rounded. So the model computes with a "
                "stale weight. An update must write `shard.working` too."
            )
    engine.close()


def _take_step(engine: zcore.Engine, model: Any, optimizer: torch.optim.Optimizer, index: int) -> None:
    """fp16 skips a step by itself, when one rank's gradient overflows. In other precisions, the loop drops them all."""
    step, scales_its_loss = _SCRIPT[index], engine.loss_scale != 1
    loss, _ = model(lambda: _gradients(index, engine.rank))
    engine.backward(loss * (torch.inf if step.overflows and engine.rank == 0 else 1))
    if step.clip:
        engine.clip_grad_norm_(model, 1.0)
    if step.overflows and not scales_its_loss:
        optimizer.zero_grad()
    optimizer.step()
    if not step.keeps_gradients:
        optimizer.zero_grad()


def _take_plain_step(model: nn.Module, optimizer: torch.optim.Optimizer, index: int) -> None:
    ranks = dist.get_world_size()
    for rank in range(ranks):
        (model(lambda: _gradients(index, rank))[0] / ranks).backward()  # noqa: B023
    if _SCRIPT[index].clip:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if not _SCRIPT[index].keeps_gradients:
        optimizer.zero_grad()


def _is_rounded(working: torch.Tensor, master: torch.Tensor, tolerance: float) -> bool:
    """A lossy offload may round the other way."""
    limits = torch.finfo(working.dtype)
    is_near = torch.allclose(working.float(), master, rtol=limits.eps, atol=limits.tiny * limits.eps)
    return torch.equal(working, master.to(working.dtype)) or (bool(tolerance) and is_near)


def _require_close(got: torch.Tensor, wanted: torch.Tensor, first: torch.Tensor, tolerance: float, what: str) -> None:
    moved, should = got - first, wanted - first
    if torch.allclose(got, wanted, rtol=1e-6, atol=1e-7 + 2e-4 * should.abs().max().item()):
        return
    error = ((got - wanted).norm() / should.norm()).item()
    allowed = min(_SPREAD * tolerance, _MOST_ERROR)
    if error <= allowed:
        return
    along = ((moved * should).sum() / should.square().sum()).item()
    symptom = "It has not moved." if not moved.any() else "It has moved the wrong way." if along < 0 else ""
    limit = f", and its tolerance allows {allowed:.2g}" if tolerance else ""
    raise AssertionError(
        f"The weight {what} is not plain PyTorch's: it is off by {error:.2g} of the distance that it should have "
        f"moved{limit}. {symptom} The gradients were given, so the update, or the tier that holds its result, is wrong."
    )


@contextlib.contextmanager
def _shared_folder() -> Iterator[str]:
    folder = [tempfile.mkdtemp(prefix="zcore-") if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(folder, device=torch.device("cpu"))
    try:
        yield f"{folder[0]}/checkpoint"
        dist.barrier()
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(folder[0])
