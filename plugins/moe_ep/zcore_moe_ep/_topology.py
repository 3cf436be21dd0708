"""`topology="expert"`."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from zcore import Mesh, TopologyStrategy, World, ZcoreError
from zcore_moe_ep._divided import DividedForward, has_foreign_forward, holds_experts, is_divided, obstacle
from zcore_moe_ep._exchange import Team
from zcore_moe_ep._experts import is_moe_tensor, mark

_REPLACED = "its forward has been replaced. Wrap or compile the block around it instead"


class ExpertTopology(TopologyStrategy):
    """Groups of `size` ranks, by default all, divide each layer's experts."""

    zoo_tag = "moe"

    def __init__(self, size: int | None = None, adjacent: bool = True) -> None:
        if size is not None and (isinstance(size, bool) or not isinstance(size, int) or size < 1):
            raise ZcoreError(f'topology "expert": size={size!r} is not valid. Give a number of ranks, 1 or more.')
        if not isinstance(adjacent, bool):
            raise ZcoreError(f'topology "expert": adjacent={adjacent!r} is not valid. Use true or false.')
        self._size, self._adjacent = size, adjacent
        self._models = 0

    @property
    def ranks(self) -> list[int]:
        """This rank's group, in the order of their experts."""
        return list(self._team.ranks)

    def setup(self, world: World) -> None:
        super().setup(world)
        size = self._size or world.axes.get("expert", world.size)
        if world.axes.get("expert", size) != size:
            raise ZcoreError(f'topology "expert" has size={size}, but the DeviceMesh has {world.axes["expert"]}.')
        if world.size % size:
            raise ZcoreError(
                f'topology "expert": {world.size} ranks do not divide into groups of size={size}. '
                f"Use size {_sizes_for(world.size)}."
            )
        count = world.size // size
        groups: Sequence[Sequence[int]] = [
            range(i * size, (i + 1) * size) if self._adjacent else range(i, world.size, count) for i in range(count)
        ]
        if "expert" in world.axes:  # the user has given a DeviceMesh
            groups = world.team("expert").groups
        self._team = Team(world, next(list(group) for group in groups if world.rank in group))
        world.group(self._team.ranks)
        self._dense = Mesh([range(world.size)])
        self._experts = Mesh([[group[part] for part in range(size) for group in groups]], parts=size)

    def adapt(self, model: nn.Module) -> None:
        layers: dict[str, Any] = {name: module for name, module in model.named_modules() if holds_experts(module)}
        if not layers and not self._models:
            raise ZcoreError(
                f'topology "expert": {type(model).__name__} has no expert layer. It takes zcore_moe_ep.MoE, and the '
                'fused experts of transformers 5. Use topology "data", or prepare the model with experts first.'
            )
        size, counts = len(self._team.ranks), [module.num_experts for module in layers.values()]
        undivided = {module for module in layers.values() if size > 1 and not is_divided(module, self._team)}
        for name, module in layers.items():
            if module.num_experts % size:
                raise ZcoreError(
                    f'topology "expert": {module.num_experts} experts do not divide over size={size}, in {name}. '
                    f"Use size {_sizes_for(self.world.size, *counts)}, which divide both the experts and the "
                    f"{self.world.size} ranks."
                )
            is_replaced = module in undivided and has_foreign_forward(module)
            if reason := _REPLACED if is_replaced else obstacle(module):
                raise ZcoreError(f'topology "expert": the experts of {name} cannot be divided, because {reason}.')
        for name, module in layers.items():
            for parameter in module.parameters(recurse=False):
                mark(parameter)
            if module in undivided:
                label = f"{name}{f' of model {self._models}' if self._models else ''}"
                module.forward = DividedForward(module, label, self._team)

    def prepared(self, model: nn.Module) -> None:
        self._models += 1

    def mesh(self, name: str, parameter: nn.Parameter) -> Mesh:
        return self._experts if is_moe_tensor(parameter) and self._experts.parts > 1 else self._dense


def _sizes_for(*counts: int) -> str:
    *others, last = (size for size in range(1, min(counts) + 1) if all(count % size == 0 for count in counts))
    return f"{', '.join(map(str, others))} or {last}" if others else str(last)
