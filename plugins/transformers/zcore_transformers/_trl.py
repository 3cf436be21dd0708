"""TRL computes its losses in tiles of a fixed size, inside autograd Functions, where no strategy can divide them."""

import contextlib
import sys
from collections.abc import Iterator

from zcore import Engine

_COPIES = {"trl.kernels.chunked_logprob": 8, "trl.kernels.chunked_divergence": 14}
"""How many copies of a tile each kernel's backward holds without Triton."""
_ROWS = "TOKEN_CHUNK_SIZE"
_BYTES_A_ROW = 32768 * 4  # a tile is that wide, and in fp32
_SHARE = 8  # the tiles take one part in this many of the device
_FEWEST_ROWS = 16


@contextlib.contextmanager
def tiles_that_fit(engine: Engine) -> Iterator[None]:
    """Meanwhile TRL's tiles have no more rows than the budget has room for. That changes only the order of a sum."""
    with contextlib.ExitStack() as stack:
        for name, copies in _COPIES.items():
            kernel = sys.modules.get(name)
            if (stock := getattr(kernel, _ROWS, None)) is not None:
                stack.callback(setattr, kernel, _ROWS, stock)
                setattr(kernel, _ROWS, min(stock, _rows_that_fit(engine, copies)))
        yield


def _rows_that_fit(engine: Engine, copies: int) -> int:
    """A power of 2, so that runs repeat."""
    memory = engine.report()["memory"]
    capacity: int = memory.get("device", memory["host"])["capacity"]
    fitting = max(capacity // _SHARE // (copies * _BYTES_A_ROW), _FEWEST_ROWS)
    return 1 << (fitting.bit_length() - 1)
