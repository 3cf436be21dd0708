"""Registers "simccl", the strict device's backend for collectives. Its behaviour is in communicator.cpp."""

import datetime
from typing import Any

import torch
import torch.distributed as dist

NAME = "simccl"


def register_backend() -> None:
    dist.Backend.register_backend(NAME, _create, devices=["sim"])
    dist.Backend.default_device_backend_map["sim"] = NAME
    # For a group with several backends, torch looks for its first plugin's name, but forgets that it is in capitals.
    dist.Backend._plugins = {NAME: dist.Backend._plugins[NAME.upper()], **dist.Backend._plugins}


def _create(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    distributed: Any = dist
    carrier, holder = (distributed.ProcessGroup(store, rank, size) for _ in range(2))
    gloo = distributed.ProcessGroupGloo(dist.PrefixStore("carrier", store), rank, size, timeout)
    carrier._register_backend(torch.device("cpu"), distributed.ProcessGroup.BackendType.GLOO, gloo)
    torch.ops.sim.add_communicator(
        holder.boxed(), carrier.boxed(), timeout.total_seconds(), _refusal(store, rank, size)
    )
    return holder._get_backend(torch.device("sim"))


def _refusal(store: dist.Store, rank: int, size: int) -> str:
    """What the first collective raises if two ranks have the same device, or else nothing."""
    store.set(f"device/{rank}", torch.get_device_module("sim").get_device_properties().uuid)
    uuids = [store.get(f"device/{other}") for other in range(size)]
    for other, uuid in enumerate(uuids):
        if uuids.index(uuid) != other:
            return f"simccl: duplicate device detected: ranks {uuids.index(uuid)} and {other} are on {uuid.decode()}"
    return ""
