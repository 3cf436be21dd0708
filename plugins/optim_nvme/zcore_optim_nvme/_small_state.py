"""Adam's moments in bf16 or in 8 bits. csrc/small.c does the same arithmetic, in the pass of the update.

Note: 8-bit moments
A code is a tiny float, whose exponent counts from that of the largest in its block of 256. The first moment has a sign,
three bits of fraction and 15 octaves, below which it is zero. The second is coded by its square root, with four bits
and 16 octaves, and is never taken for less than the least of those, which would make an update huge. Decoded values
come back unchanged from being encoded again, as when a shard moves or is loaded.

Note: dithering
By default the second moment changes by 0.1% in a step, which rounding to the nearest value would undo in either form.
So a value is rounded up or down by a number that depends only on the step and on its place in its block. It is right
on average, and a run still repeats bit for bit.
"""

from collections.abc import Iterator

import attrs
import torch
from torch import Tensor

from zcore import Encoding, MakeSlot, Slot, SlotInfo

BLOCK = 256
MOMENTS = ("exp_avg", "exp_avg_sq")
STATES = ("fp32", "bf16", "8bit")
TOLERANCES = {"fp32": 0.0, "bf16": 2.0**-8, "8bit": 2.0**-4}

_PIECE = 1024 * BLOCK  # elements, which bounds the temporaries
_FRACTION_BITS, _BIAS, _NOT_FINITE = 23, 127, 255  # of an fp32, and of its exponent
_AVERAGE_BITS, _ROOT_BITS, _BF16_BITS = 3, 4, 7  # of the fraction, that each form keeps
_TOP_OCTAVE = 15
_LEAST_EXPONENT = _BIAS - 48  # below it, the square of a code's value could be subnormal


def _magnitudes(bits: int) -> list[float]:
    return [(1 + part / 2**bits) * 2.0 ** (octave - _TOP_OCTAVE) for octave in range(16) for part in range(2**bits)]


_UNSIGNED = [0.0] * 2**_AVERAGE_BITS + _magnitudes(_AVERAGE_BITS)[2**_AVERAGE_BITS :]
_AVERAGES = Encoding(block=BLOCK, table=(*_UNSIGNED, *(-each for each in _UNSIGNED)))
_SQUARES = Encoding(block=BLOCK, table=tuple(root**2 for root in _magnitudes(_ROOT_BITS)))

Form = torch.dtype | Encoding


class SmallSlot(Slot):
    """One moment. The kernel works on `inner` itself, and all else goes through `read` and `write`."""

    compact_form: Form

    def __init__(self, state: str, info: SlotInfo, make: MakeSlot) -> None:
        self.compact_form = form = (
            torch.bfloat16 if state == "bf16" else _SQUARES if info.key == MOMENTS[1] else _AVERAGES
        )
        dtype = torch.uint8 if isinstance(form, Encoding) else form
        self.inner = make(attrs.evolve(info, numel=extent(form, info.numel), dtype=dtype))
        self.step: int | None = None
        """The one that the next write is dithered for. With none, it rounds to the nearest value."""

    def read(self) -> Tensor:
        return decode(self.compact_form, self.inner.read())

    def read_compact(self) -> Tensor:
        return self.inner.read()

    def write_compact(self, data: Tensor) -> None:
        self.inner.write(data)

    def read_pieces(self) -> Iterator[Tensor]:
        return self.inner.read_pieces()

    def write(self, values: Tensor) -> None:
        step, self.step = self.step, None
        self.inner.write(encode(self.compact_form, values.detach(), step))


def extent(form: Form, numel: int) -> int:
    """The elements that this many values take."""
    return form.size(numel) if isinstance(form, Encoding) else numel


def decode(form: Form, data: Tensor) -> Tensor:
    return form.decode(data) if isinstance(form, Encoding) else data.float()


def encode(form: Form, values: Tensor, step: int | None) -> Tensor:
    """On the host."""
    dtype = torch.uint8 if isinstance(form, Encoding) else form
    data = torch.zeros(extent(form, len(values)), dtype=dtype, device="cpu")
    for start in range(0, len(values), _PIECE):
        piece = values[start : start + _PIECE].to("cpu", torch.float32)
        if piece.any():  # new state is all zeros
            blocks = torch.nn.functional.pad(piece, (0, -len(piece) % BLOCK)).view(-1, BLOCK)
            encoded = _coded(form, blocks, step) if isinstance(form, Encoding) else _in_bf16(blocks, step)
            size = extent(form, len(piece))
            data[extent(form, start) :][:size] = encoded.view(-1)[:size]
    return data


def _rounded(blocks: Tensor, bits: int, step: int | None) -> Tensor:
    """Each value's sign, its exponent and that many bits of its fraction, as an integer."""
    dropped = _FRACTION_BITS - bits
    if step is None:
        return (blocks.view(torch.int32) + (1 << dropped - 1)) >> dropped
    spread = (torch.arange(BLOCK, device="cpu") * 0xC13FA9A9 + step * 0x9E3779B9 % 2**32) % 2**32
    return (blocks.view(torch.int32) + (spread >> 32 - dropped).int()) >> dropped


def _in_bf16(blocks: Tensor, step: int | None) -> Tensor:
    return _rounded(blocks, _BF16_BITS, step).short().view(torch.bfloat16).masked_fill(blocks.isnan(), torch.nan)


def _coded(form: Encoding, blocks: Tensor, step: int | None) -> Tensor:
    """A row of bytes for each block."""
    is_square = form is _SQUARES
    bits = _ROOT_BITS if is_square else _AVERAGE_BITS
    rounded = _rounded(blocks.sqrt() if is_square else blocks, bits, step)
    magnitudes = rounded & (1 << 8 + bits) - 1
    largest = magnitudes.amax(dim=1, keepdim=True)
    exponent = (largest >> bits).clamp(min=_LEAST_EXPONENT)
    codes = (magnitudes - (exponent - _TOP_OCTAVE << bits)).clamp(min=0)
    scale = (exponent << _FRACTION_BITS).view(torch.float32)
    if is_square:
        scale = scale.square()
    else:
        codes = codes * (codes >> bits > 0) | (rounded < 0) * 0x80
    scale = scale.masked_fill(largest == 0, 0).masked_fill(exponent == _NOT_FINITE, torch.nan)
    return torch.cat([scale.view(torch.uint8), codes.to(torch.uint8)], dim=1)
