"""The grid of ranks as a torch `DeviceMesh`: one that the user gives, and one for the user."""

from collections.abc import Sequence

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh

from zcore._kernel.axes import Axis
from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.grid import DATA, Grid, adopt_grid, make_grid
from zcore._runtime.control.groups import ProcessGroups
from zcore._runtime.exchange.sync import Sync

# As torchtitan, Accelerate and torch's own tutorials call them.
_OTHER_NAMES = dict.fromkeys(["dp", "dp_shard", "fsdp", "shard"], DATA)
_OTHER_NAMES |= {"dp_replicate": "replicate", "ddp": "replicate", "tp": "tensor", "ep": "expert"}
_OTHER_NAMES |= {"cp": "context", "sp": "context"}


def topologies_for(mesh: DeviceMesh) -> dict[str, str]:
    """The topology that each of its axes stands for."""
    return {axis: "hybrid" if axis == "replicate" else axis for axis, size in _sizes(mesh).items() if size > 1}


def lay_out(axes: Sequence[Axis], given: DeviceMesh | None, job_ranks: Sequence[int]) -> Grid:
    if given is None:
        return make_grid(axes, len(job_ranks))
    theirs = given.mesh.flatten().tolist()
    if sorted(theirs) != sorted(job_ranks):
        raise ZcoreError(f"The DeviceMesh has the ranks {sorted(theirs)}, but the engine has {sorted(job_ranks)}.")
    number_of = {job_rank: rank for rank, job_rank in enumerate(job_ranks)}
    return adopt_grid(axes, _sizes(given), [number_of[each] for each in theirs])


def _sizes(mesh: DeviceMesh) -> dict[str, int]:
    given = mesh.mesh_dim_names or ([DATA] if mesh.ndim == 1 else [])
    names = [_OTHER_NAMES.get(name.lower(), name.lower()) for name in given]
    if len(set(names)) != mesh.ndim:
        raise ZcoreError(
            f"The DeviceMesh has mesh_dim_names={mesh.mesh_dim_names}. Give each dimension a different one of "
            '"replicate", "data", "expert", "context" and "tensor", or the name of another topology.'
        )
    return dict(zip(names, mesh.shape, strict=True))


@attrs.define(eq=False)
class Arrangement:
    """What the user may know of the grid."""

    _grid: Grid
    _sync: Sync
    _groups: ProcessGroups
    _device: torch.device
    data_rank: int
    data_size: int

    def device_mesh(self) -> DeviceMesh:
        """Its process groups carry nothing of the engine's. Collective."""
        grid, rank = self._grid, self._sync.rank
        self._sync.agree("engine.device_mesh")
        groups = [self._groups.of(grid.group_of(rank, [axis]), purpose=f"-user-{axis}") for axis in grid.sizes]
        ranks = torch.tensor([self._groups.job_ranks[each] for each in grid.ranks], device="cpu")
        ranks = ranks.view(*grid.sizes.values())
        return DeviceMesh.from_group(groups, self._device.type, ranks, mesh_dim_names=tuple(grid.sizes))
