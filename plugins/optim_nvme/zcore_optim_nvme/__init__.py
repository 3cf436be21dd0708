"""Native Adam and optimizer offload for zcore."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zcore_optim_nvme._optimizers import CPUAdam, HybridAdam

__all__ = ["CPUAdam", "HybridAdam"]


def __getattr__(name: str) -> object:
    # Listing the plugins imports this package, and must not wait for torch.
    if name in __all__:
        from zcore_optim_nvme import _optimizers

        return getattr(_optimizers, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
