"""How to compute any rows of a matrix, from tensors that exist."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from zcore_gemini import _torch_private as private
from zcore_gemini._deferred.bypassed import SavedVersion

Rows = slice | torch.Tensor
"""A range of rows, or their numbers."""


@attrs.define(eq=False)
class Leaf:
    """Stands for a tensor that exists. It does not hold it, so that a formula can outlive the tensor's memory."""

    by_rows: bool
    """Whether each row needs only its own row of it, as with hidden states. Else each needs all, as with a weight."""


@attrs.define(eq=False)
class Call:
    """A function that works row by row."""

    function: Callable[..., Any]
    operands: Sequence["Node"]


@attrs.define(eq=False)
class Pick:
    """Some rows of another node, in any order."""

    source: "Node"
    rows: int | torch.Tensor
    """The number of each; or that of the first, if they follow one another."""


Node = Leaf | Call | Pick


class Evaluation:
    """Computes nodes for one tile. A node that is used twice is computed once."""

    def __init__(
        self, read: Callable[[Leaf, Rows], torch.Tensor], made: Mapping[Node, torch.Tensor] | None = None
    ) -> None:
        self._read, self._made = read, made or {}
        self._known: dict[tuple[Node, object], Any] = {}
        self._indices: list[torch.Tensor] = []  # so that their identities stay their own

    def of(self, node: Node, rows: Rows) -> Any:
        is_whole = isinstance(node, Leaf) and not node.by_rows
        key = node, None if is_whole else (rows.start, rows.stop) if isinstance(rows, slice) else id(rows)
        if key not in self._known:
            self._known[key] = self._compute(node, rows)
        return self._known[key]

    def _compute(self, node: Node, rows: Rows) -> Any:
        if node in self._made:
            return self._made[node][rows]
        if isinstance(node, Leaf):
            return self._read(node, rows)
        if isinstance(node, Call):
            return node.function(*(self.of(operand, rows) for operand in node.operands))
        if not isinstance(node.rows, int):
            self._indices.append(node.rows[rows])
        elif isinstance(rows, slice):
            return self.of(node.source, slice(rows.start + node.rows, rows.stop + node.rows))
        else:
            self._indices.append(rows + node.rows)
        return self.of(node.source, self._indices[-1])


class Given(NamedTuple):
    """The tensor that a leaf stands for."""

    tensor: torch.Tensor
    version: int
    storage: torch.UntypedStorage
    required_grad: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "Given":
        return Given(tensor, private.version_of(tensor), tensor.untyped_storage(), tensor.requires_grad)

    def has_changed(self) -> bool:
        """In place, or by an assignment to its `.data`."""
        return private.version_of(self.tensor) != self.version or self.tensor.untyped_storage() is not self.storage


class Layer(NamedTuple):
    """How a product is known again in the blocks that follow."""

    position: int
    """Among the products of its block."""
    shape: torch.Size
    """That of its weight."""


class Product(NamedTuple):
    """What a rehearsal needs to know of an origin's own node."""

    node: Node
    width: int
    dtype: torch.dtype
    has_a_graph: bool


@attrs.define(eq=False)
class Origin:
    """One wide product that was not made, and what has happened to all that came of it."""

    block: str
    rows: int
    size: int
    first_node: int
    """The number of its own node in autograd's graph."""
    has_a_graph: bool
    layer: Layer | None
    """None outside a block."""
    run: object = None
    """Stands for the run of a checkpointed function that it is from, if any."""
    is_a_repeat: bool = False
    """Whether that is the function's second run."""
    is_watched: bool = False
    """Whether the user has asked for a gradient that would not exist in tiles."""
    product: Product | None = None
    was_written: bool = False
    """Whether it, or anything that came of it, has been changed in place."""
    saved_bytes: int = 0
    """By its reductions that were not tiled."""
    backward_bytes: int = 0
    """The most at once in the backward of those, with what is still saved."""
    has_fitted: bool = False
    """Whether it was made after all, since there was room."""
    was_made: bool = False
    """Whether it, or anything that came of it, has been needed whole."""
    was_tiled: bool = False
    was_bypassed: bool = False
    """Whether a loss leads past its nodes in the graph, straight to the leaves."""
    was_bypassed_in_its_run: bool = False
    saved: list[SavedVersion] | None = None
    """What the model has saved of all that came of it. None where torch checks no versions, as under a user's hooks."""


@attrs.frozen(eq=False)
class Formula:
    """A node, with the tensors that its leaves stand for."""

    node: Node
    given: Mapping[Leaf, Given]
    origins: frozenset[Origin] = frozenset()
    widest: int = 0
    """The most elements that a row has on its way."""
    stages: int = 0
    """About how many results of that width a tile has."""
    itemsize: int = 0
    """The largest of those results'."""
    has_a_graph: bool = False
    """Whether gradients flow through it to any of the tensors."""

    def gradient_bytes(self) -> int:
        """Those of its tensors."""
        return sum(each.tensor.nbytes for each in self.given.values() if each.required_grad)

    def detached(self) -> "Formula":
        return attrs.evolve(self, node=Call(torch.Tensor.detach, [self.node]), has_a_graph=False)

    def pick(self, rows: int | torch.Tensor) -> "Formula":
        return attrs.evolve(self, node=Pick(self.node, rows))


def call(function: Callable[..., Any], operands: Sequence[Formula], width: int = 0) -> Formula:
    """`width` is that of the result, if it is a new wide tensor."""
    return Formula(
        Call(function, [operand.node for operand in operands]),
        dict(itertools.chain.from_iterable(operand.given.items() for operand in operands)),
        frozenset().union(*(operand.origins for operand in operands)),
        max(width, *(operand.widest for operand in operands)),
        sum(operand.stages for operand in operands) + bool(width),
        max(operand.itemsize for operand in operands),
        any(operand.has_a_graph for operand in operands),
    )
