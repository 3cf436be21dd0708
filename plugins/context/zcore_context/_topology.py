"""`topology="context"`."""

import weakref
from collections.abc import Sequence

from torch import nn

from zcore import Axis, Mesh, TopologyStrategy, World, ZcoreError
from zcore_context._entries import Entry, entries_of
from zcore_context._mixing import MixingGuard, refuse_mixing_layers
from zcore_context._token_wise import TokenWise, is_token_wise

_AXIS = "context"


class ContextTopology(TopologyStrategy):
    """Groups of `size` ranks, by default all, divide each sequence. Parameters are sharded over all ranks.

    A model that is not from transformers has its sequence in dimension `dim` of its first tensor, or of its `inputs`.
    """

    zoo_tag = "attention"

    def __init__(self, size: int | None = None, dim: int = 1, inputs: str | Sequence[str] = ()) -> None:
        if type(dim) is not int:
            raise ZcoreError(f'topology "context": dim={dim!r} is not valid. Give a dimension, such as 1.')
        names = [inputs] if isinstance(inputs, str) else inputs
        if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
            raise ZcoreError(f'topology "context": inputs={inputs!r} is not valid. Give names of arguments.')
        self._size, self._dim, self._inputs = size, dim, [name.strip() for name in names]
        self._guard = MixingGuard()
        self._hooked: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def named_axes(self, hosts: Sequence[int]) -> Sequence[Axis]:
        return [Axis(_AXIS, self._size, before_gather=self._guard.before_gather)]

    def setup(self, world: World) -> None:
        super().setup(world)
        self._team, self._everyone = world.team(_AXIS), Mesh([range(world.size)])
        self._guard.warns = world.rank == 0

    def adapt(self, model: nn.Module) -> None:
        if len(self._team.ranks) > 1:
            refuse_mixing_layers(model, entries_of(model, self._inputs))

    def prepared(self, model: nn.Module) -> None:
        if len(self._team.ranks) == 1:
            return
        entries = entries_of(model, self._inputs)
        for module in [module for module in model.modules() if module not in self._hooked]:
            if module in entries:
                Entry(self._team, self._guard, self._dim, self._inputs).hook(module)
            elif is_token_wise(module):
                TokenWise(self._team).hook(module)
            else:
                continue
            self._hooked.add(module)

    def mesh(self, name: str, parameter: nn.Parameter) -> Mesh:
        return self._everyone
