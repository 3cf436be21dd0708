"""What is to be planned."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch

import zcore

UNLIMITED = 1 << 60
PROCESS = 350_000_000
"""The resident memory of a process that has imported torch and transformers."""
AUTOCAST = "bf16-mixed"


@attrs.frozen
class Kernels:
    """How a kind of device computes, as far as that changes what it holds."""

    fused_attention: bool
    """Whether attention can do without the whole score matrix."""
    attention_fuses_dropout: bool
    boolean_dropout: bool
    """Whether dropout keeps a byte for each element, and not a value."""
    autocasts_to_fp32: bool
    """Whether autocast runs powers, norms and softmax in fp32."""
    foreach: bool
    """Whether torch's optimizers update a list of tensors at once."""


_ON_A_DEVICE = {"boolean_dropout": True, "autocasts_to_fp32": True, "foreach": True}
KERNELS = {
    "cuda": Kernels(fused_attention=True, attention_fuses_dropout=True, **_ON_A_DEVICE),
    "cpu": Kernels(fused_attention=True, attention_fuses_dropout=False, **dict.fromkeys(_ON_A_DEVICE, False)),
    "sim": Kernels(fused_attention=False, attention_fuses_dropout=False, **_ON_A_DEVICE),
}


@attrs.frozen
class Optimizer:
    """A kind of optimizer that a plan can assume."""

    _cls: Any
    _options: Mapping[str, Any] = attrs.Factory(dict)
    scratch: int = 0
    """The temporaries of an update, as a multiple of what it updates at once."""

    def over(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        return self._cls(parameters, **self._options)


OPTIMIZERS = {
    "adamw": Optimizer(torch.optim.AdamW, scratch=1),
    "adam": Optimizer(torch.optim.Adam, scratch=1),
    "momentum": Optimizer(torch.optim.SGD, {"momentum": 0.9}),
    "sgd": Optimizer(torch.optim.SGD),
}


@attrs.frozen(kw_only=True)
class Job:
    """The machine, the batch and the settings that a plan is for."""

    device: str
    capacities: Mapping[str, int]
    """Each rank's bytes by tier, the nearest first. On the CPU there is no "device"."""
    on_disk: float | None = None
    """The `fraction` of `offload="nvme"`, if it is used."""
    process_memory: int = PROCESS
    """What each rank holds on the host besides the job's tensors."""
    ranks: int = 1
    batch: int | None = None
    sequence: int | None = None
    micro_batches: int = 1
    precision: str = "fp32"
    keep_fp32: Sequence[str] = ()
    reduce_dtype: str = "fp32"
    checkpointing: bool = False
    optimizer: str = "adamw"
    unit_size: int | None = None
    expert_size: int | None = None
    """The `size` of `topology="expert"`, if it is used."""
    quantize: str | None = None
    lora: int | None = None
    """The rank of an adapter on every linear layer, which is then all that is trained."""

    @property
    def state_tier(self) -> dict[str, float] | None:
        return None if self.on_disk is None else {"disk": self.on_disk, "host": 1 - self.on_disk}

    def budget(self, stage: int, capacities: Mapping[str, int], reserved: Mapping[str, int]) -> zcore.Budget:
        """The one that the engine would give a placement."""
        return zcore.Budget(
            stage=stage,
            capacities=capacities,
            reserved=reserved,
            device_is_host=self.device == "cpu",
            state_tier=self.state_tier,
            micro_batches=self.micro_batches,
            transfers_copy=self.ranks > 1,
        )

    def units(self, model: torch.nn.Module, parts: Mapping[str, int]) -> list[zcore.UnitInfo]:
        """Those that the engine would make."""
        optimizer = OPTIMIZERS[self.optimizer].over(model.parameters())
        return zcore.describe_units(
            model,
            optimizer,
            world_size=self.ranks,
            precision=self.precision,
            unit_size=self.unit_size,
            keep_fp32=self.keep_fp32,
            meshes={name: zcore.Mesh([range(self.ranks)], count) for name, count in parts.items() if count > 1},
        )

    def tier(self, name: str) -> str:
        """The memory behind a tier's name."""
        return "host" if name == "device" and self.device == "cpu" else name
