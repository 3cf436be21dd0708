"""The checks that gpu_check.py runs. Each is called on every rank, with the device type and the engine's settings."""

import functools
import gc
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing import assert_close

import zcore
from zcore_zoo import Entry, compare, model_zoo

Settings = dict[str, Any]

SETTINGS: list[Settings] = [
    {"stage": 3},
    {"stage": 2, "sharding": "tensor", "offload": "host"},
    {"stage": 3, "precision": "bf16", "placement": "auto", "init": True},
    {"stage": 1, "placement": "static"},
    {"stage": 3, "precision": "fp16", "placement": "host", "offload": "nvme"},
]


class Check(NamedTuple):
    """Something that must hold."""

    title: str
    run: Callable[[Settings], None]
    """Takes the settings that suit the ranks, among them `device`."""


def essentials(ranks: int, backend: str, has_transformers: bool) -> Iterator[Check]:
    """These run in every arrangement of ranks."""
    yield Check(f"the engine's collectives go over {backend}", functools.partial(uses_backend, backend))
    for placement in ("auto", "host"):
        yield Check(f"a budget of a quarter of the state, {placement}", functools.partial(budget, placement))
    yield Check("a checkpoint", checkpoint)
    yield Check("a capturable optimizer with its state on the host", capturable)
    for placement in ("device", "host"):
        yield Check(f"an overlapped update, {placement}", functools.partial(overlapped, placement))
    yield parity_check(model_zoo["gradient_logged_before_the_loss"], SETTINGS[0])
    experts = {"topology": {"name": "expert", "size": ranks}}
    entries = [each for each in model_zoo.get_sub_registry("moe").values() if runs_here(each, has_transformers)]
    for entry, settings in zip(entries, SETTINGS, strict=False):
        yield parity_check(entry, settings | experts)
    if ranks > 1:
        yield from shared_batches(ranks, has_transformers)


def shared_batches(ranks: int, has_transformers: bool) -> Iterator[Check]:
    """Four ranks are two groups, and also try both topologies at once."""
    both = [{"name": name, "size": ranks if ranks % 2 else 2} for name in ("context", "tensor")]
    entries = [model_zoo["attention_net"], *([model_zoo["divisible_llama_checkpointed"]] if has_transformers else [])]
    for topology in [*both, both] if ranks % 4 == 0 else both:
        for entry, settings in zip(entries, (SETTINGS[0], SETTINGS[2]), strict=False):
            yield parity_check(entry, settings | {"topology": topology})


def zoo(has_transformers: bool) -> Iterator[Check]:
    """Each entry once. The settings take turns."""
    entries = [entry for entry in model_zoo.values() if runs_here(entry, has_transformers)]
    for index, entry in enumerate(entries):
        yield parity_check(entry, SETTINGS[index % len(SETTINGS)])


def runs_here(entry: Entry, has_transformers: bool) -> bool:
    return "cpu_only" not in entry.tags and (has_transformers or "transformers" not in entry.requires)


def parity_check(entry: Entry, own: Settings) -> Check:
    own = own | {"precision": "fp32"} if "fp32_only" in entry.tags else own
    entry.preload()
    return Check(f"{entry.name} with {own}", lambda settings: compare(entry, **settings | own))


def uses_backend(backend: str, settings: Settings) -> None:
    with zcore.launch(**settings) as engine:
        used = dist.get_backend(engine.topology.world.group(range(engine.world_size)))
    assert used.endswith(backend), f"They go over {used}."


def budget(placement: str, settings: Settings) -> None:
    """The state is four times the budget, apart from what the device's libraries keep for themselves."""
    device, ranks = settings["device"], dist.get_world_size()

    def train(model: Any, optimizer: Any) -> dict[str, torch.Tensor]:
        for _ in range(3):
            model(torch.ones(4, 512, device=device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return {key: value.cpu() for key, value in model.state_dict().items()}

    def build() -> tuple[Any, Any]:
        torch.manual_seed(0)
        layers = 128 * ranks
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(layers)))
        return model, torch.optim.AdamW(model.parameters(), eps=1e-3)

    model, optimizer = build()
    expected, state = train(model.to(device), optimizer), sum(4 * each.nbytes for each in model.parameters())
    model, optimizer = build()
    gc.collect()
    torch.accelerator.empty_cache()
    limit = torch.accelerator.memory_reserved() + state // ranks // 4
    reset, peaks = torch.accelerator.reset_peak_memory_stats, list[int]()

    def note_and_reset(*device: Any) -> None:
        """The placement resets the peak for each period that it measures, so the last one alone says little."""
        peaks.append(torch.accelerator.max_memory_reserved())
        reset(*device)

    reset()
    settings = settings | {"placement": placement, "device_memory": limit}
    with (
        mock.patch.object(torch.accelerator, "reset_peak_memory_stats", note_and_reset),
        zcore.launch(**settings) as engine,
    ):
        assert_close(train(*engine.prepare(model, optimizer)), expected)
        note_and_reset()
    placer: Any = engine.placement
    assert len(peaks) > len(placer.stats.periods) > 0, "The placement's resets of the peak were not seen."
    assert max(peaks) <= limit, f"The allocator reserved {max(peaks)} bytes, with a budget of {limit}."


def checkpoint(settings: Settings) -> None:
    device = settings["device"]
    with tempfile.TemporaryDirectory() as own, zcore.launch(**settings | {"placement": "host"}) as engine:
        dist.broadcast_object_list(folder := [own])
        model, _ = engine.prepare(torch.nn.Linear(64, 64))
        engine.save(folder[0], model=model)
        expected = model.state_dict(), torch.rand(4, device=device)
        model.weight.data.zero_()
        engine.load(folder[0], model=model)
        assert_close((model.state_dict(), torch.rand(4, device=device)), expected, rtol=0, atol=0)


def capturable(settings: Settings) -> None:
    settings = settings | {"offload": "host"}
    for kind in (torch.optim.AdamW, torch.optim.NAdam):
        optimizer = functools.partial(kind, eps=1e-3, capturable=True)
        compare("simple_net", optimizer=optimizer, **settings)


def overlapped(placement: str, settings: Settings) -> None:
    settings = settings | {"placement": placement, "offload": {"name": "host", "overlap": True}}
    compare("accumulate_and_clip", optimizer=functools.partial(torch.optim.AdamW, eps=1e-3), **settings)
