"""TRL computes its loss in tiles of a fixed size, inside an autograd Function, where no strategy can divide them."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from zcore import Engine

_KERNEL, _ROWS = "trl.kernels.chunked_logprob", "TOKEN_CHUNK_SIZE"
_BYTES_A_ROW = 8 * 32768 * 4  # without Triton, its backward holds eight fp32 copies of a tile of that width
_SHARE = 8  # the tiles take one part in this many of the device
_FEWEST_ROWS = 16


@contextlib.contextmanager
def tiles_that_fit(engine: Engine) -> Iterator[None]:
    """Meanwhile TRL's tiles have no more rows than the budget has room for. That changes only the order of a sum."""
    kernel: Any = sys.modules.get(_KERNEL)
    stock = getattr(kernel, _ROWS, None)
    if stock is None:
        yield
        return
    memory = engine.report()["memory"]
    capacity = memory.get("device", memory["host"])["capacity"]
    fitting = max(capacity // _SHARE // _BYTES_A_ROW, _FEWEST_ROWS)
    setattr(kernel, _ROWS, min(stock, 1 << (fitting.bit_length() - 1)))  # a power of 2, so that runs repeat
    try:
        yield
    finally:
        setattr(kernel, _ROWS, stock)
