"""Values that are kept as one byte each."""

import attrs
import torch

_SCALE = torch.float32
_BLOCKS_AT_ONCE = 1024  # which bounds the temporaries


@attrs.frozen(kw_only=True)
class Encoding:
    """Each block is an fp32 scale and then a code for each value. A value is `table[code] * scale`.

    The last block may be short.
    """

    block: int
    table: tuple[float, ...]
    """Of 256 numbers."""

    def size(self, numel: int) -> int:
        """The bytes of that many values."""
        return numel + _SCALE.itemsize * -(-numel // self.block)

    def decode(self, data: torch.Tensor) -> torch.Tensor:
        """The fp32 values of flat bytes that start with a block."""
        width, table = self.size(self.block), torch.tensor(self.table, dtype=_SCALE, device=data.device)
        blocks = -(-len(data) // width)
        values = table.new_empty(blocks, self.block)
        for start in range(0, blocks, _BLOCKS_AT_ONCE):
            piece = data[start * width : (start + _BLOCKS_AT_ONCE) * width]
            rows = torch.nn.functional.pad(piece, (0, -len(piece) % width)).view(-1, width)
            scales, codes = rows[:, : _SCALE.itemsize].reshape(-1).clone().view(_SCALE), rows[:, _SCALE.itemsize :]
            torch.mul(table[codes.int()], scales[:, None], out=values[start : start + len(rows)])
        return values.view(-1)[: len(data) - _SCALE.itemsize * blocks]
