"""`topology="tensor"`."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from zcore import Axis, Mesh, TopologyStrategy, World, ZcoreError
from zcore_tensor._experts import SharedExperts, expert_layers
from zcore_tensor._matrices import Matrix, matrices_of, require_divisible
from zcore_tensor._plans import Style, read_plan, styles_from_config, styles_from_plan, vocabulary_styles

_AXIS = "tensor"


class TensorTopology(TopologyStrategy):
    """Groups of `size` ranks, by default all, divide matrices. The ranks that have the same part shard it.

    It only says which dimension of which parameter is cut. The engine then shows the model divided weights.
    """

    zoo_tag = "tp_plan"

    def __init__(self, size: int | None = None, plan: Mapping[str, object] | None = None, vocabulary: bool = True):
        if not isinstance(vocabulary, bool):
            raise ZcoreError(f'topology "tensor": vocabulary={vocabulary!r} is not valid. Use true or false.')
        self._size, self._plan, self._vocabulary = size, read_plan(plan), vocabulary
        self._has_prepared = False
        self._model: nn.Module | None = None  # the one that is being prepared
        self._matrices: dict[torch.Tensor, Matrix] = {}
        self._experts: dict[str, nn.Module] | None = None

    def named_axes(self, hosts: Sequence[int]) -> Sequence[Axis]:
        return [Axis(_AXIS, self._size)]

    def setup(self, world: World) -> None:
        super().setup(world)
        self._team, self._everyone = world.team(_AXIS), Mesh([range(world.size)])
        self._meshes = [self._team.mesh(dim) for dim in (0, 1)]

    def adapt(self, model: nn.Module) -> None:
        if len(self._team.ranks) > 1:
            self._model, self._matrices, self._experts = model, matrices_of(model, self._styles(model)), None

    def mesh(self, name: str, parameter: nn.Parameter) -> Mesh:
        if self._model is not None and self._experts is None:
            self._finish_plan(self._model)
        if (matrix := self._matrices.get(parameter)) is None:
            return self._everyone
        mesh = self._meshes[matrix.dim]
        return Mesh(mesh.rows, mesh.parts) if matrix.counts == "experts" else mesh

    def prepared(self, model: nn.Module) -> None:
        for module in (self._experts or {}).values():
            module.forward = SharedExperts(module, self.world, self._team)
        self._has_prepared, self._model, self._matrices, self._experts = True, None, {}, None

    def _styles(self, model: nn.Module) -> dict[nn.Module, Style]:
        """The first model must have a plan. A later one, such as a small reward model, may go without."""
        if self._plan is not None:
            styles = styles_from_plan(model, self._plan, must_match=not self._has_prepared)
        elif not (styles := styles_from_config(model)) and not self._has_prepared:
            raise ZcoreError(
                f'topology "tensor": {type(model).__name__} has no tp_plan in its config. Give one, such as '
                'plan={"blocks.*.mlp.up": "colwise", "blocks.*.mlp.down": "rowwise"}.'
            )
        if not styles:
            return {}
        vocabulary = vocabulary_styles(model)
        if not self._vocabulary:
            return {module: style for module, style in styles.items() if module not in vocabulary}
        return vocabulary | styles

    def _finish_plan(self, model: nn.Module) -> None:
        """Only now has every other topology adapted the model, and so taken the experts if it wants them."""
        self._experts = expert_layers(model) if self._plan is None and self._matrices else {}
        for name, module in self._experts.items():
            for own, parameter in module.named_parameters(name, recurse=False):
                self._matrices[parameter] = Matrix(own, 0, len(parameter), "experts")
        require_divisible(self._matrices.values(), len(self._team.ranks), self.world.size)
