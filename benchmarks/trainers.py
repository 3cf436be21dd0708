"""The trainers that are compared, each with its best settings for a job."""

import contextlib
import copy
import functools
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module

import zcore

_OVERLAPPED = {"name": "host", "overlap": True}
_SOCKETS = {"name": "bucket", "shared_memory": False}


@attrs.frozen(kw_only=True)
class Setup:
    """What a trainer is to do. Only plain PyTorch, FSDP2 and zcore take bf16, each with fp32 weights to update."""

    stage: int
    device: torch.device
    bf16: bool
    device_memory: str | None
    """For the trainer that keeps to a budget."""


@attrs.frozen
class Trainer:
    """The calls that a timed loop makes, whichever library is behind them."""

    model: Any
    step: Callable[[], object]
    backward: Callable[[torch.Tensor], object] = torch.Tensor.backward
    micro_batch: Callable[[bool], Any] = lambda last: contextlib.nullcontext()
    """A context for one forward and backward pass."""
    forward: Callable[[], Any] = contextlib.nullcontext
    """A context for the forward pass alone."""
    inputs: Callable[[torch.Tensor], Mapping[str, Any]] = lambda tokens: {"input_ids": tokens, "labels": tokens}
    """The model's keywords for a batch. They are made before the clock starts."""
    loss: Callable[[Any, Mapping[str, Any]], torch.Tensor] = lambda model, inputs: model(**inputs).loss


def adamw(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def floor(model: Any, setup: Setup) -> Trainer:
    """Forward and backward alone."""
    return Trainer(model.to(setup.device), lambda: None)


def plain(model: Any, setup: Setup) -> Trainer:
    autocast = functools.partial(torch.autocast, setup.device.type, torch.bfloat16)
    return Trainer(
        model.to(setup.device), adamw(model).step, forward=autocast if setup.bf16 else contextlib.nullcontext
    )


def ddp(model: Any, setup: Setup) -> Trainer:
    model = torch.nn.parallel.DistributedDataParallel(model.to(setup.device), gradient_as_bucket_view=True)
    return Trainer(
        model, adamw(model).step, micro_batch=lambda last: (contextlib.nullcontext if last else model.no_sync)()
    )


def fsdp2(model: Any, setup: Setup, offload: bool = False) -> Trainer:
    """It reduces once a step, which is faster than after each micro-batch and takes more memory."""
    mesh = init_device_mesh(setup.device.type, (dist.get_world_size(),))
    policies: Any = {
        "offload_policy": CPUOffloadPolicy(pin_memory=setup.device.type == "cuda") if offload else OffloadPolicy(),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32) if setup.bf16 else MixedPrecisionPolicy(),
    }
    for block in next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList)):
        fully_shard(block, mesh=mesh, reshard_after_forward=setup.stage == 3, **policies)
    fully_shard(model, mesh=mesh, **policies)

    def micro_batch(last: bool) -> Any:
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last or setup.stage == 3)
        return contextlib.nullcontext()

    return Trainer(model, adamw(model).step, micro_batch=micro_batch)


def deepspeed(model: Any, setup: Setup, on_disk: Mapping[str, Any] | None = None, mpu: Any = None) -> Trainer:
    import deepspeed

    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 5_000_000)
    zero: dict[str, Any] = {"stage": setup.stage, "sub_group_size": 10_000_000, **buckets}
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0.0, "zero_optimization": zero}
    if on_disk is not None:
        zero["offload_optimizer"] = {"device": "nvme", "nvme_path": tempfile.mkdtemp(), **on_disk}
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}}
        config["aio"] = {"block_size": 1 << 20, "queue_depth": 16, "intra_op_parallelism": 2}
    options = {"model_parameters": model.parameters()} if on_disk is not None else {"optimizer": adamw(model)}
    if mpu is not None:
        config["sequence_parallel_size"] = mpu.get_sequence_parallel_world_size()
    engine = deepspeed.initialize(model=model, config=config, mpu=mpu, **options)[0]

    def micro_batch(last: bool) -> Any:
        engine.set_gradient_accumulation_boundary(last)
        return contextlib.nullcontext()

    return Trainer(engine, engine.step, engine.backward, micro_batch)


