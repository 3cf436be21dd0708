"""What a rule is given, and the table of rules."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import attrs
import torch

from zcore._kernel.axes import Cut
from zcore._runtime.divided.cuts import length_of, moved
from zcore._runtime.divided.divider import Divider

_Rule = TypeVar("_Rule", bound=Callable[..., Any])

RULES: dict[object, Callable[..., Any]] = {}
"""By function. A rule takes a `Call`, and then the function's own arguments."""


class NeedsWhole(Exception):
    """A rule does not apply to this call."""


@attrs.define(eq=False)
class Call:
    """One call of a function, as one team sees it."""

    function: Callable[..., Any]
    name: str
    team: Divider
    lead: torch.Tensor
    """The first argument that the team divides."""
    cut: Cut
    """The lead's."""

    @property
    def piece(self) -> torch.Tensor:
        return self.team.piece(self.lead, self.cut)

    def only(self, tensor: object, *others: object) -> torch.Tensor:
        """The piece of the lead, which must be this argument. The team must divide none of the others."""
        require(tensor is self.lead and not any(map(self.team.cut_of, others)))
        return self.piece

    def whole(self, value: Any) -> Any:
        return self.team.whole(value, self.name) if isinstance(value, torch.Tensor) else value

    def along(self, value: Any, dim: int | None, cut: Cut | None = None) -> Any:
        """An argument's piece, where `dim` is its dimension that goes with the cut. With none, it is broadcast."""
        if dim is None or not isinstance(value, torch.Tensor) or not -value.ndim <= dim < value.ndim:
            return self.whole(value)
        if value.shape[dim] == 1:
            return self.whole(value)
        cut = cut or self.cut
        require(value.shape[dim] == length_of(cut))
        return self.team.piece(value, moved(cut, dim % value.ndim))

    def join(self, result: Any, dim: int | None = None) -> Any:
        """Make divided tensors of the pieces in a result, with the lead's cut in this dimension, or else in its own."""
        if isinstance(result, torch.Tensor):
            return self.team.join(result, self.cut if dim is None else moved(self.cut, dim % result.ndim))
        return type(result)([self.join(each, dim) for each in result])


def rule_for(names: str = "", *functions: Hashable) -> Callable[[_Rule], _Rule]:
    """Register a rule for some functions, and for the functions and tensor methods that have these names."""

    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys([*named(names), *functions], rule))
        return rule

    return register


def named(names: str) -> Iterable[Hashable]:
    """A property is known by its getter."""
    for name in names.split():
        found: list[Any] = [vars(torch).get(name), getattr(torch.Tensor, name, None)]
        yield from (each if callable(each) else each.__get__ for each in found if _is_function_or_property(each))


def _is_function_or_property(value: Any) -> bool:
    return not isinstance(value, type) and (callable(value) or hasattr(value, "__get__"))


def require(condition: object) -> None:
    if not condition:
        raise NeedsWhole


def dims_in(dims: int | Sequence[int] | None, tensor: torch.Tensor) -> list[int]:
    """As reductions read them: none means all."""
    dims = [dims] if isinstance(dims, int) else dims or range(tensor.ndim)
    require(all(isinstance(dim, int) and -tensor.ndim <= dim < tensor.ndim for dim in dims))
    return [dim % tensor.ndim for dim in dims]


def sizes_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[int]:
    """A shape, or an order of dimensions, which may be spread over the arguments or be one of them."""
    given = [*args, *kwargs.values()]
    sizes = given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given
    require(all(isinstance(size, int) for size in sizes))
    return list(sizes)


def precise(dtype: torch.dtype) -> torch.dtype:
    """What sums are taken in."""
    return torch.promote_types(dtype, torch.float32)


def is_autocasting(tensor: torch.Tensor) -> bool:
    kind = tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
