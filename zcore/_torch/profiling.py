"""Whether torch's profiler is on. A range that is opened while it is not would cost time for nothing."""

import torch


def is_profiling() -> bool:
    return torch._C._autograd._profiler_enabled()
