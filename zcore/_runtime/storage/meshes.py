"""Which ranks hold a tensor, and which of its elements each of them has."""

import attrs
import torch
import torch.distributed as dist

from zcore._kernel.axes import Mesh
from zcore._kernel.sharded import ShardedTensor
from zcore._kernel.sharding import ShardingStrategy
from zcore._runtime.control.groups import ProcessGroups


@attrs.frozen(eq=False)
class LocalMesh:
    """A `Mesh` as this rank sees it."""

    mesh: Mesh
    row: tuple[int, ...]
    """The ranks that share one copy of the tensor with this one."""
    index: int
    """This rank's place in its row."""
    _groups: ProcessGroups  # a reference to a process group itself would keep its sockets open after close()
    _part: "LocalMesh | None" = None

    @property
    def rows(self) -> tuple[tuple[int, ...], ...]:
        return self.mesh.rows

    @property
    def parts(self) -> int:
        return self.mesh.parts

    @property
    def part(self) -> "LocalMesh":
        """The mesh of this rank's part, whose ranks gather and reduce it."""
        return self._part or self

    @property
    def group(self) -> dist.ProcessGroup:
        return self._groups.of(self.row)

    @property
    def replicas(self) -> dist.ProcessGroup | None:
        """The ranks that hold the same shard, if there are others."""
        return self._groups.of([row[self.index] for row in self.rows]) if len(self.rows) > 1 else None

    def shard_size(self, numel: int) -> int:
        return -(-numel // len(self.row))

    def held_by(self, index: int, numel: int) -> slice:
        """The elements that a rank of the row holds, without its padding. Each part is padded on its own."""
        part, place = divmod(index, len(self.part.row))
        length, size = numel // self.parts, self.shard_size(numel)
        return slice(part * length + min(place * size, length), part * length + min((place + 1) * size, length))

    def own_part(self, numel: int) -> slice:
        part, length = self.index // len(self.part.row), numel // self.parts
        return slice(part * length, (part + 1) * length)


class Meshes:
    """The meshes that are in use, each with its process groups."""

    def __init__(self, rank: int, size: int, groups: ProcessGroups, sharding: ShardingStrategy) -> None:
        self._rank, self._size, self._groups, self._sharding = rank, size, groups, sharding
        self._known: dict[Mesh, LocalMesh] = {}

    @property
    def everyone(self) -> dist.ProcessGroup:
        return self._groups.of(range(self._size))

    def of_everyone(self) -> LocalMesh:
        return self.of(Mesh([range(self._size)]))

    def of(self, mesh: Mesh) -> LocalMesh:
        """The first call for a mesh makes its process groups, so all ranks make that call together."""
        if mesh not in self._known:
            row = next(row for row in mesh.rows if self._rank in row)
            index, length = row.index(self._rank), len(row) // mesh.parts
            start = index - index % length
            part = self.of(Mesh(each[start : start + length] for each in mesh.rows)) if mesh.parts > 1 else None
            local = self._known[mesh] = LocalMesh(mesh, row, index, self._groups, part)
            _ = local.group, local.replicas
        return self._known[mesh]

    def cut(self, flat: torch.Tensor, mesh: LocalMesh) -> torch.Tensor:
        """This rank's shard of whole values."""
        tensor = ShardedTensor(flat[mesh.own_part(len(flat))])
        self._sharding.shard([tensor], mesh.part.group)
        return tensor.payload

    def from_rank_zero(self, flat: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
        """The values that rank 0 has, by default where they are. Collective."""
        flat = torch.empty_like(flat, device=device) if self._rank else flat.to(device)
        if flat.numel() and self._size > 1:
            dist.broadcast(flat.view(torch.uint8), group=self.everyone, group_src=0)
        return flat