def ulysses(model: Any, setup: Setup) -> Trainer:
    """DeepSpeed's own attention for transformers, its data adapter and its engine. All ranks divide the sequence."""
    from deepspeed import init_distributed
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter

    init_distributed(dist.get_backend())
    rank, size = dist.get_rank(), dist.get_world_size()
    mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", size, micro_batch_size=1)
    group = mpu.get_sequence_parallel_group()

    def inputs(tokens: torch.Tensor) -> Mapping[str, Any]:
        batch = {"input_ids": tokens, "labels": tokens, "position_ids": torch.arange(tokens.size(1))[None]}
        return next(UlyssesSPDataLoaderAdapter([batch], rank, group, size, setup.device))

    def loss(engine: Any, own: Mapping[str, Any]) -> torch.Tensor:
        """The mean over all ranks' labels, in one collective."""
        count = (own["shift_labels"] != -100).sum()
        mean = engine(**own, labels=own["shift_labels"]).loss
        total, labels = all_reduce(torch.stack([mean * count, count]), group=group)
        return total / labels

    return attrs.evolve(deepspeed(model, setup, mpu=mpu), inputs=inputs, loss=loss)


def torch_tensor_parallel(model: Any, setup: Setup, split_loss: bool = False) -> Trainer:
    """By the model's own plan, which gathers the logits. With `split_loss` they stay divided, as in torchtitan."""
    styles = {
        "colwise": ColwiseParallel(),
        "rowwise": RowwiseParallel(),
        "embedding_rowwise": RowwiseParallel(input_layouts=Replicate()),
        "colwise_gather_output": ColwiseParallel(
            output_layouts=None if split_loss else Replicate(), use_local_output=not split_loss
        ),
    }
    plan = {pattern: copy.copy(styles[style]) for pattern, style in model.tp_plan.items()}
    parallelize_module(model.to(setup.device), init_device_mesh(setup.device.type, (dist.get_world_size(),)), plan)
    # The fused kernel cannot take divided and plain tensors in one call.
    groups = [[each for each in model.parameters() if isinstance(each, DTensor) == kind] for kind in (True, False)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], lr=1e-4, fused=True)
    around = loss_parallel if split_loss else contextlib.nullcontext
    return Trainer(model, optimizer.step, micro_batch=lambda last: around())


def ours(model: Any, setup: Setup, **settings: Any) -> Trainer:
    usual: Any = {
        "offload": "host" if setup.device.type == "cpu" else "none",
        "precision": "bf16" if setup.bf16 else "fp32",
    }
    engine = zcore.launch(stage=setup.stage, device=setup.device, **usual | settings)
    return Trainer(model, engine.prepare(model, adamw(model))[1].step)


def ours_in_a_budget(model: Any, setup: Setup) -> Trainer:
    return ours(model, setup, placement="auto", offload=_OVERLAPPED, device_memory=setup.device_memory)


TRAINERS: dict[str, Callable[[Any, Setup], Trainer]] = {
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
    "Ulysses": ulysses,
    "torch-tensor": torch_tensor_parallel,
    "torch-tensor-split-loss": functools.partial(torch_tensor_parallel, split_loss=True),
    "zcore": ours,
    "zcore-sockets": functools.partial(ours, sharding=_SOCKETS),
    "zcore-context": functools.partial(ours, topology="context"),
    "zcore-context-sockets": functools.partial(ours, topology="context", sharding=_SOCKETS),
    "zcore-tensor": functools.partial(ours, topology="tensor"),
    "zcore-optimizer": functools.partial(ours, offload=_OVERLAPPED),
    "zcore-offload": functools.partial(ours, placement="host", offload=_OVERLAPPED),
    "zcore-budget": ours_in_a_budget,
    "zcore-nvme": functools.partial(ours, offload="nvme"),
}
