"""The trainers that are compared, each with its best settings for a job."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import zcore


@attrs.frozen
class Trainer:
    """The calls that a timed loop makes, whichever library is behind them."""

    model: Any
    step: Callable[[], object]
    backward: Callable[[torch.Tensor], object] = torch.Tensor.backward
    micro_batch: Callable[[bool], Any] = lambda last: contextlib.nullcontext()
    """A context for one forward and backward pass."""


def adamw(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def floor(model: Any, stage: int, device: torch.device) -> Trainer:
    """Forward and backward alone."""
    return Trainer(model.to(device), lambda: None)


def plain(model: Any, stage: int, device: torch.device) -> Trainer:
    return Trainer(model.to(device), adamw(model).step)


def ddp(model: Any, stage: int, device: torch.device) -> Trainer:
    model = torch.nn.parallel.DistributedDataParallel(model.to(device), gradient_as_bucket_view=True)
    return Trainer(
        model, adamw(model).step, micro_batch=lambda last: (contextlib.nullcontext if last else model.no_sync)()
    )


def fsdp2(model: Any, stage: int, device: torch.device, offload: bool = False) -> Trainer:
    """It reduces once a step, which is faster than after each micro-batch and takes more memory."""
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    policy = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy()
    for block in next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList)):
        fully_shard(block, mesh=mesh, reshard_after_forward=stage == 3, offload_policy=policy)
    fully_shard(model, mesh=mesh, offload_policy=policy)

    def micro_batch(last: bool) -> Any:
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last or stage == 3)
        return contextlib.nullcontext()

    return Trainer(model, adamw(model).step, micro_batch=micro_batch)


def deepspeed(model: Any, stage: int, device: torch.device, on_disk: Mapping[str, Any] | None = None) -> Trainer:
    import deepspeed

    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 5_000_000)
    zero: dict[str, Any] = {"stage": stage, "sub_group_size": 10_000_000, **buckets}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "zero_optimization": zero}
    if on_disk is not None:
        zero["offload_optimizer"] = {"device": "nvme", "nvme_path": tempfile.mkdtemp(), **on_disk}
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}}
        config["aio"] = {"block_size": 1 << 20, "queue_depth": 16, "intra_op_parallelism": 2}
    options = {"model_parameters": model.parameters()} if on_disk is not None else {"optimizer": adamw(model)}
    engine = deepspeed.initialize(model=model, config=config, **options)[0]

    def micro_batch(last: bool) -> Any:
        engine.set_gradient_accumulation_boundary(last)
        return contextlib.nullcontext()

    return Trainer(engine, engine.step, engine.backward, micro_batch)


def ours(model: Any, stage: int, device: torch.device, **settings: Any) -> Trainer:
    engine = zcore.launch(
        stage=stage, device=device, **{"offload": "host" if device.type == "cpu" else "none"} | settings
    )
    return Trainer(model, engine.prepare(model, adamw(model))[1].step)


TRAINERS: dict[str, Callable[[Any, int, torch.device], Trainer]] = {
    "floor": floor,
    "plain": plain,
    "DDP": ddp,
    "FSDP2": fsdp2,
    "FSDP2-offload": functools.partial(fsdp2, offload=True),
    "DeepSpeed": deepspeed,
    "DeepSpeed-nvme": functools.partial(deepspeed, on_disk={}),
    "DeepSpeed-nvme-piped": functools.partial(
        deepspeed, on_disk={"pipeline_read": True, "pipeline_write": True, "buffer_count": 13}
    ),
    "zcore": ours,
    "zcore-sockets": functools.partial(ours, sharding={"name": "bucket", "shared_memory": False}),
    "zcore-offload": functools.partial(ours, placement="host", offload="host"),
    "zcore-nvme": functools.partial(ours, offload="nvme"),
}
