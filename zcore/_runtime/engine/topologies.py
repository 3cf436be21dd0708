"""Several topologies as one."""

import collections
import functools
from collections.abc import Sequence

import torch

from zcore._kernel.axes import Axis, Mesh
from zcore._kernel.errors import ZcoreError
from zcore._kernel.topology import TopologyStrategy, World


class Topologies(TopologyStrategy):
    """What a list in the setting `topology` becomes. Indexing gives its members."""

    def __init__(self, members: Sequence[TopologyStrategy]) -> None:
        self._members = members

    def __getitem__(self, index: int) -> TopologyStrategy:
        return self._members[index]

    def __len__(self) -> int:
        return len(self._members)

    def named_axes(self, hosts: Sequence[int]) -> Sequence[Axis]:
        return [axis for member in self._members for axis in member.named_axes(hosts)]

    def setup(self, world: World) -> None:
        super().setup(world)
        for member in self._members:
            member.setup(world)

    def adapt(self, model: torch.nn.Module) -> None:
        for member in self._members:
            member.adapt(model)

    def prepared(self, model: torch.nn.Module) -> None:
        for member in self._members:
            member.prepared(model)

    def mesh(self, name: str, parameter: torch.nn.Parameter) -> Mesh:
        meshes = [member.mesh(name, parameter) for member in self._members]
        if sum(mesh.parts > 1 for mesh in meshes) > 1:
            raise ZcoreError(f"Two of the topologies cut {name} into parts. Leave it to one of them.")
        # One that shards over all ranks asks for nothing.
        meshes = [mesh for mesh in meshes if len(mesh.rows) > 1 or mesh.parts > 1] or meshes[:1]
        mesh = meshes[0] if len(meshes) == 1 else _combined(tuple(meshes))
        if mesh is None:
            copy, parts = min(len(each.rows[0]) for each in meshes), max(each.parts for each in meshes)
            raise ZcoreError(
                f"The topologies do not fit together on {name}: each copy of it is on {copy} ranks, which do not "
                f'hold its {parts} parts equally. Give "hybrid" a size that is a multiple of the ranks that those span.'
            )
        return mesh

    def close(self) -> None:
        for member in self._members:
            member.close()


@functools.lru_cache(maxsize=16)
def _combined(meshes: tuple[Mesh, ...]) -> Mesh | None:
    """Ranks shard one copy if they do so in every mesh, and each keeps its part. None if the copies would be unlike.

    The rows (0, 1, 2, 3) and (4, 5, 6, 7), with a mesh whose parts are the even and the odd ranks, give the rows
    (0, 2, 1, 3) and (4, 6, 5, 7).
    """
    cut = max(meshes, key=lambda mesh: mesh.parts)
    row_numbers = [{rank: number for number, row in enumerate(mesh.rows) for rank in row} for mesh in meshes]
    part_of = {rank: place * cut.parts // len(row) for row in cut.rows for place, rank in enumerate(row)}
    rows: dict[tuple[int | None, ...], list[int]] = collections.defaultdict(list)
    for rank in part_of:
        rows[tuple(numbers.get(rank) for numbers in row_numbers)].append(rank)
    counts = {[part_of[rank] for rank in row].count(part) for row in rows.values() for part in range(cut.parts)}
    return Mesh(rows.values(), cut.parts, cut.dim, cut.axis) if len(counts) == 1 else None
