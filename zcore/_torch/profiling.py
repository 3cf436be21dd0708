"""Whether torch's profiler is on. A range that is opened while it is not would cost time for nothing."""

from collections.abc import Callable

import torch

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
