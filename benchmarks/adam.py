"""Times one Adam step on the host: the native kernel beside torch's fused Adam, in alternating rounds.

With 16-bit gradients and weights torch makes three passes (widen the gradient, step, narrow the weight), and the
kernel one.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from zcore_optim_nvme import CPUAdam
from zcore_optim_nvme._adam import adam_update
from zcore_optim_nvme._library import describe

Step = Callable[[], object]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def contenders(elements: int, dtype: torch.dtype) -> tuple[Step, Step]:
    """Torch's step and the native one. They share their tensors, so that neither has luckier memory."""
    weight = torch.randn(elements)
    weight.grad = wide_grad = torch.randn(elements)
    fused = torch.optim.AdamW([weight], lr=1e-3, weight_decay=0.01, fused=True)
    fused.step()
    state = fused.state[weight]
    if dtype == torch.float32:
        native = CPUAdam([weight], lr=1e-3, weight_decay=0.01)
        native.state[weight] = state
        return fused.step, native.step

    grad, low = wide_grad.to(dtype), weight.to(dtype)

    def three_passes() -> None:
        wide_grad.copy_(grad)
        fused.step()
        low.copy_(weight)

    def one_pass() -> None:
        state["step"] += 1
        adam_update(
            weight,
            grad,
            state["exp_avg"],
            state["exp_avg_sq"],
            step=int(state["step"]),
            lr=1e-3,
            betas=(0.9, 0.999),
            eps=1e-8,
            weight_decay=0.01,
            decoupled=True,
            low=low,
        )

    return three_passes, one_pass


def median_times(steps: tuple[Step, ...], rounds: int) -> list[float]:
    times: dict[Step, list[float]] = {step: [] for step in steps}
    for step in steps:
        step()
    for index in range(rounds):
        for step in reversed(steps) if index % 2 else steps:
            start = time.perf_counter()
            step()
            times[step].append(time.perf_counter() - start)
    return [statistics.median(times[step]) for step in steps]


def positive(text: str) -> int:
    value = int(float(text))
    if value < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--elements", type=positive, default=100_000_000, help="default: 1e8, which needs 2 GB")
    parser.add_argument("--threads", type=positive, default=1, help="default: 1, as a rank has under torchrun")
    parser.add_argument("--rounds", type=positive, default=5, help="in each trial; default: 5")
    parser.add_argument("--trials", type=positive, default=7, help="each has fresh tensors; default: 7")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    print(f"{describe()}; torch {torch.__version__}")
    print(f"elements: {args.elements:,}; threads: {args.threads}; medians of {args.trials} trials")
    print(f"{'':4}  {'torch ms':>9}  {'zcore ms':>9}  {'speed-up':>8}  {'range':>9}")
    for name, dtype in DTYPES.items():
        # The ratio varies more between allocations than between rounds on the same tensors.
        trials = [median_times(contenders(args.elements, dtype), args.rounds) for _ in range(args.trials)]
        theirs, ours = (statistics.median(times) * 1e3 for times in zip(*trials, strict=True))
        ratios = [one / other for one, other in trials]
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        print(f"{name:4}  {theirs:9.2f}  {ours:9.2f}  {statistics.median(ratios):7.2f}x  {spread:>9}")


if __name__ == "__main__":
    main()
