"""`zcore.launch`, and the two functions that say what an engine would do without starting one."""

import logging
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist

from zcore._kernel.axes import Mesh
from zcore._kernel.errors import ZcoreError
from zcore._kernel.placement import UnitInfo
from zcore._kernel.registry import Registry
from zcore._kernel.settings import Settings
from zcore._runtime.control.groups import ProcessGroups, backend_for, ensure_process_group, world
from zcore._runtime.control.launchers import adopt_launchers_variables, number_in_environment
from zcore._runtime.control.meetings import name_ranks
from zcore._runtime.control.peers import Peers
from zcore._runtime.engine.handle import Engine
from zcore._runtime.engine.plugins import compose, compose_transforms, label, with_a_sharding
from zcore._runtime.engine.recipe import Recipe
from zcore._runtime.engine.settings_files import read_values
from zcore._runtime.engine.wiring import build_engine
from zcore._runtime.model.survey import describe_unit, survey
from zcore._runtime.optimizer.kinds import states_per_weight
from zcore._runtime.storage.capacities import Capacities, added_tiers
from zcore._runtime.storage.wrapping import Wrappers
from zcore._runtime.tables import from_table
from zcore._runtime.training.loss_scale import Scaling

_PER_RANK = ("group", "device", "device_memory", "host_memory")
_GRACE = 10.0  # seconds for which a rank with bad settings waits to tell the others

_log = logging.getLogger("zcore")


def launch(path: str | os.PathLike[str] | None = None, **settings: Any) -> Engine:
    """Start an engine from a settings file, keywords or both. Keywords win. Every rank calls it."""
    if not dist.is_initialized():
        adopt_launchers_variables()
    try:
        registry, stated = Registry(), read_values(path, settings)
        chosen = _checked(stated)
        device = _choose_device(chosen.device)
        chosen = with_a_sharding(chosen, registry, _count_ranks(chosen))
        plugins = compose(chosen, registry)
    except ZcoreError as error:
        _tell_the_others(error, settings.get("group"))
        raise
    ensure_process_group(device, chosen.timeout)
    peers = Peers(chosen.group or world(), device, chosen.timeout)
    peers.on_close += plugins.closers()
    try:
        with peers.all_or_none("launch"):
            added = added_tiers(plugins.offload)
        facts = _facts(chosen, device, registry)
        groups = _make_groups(peers, chosen, facts)
        capacities = Capacities(chosen, device, added, peers)
        with peers.all_or_none("launch"):
            return build_engine(chosen, plugins, peers, groups, capacities, facts, stated.get("precision") is not None)
    except BaseException as error:
        peers.start_leaving(None if isinstance(error, ZcoreError) else error)
        peers.finish_leaving()
        raise


def load_settings(path: str | os.PathLike[str], text: str | None = None) -> dict[str, Any]:
    """What a settings file states, checked, as keywords for `launch`. With `text`, the path only names the format."""
    stated = read_values(path, {}, text)
    _checked(stated)
    return stated


def _checked(stated: Mapping[str, Any]) -> Settings:
    settings = Settings(**stated)
    from_table(Scaling, "loss_scale", settings.loss_scale)
    from_table(Recipe, "recipe", settings.recipe)
    return settings


def describe_units(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    world_size: int = 1,
    precision: str = "fp32",
    unit_size: int | str | None = None,
    keep_fp32: Sequence[str] = (),
    meshes: Mapping[str, Mesh] | None = None,
) -> list[UnitInfo]:
    """The units that `prepare` would make on that many ranks. The model may be on the meta device.

    `meshes` has those of the parameters that a topology would not shard over all ranks alike, by name.
    """
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise ZcoreError(f"world_size={world_size!r} is not valid. Give a number of ranks, 1 or more.")
    chosen: dict[str, Any] = {"precision": precision, "unit_size": unit_size, "keep_fp32": keep_fp32}
    mesh, settings = Mesh([range(world_size)]), Settings(**chosen)
    groups = survey(
        model,
        dict(model.named_parameters()),
        settings,
        compose_transforms(settings, Registry()),
        lambda name, parameter: (meshes or {}).get(name, mesh),
    )
    states = states_per_weight(optimizer)
    return [describe_unit(group, states, Wrappers().size_of) for group in groups]


def _count_ranks(settings: Settings) -> int:
    """Before there need be a process group."""
    return (
        dist.get_world_size(settings.group) if dist.is_initialized() else number_in_environment("WORLD_SIZE", default=1)
    )


def _make_groups(peers: Peers, settings: Settings, facts: Mapping[str, str]) -> ProcessGroups:
    device, advice = peers.device, "Give every rank the same settings."
    name = peers.agree("launch", facts, advice, value=secrets.token_hex(8))[0]
    groups = ProcessGroups(
        settings.group or world(), name, device, backend_for(device, peers.cluster), settings.timeout
    )
    peers.on_close.insert(0, groups.close)
    peers.health.on_break = groups.hang_up
    peers.health.on_stop.append(groups.abort)
    groups.of(range(peers.size))
    if peers.rank == 0 and (sharing := peers.cluster.sharing_a_device()):
        _log.warning(
            "One %s device is shared by %s, so their tensors travel over gloo, by way of the host. "
            "For speed, start one rank for each device.",
            device.type,
            name_ranks(sharing),
        )
    return groups


def _tell_the_others(error: ZcoreError, group: object) -> None:
    """The other ranks' settings may be good, and they would wait for this one."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        return
    try:
        if not dist.is_initialized() and number_in_environment("WORLD_SIZE", default=1) == 1:
            return
        device = _choose_device(None)
        ensure_process_group(device, _GRACE)
        peers = Peers(group or world(), device, _GRACE)
    except ZcoreError:
        return
    try:
        with peers.all_or_none("launch"):
            raise error
    except ZcoreError:
        peers.start_leaving()
        peers.finish_leaving()


def _choose_device(device: torch.device | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = device or accelerator or torch.device("cpu")
    if device.type == "cpu":
        return torch.device("cpu")
    if accelerator is None or device.type != accelerator.type:
        choices = '"cpu"' if accelerator is None else f'"cpu" or "{accelerator.type}"'
        raise ZcoreError(f'device="{device}" is not available on this machine. Use {choices}.')
    count, index = torch.accelerator.device_count(), device.index
    if index is None:
        # A task that is shown only its own device has that as index 0, whatever its local rank.
        is_known = os.environ.get("LOCAL_RANK", "-1") != "-1"  # which is transformers' word for none
        index = number_in_environment("LOCAL_RANK") % count if is_known else torch.accelerator.current_device_index()
    if index >= count:
        raise ZcoreError(f'device="{device}" does not exist: this machine has {count}, numbered from 0.')
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


def _facts(settings: Settings, device: torch.device, registry: Registry) -> dict[str, str]:
    values = {name: value for name, value in attrs.asdict(settings, recurse=False).items() if name not in _PER_RANK}
    return {name: label(value, name, registry) for name, value in values.items()} | {"device": device.type}
