"""Decides which products are not made, and whether what follows from them is made or computed in tiles."""

import contextlib
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import attrs
import torch

import zcore
from zcore_gemini import _torch_private as private
from zcore_gemini._deferred.bypassed import SavedVersion, is_own
from zcore_gemini._deferred.checkpointed import Checkpoints, Run, is_in_forward
from zcore_gemini._deferred.formula import Formula, Layer, Node, Origin, Product
from zcore_gemini._deferred.matrix import Matrix
from zcore_gemini._deferred.products import PRODUCTS, product
from zcore_gemini._deferred.reductions import reductions
from zcore_gemini._deferred.rehearsal import Claim, rehearse
from zcore_gemini._deferred.rowwise import RowWise, works_by_rows
from zcore_gemini._deferred.tensor import Deferred
from zcore_gemini._deferred.tiles import Tiling

_HEAD_COPIES = 8
"""A loss may need this many of the logits in fp32. Until it is seen, they are deferred if those would not fit."""
_FEWEST_COPIES, _USUAL_COPIES, _MOST_COPIES = 5, 8, 12
"""How many of its widest tensor an MLP needs at once. Only one with a gate needs more than is usual."""
_LOSS_COPIES = 3
"""What a usual reduction and its backward add to the tensors that lead to it."""
_TILE_SHARE = 8
"""A tile's tensors take one part in this many of the device."""
_LARGEST_TILE = 1 << 31  # bytes
_NEGLIGIBLE = 64  # a product below one part in this many of the device is always made

Deferred.reductions = reductions()


def _rows_at_once(capacity: int, widest: int, stages: int) -> int:
    """Losses compute in fp32, whatever the logits are."""
    return max(min(capacity // _TILE_SHARE, _LARGEST_TILE) // (4 * widest * (stages + _LOSS_COPIES)), 1)


class Space(Protocol):
    """The device, as far as deferring needs to know it."""

    @property
    def capacity(self) -> int: ...

    def has_room(self, size: int, after_evicting: bool = False) -> bool: ...

    def has_room_beside_shards(self, size: int) -> bool:
        """With all of them on the device. Tiles cost less than an update on the host, so logits give way first."""


class Deferrer:
    """It is also the `Room` of every tensor that it defers."""

    def __init__(
        self, space: Space, stash: zcore.Stash, device: torch.device, count: Callable[[str, str, int], None]
    ) -> None:
        """`count` is told the block and the size of each product that is tiled."""
        self._space, self._stash, self._device, self._count = space, stash, device, count
        self._matrices, self._numbers = weakref.WeakValueDictionary[int, Matrix](), itertools.count()
        self._tilings = weakref.WeakKeyDictionary[Tiling, weakref.WeakSet[torch.UntypedStorage]]()
        self.checkpoints = Checkpoints()
        self._row_wise = RowWise(self._is_ordinary, self._new)
        self._is_computing = self._has_dropped = self._checks_versions = False
        self._in_vain: set[Layer | None] = set()  # those whose deferred products this pass has needed whole
        self._latest: Callable[[], Origin | None] = lambda: None
        self._copies: dict[Layer, int] = {}
        self._positions = itertools.count()
        self._stream_size = 0  # the elements of the running block's hidden states, which its first product takes

    def begin_pass(self) -> None:
        self._in_vain.clear()
        self.checkpoints.begin_pass()
        self._checks_versions = private.packing_hook() is None

    def begin_block(self) -> None:
        self._positions = itertools.count()

    def end_block(self, output: Any) -> None:
        """A wide tensor that a block returns is no MLP's. That block is a head."""
        for tensor in private.tensors_in(output) if self._matrices else ():
            for origin in tensor.matrix.origins if isinstance(tensor, Deferred) else ():
                origin.layer = None

    def saving(self, tensor: torch.Tensor) -> None:
        """Autograd saves a tensor. If tiles lead past its node, they have to notice a write in that node's place."""
        for origin in self._concerned_by(tensor) if self._matrices else ():
            if origin.saved is not None:
                origin.saved.append(SavedVersion.of(tensor))

    def may_defer(self, op: Any) -> bool:
        """Every operator is asked, so this is quick."""
        return op in PRODUCTS or (bool(self._matrices) and works_by_rows(op))

    def defer(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], block: str, in_a_block: bool) -> Any:
        """The deferred result of an operator that it `may_defer`, or None if that is to run after all."""
        if self._is_computing or private.is_in_a_custom_function():  # whose results are likely to go to native code
            return None
        if not is_in_forward(run := self.checkpoints.running()):
            return None
        with private.no_subclass_functions():
            if op in PRODUCTS:
                origin = None if kwargs else self._origin_of(args, block, in_a_block, run)
                return None if origin is None else self._product(op, args, origin, run)
            wide = [each for each in args if isinstance(each, Deferred)]
            if not wide or (run is not None and not all(run.is_source_of(each.matrix.origins) for each in wide)):
                return None
            if self._may_run_at_once(wide, args) or (in_a_block and self._is_the_stream(wide[0])):
                return None
            return self._row_wise.run(op, args, kwargs)

    def is_pending(self) -> bool:
        """Whether any deferred tensor may yet be computed."""
        return self.checkpoints.is_pending() or any(matrix.has_a_formula() for matrix in self._matrices.values())

    def before_write(self, tensor: torch.Tensor) -> None:
        """Whatever still needs the tensor's old values is made now, or else can no longer be."""
        if not (self._matrices or self._tilings) or isinstance(tensor, Deferred) or tensor.layout != torch.strided:
            return
        storage = tensor.untyped_storage()
        for tiling, storages in self._tilings.items():
            tiling.is_spoiled |= storage in storages
        for matrix in list(self._matrices.values()):
            if matrix.values is not None and matrix.values.untyped_storage() is storage:
                matrix.formula = None
            if matrix.formula is not None and any(each.storage is storage for each in matrix.formula.given.values()):
                if matrix.is_pending() and not any(origin.was_tiled for origin in matrix.origins):
                    with contextlib.suppress(torch.OutOfMemoryError):
                        matrix.make()
                matrix.formula = None

    def before_step(self) -> None:
        """Weights are about to change. Logits that fit after all are made, and those that were trained on let go."""
        for matrix in list(self._matrices.values()):
            if any(origin.was_bypassed for origin in matrix.origins):
                matrix.formula = None
            elif matrix.is_pending():
                self.make_if_it_fits(matrix.valid_formula(), matrix.rows, needs_gradient=False)
        for matrix in self._matrices.values():
            if matrix.values is not None:
                matrix.formula = None

    def tiling(self, formula: Formula, rows: int) -> Tiling:
        at_once = _rows_at_once(self._space.capacity, formula.widest, formula.stages)
        return Tiling(
            formula.node, list(formula.given), rows, at_once, self._device, self._stash.gathered, self._computing
        )

    def make_if_it_fits(self, formula: Formula, rows: int, needs_gradient: bool) -> bool:
        if any(origin.was_tiled for origin in formula.origins):
            return False
        related = [each for each in self._matrices.values() if each.origins <= formula.origins]
        pending = list(filter(Matrix.is_pending, related))
        to_make = sum(matrix.size for matrix in pending)
        if not self._space.has_room(to_make + self._one_copy(formula, rows)):
            return False
        if needs_gradient and not self._claim_room_to_train(formula, rows, related, to_make):
            return False
        for origin in formula.origins:
            origin.has_fitted = True
        for matrix in pending:  # the earlier ones first, since the later follow from them
            matrix.make()
        return True

    def next_to_go(self) -> Callable[[], int] | None:
        """A function that drops values which were made because they seemed to fit, and returns their bytes."""
        spare = next(filter(Matrix.is_spare, self._matrices.values()), None) if self._matrices else None
        return None if spare is None else functools.partial(self._drop, spare)

    def known_values(self) -> Mapping[Node, torch.Tensor]:
        matrices = list(self._matrices.values())
        pairs = [(each.formula.node, each.values) for each in matrices if each.formula and each.values is not None]
        return weakref.WeakValueDictionary(pairs)  # so that dropping one meanwhile frees it

    def tiled(self, formula: Formula, tiling: Tiling, tensors: Sequence[torch.Tensor]) -> None:
        self._tilings[tiling] = weakref.WeakSet(each.untyped_storage() for each in tensors)
        for origin in formula.origins:
            if origin.layer:
                copies = max(formula.stages + 1, self._copies.get(origin.layer, _FEWEST_COPIES))
                most = _MOST_COPIES if len(formula.origins) > 1 else _USUAL_COPIES
                self._copies[origin.layer] = min(copies, most)
            if not (origin.was_tiled or origin.is_a_repeat):
                self._count(origin.block, "tiled", origin.size)
            origin.was_tiled = True

    def claim_early_gradients(self, formula: Formula, tiling: Tiling) -> bool:
        """Each holds a gradient of the whole head, and a loop over samples or chunks has a sum for each."""
        held, size = sum(each.early_bytes for each in self._tilings), formula.gradient_bytes()
        if held and held + size > self._space.capacity // _TILE_SHARE:
            return False
        tiling.early_bytes = size
        return True

    def made(self, origins: frozenset[Origin]) -> None:
        """As with attention's joint projection. Autograd keeps the deferred tensor, which cannot be evicted."""
        for origin in origins:
            origin.was_made = True
        self._in_vain |= {origin.layer for origin in origins if origin.layer and origin.has_a_graph}

    def _one_copy(self, formula: Formula, rows: int) -> int:
        """The bytes of a reduction's widest operand. A kernel may copy it inside, where no rehearsal sees that."""
        casts = torch.amp.is_autocast_available(self._device.type) and torch.is_autocast_enabled(self._device.type)
        return rows * formula.widest * max(formula.itemsize, 4 if casts else 0)  # autocast computes losses in fp32

    def _claim_room_to_train(self, formula: Formula, rows: int, related: Sequence[Matrix], to_make: int) -> bool:
        """For a reduction with no tiles, and for its backward. Returns whether there was enough."""
        with self._computing():
            needs = rehearse(formula, rows, self._device)
        if needs is None:
            return False
        claim = Claim(needs, formula.origins)
        # Matrices that are not saved may well be gone by backward. If the user still has them, they are dropped.
        held = to_make if self._has_dropped else -sum(each.size for each in related if each.is_spare())
        # A later term may have to run in tiles. Its backward comes first, and its gradients wait through this one's.
        backward = claim.backward + held + formula.gradient_bytes()
        if not self._space.has_room_beside_shards(max(to_make + needs.forward, backward)):
            return False
        claim.record()
        return True

    def _may_run_at_once(self, wide: Sequence[Deferred], args: Sequence[Any]) -> bool:
        """As a metric or a copy does, on logits that have been made."""
        if any(each.matrix.values is None for each in wide):
            return False
        if torch.is_grad_enabled() and any(each.requires_grad for each in private.operands(args, {})):
            return False
        return self._space.has_room(_LOSS_COPIES * max(each.numel() * max(each.itemsize, 4) for each in wide))

    def _concerned_by(self, saved: torch.Tensor) -> Iterable[Origin]:
        """Tiles save a large operand themselves, so torch checks that. Of a small one they take a copy."""
        if isinstance(saved, Deferred):
            return saved.matrix.origins
        latest = self._latest()
        return [latest] if latest and saved.numel() <= max(latest.rows, latest.size // latest.rows) else []

    def _is_the_stream(self, operand: Deferred) -> bool:
        """As an input projection's result is. Each block would add to its formula, which keeps all from eviction."""
        matrix = operand.matrix
        is_from_outside = not any(origin.layer for origin in matrix.origins)
        return is_from_outside and self._space.has_room(_LOSS_COPIES * matrix.size, after_evicting=True)

    def _drop(self, matrix: Matrix) -> int:
        matrix.values, self._has_dropped = None, True
        self._count(next(iter(matrix.origins)).block, "recomputed", matrix.size)
        return matrix.size

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """A tile's own products are not deferred."""
        before, self._is_computing = self._is_computing, True
        try:
            yield
        finally:
            self._is_computing = before

    def _origin_of(self, args: Sequence[Any], block: str, in_a_block: bool, run: Run | None) -> Origin | None:
        """For a product that is to be deferred."""
        *_, left, right = args
        saves_a_tensor = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
        if run is not None and (run.is_a_repeat or not saves_a_tensor):
            return run.as_before() if saves_a_tensor else None
        layer = Layer(next(self._positions), right.shape) if in_a_block else None
        if layer is not None and not layer.position:
            self._stream_size = left.numel()
        rows, width = math.prod(left.shape[:-1]), right.shape[-1]
        # An adapter's way back up is no wider than what it is added to, which its formula would keep from eviction.
        if width <= left.shape[-1] or rows * width <= (self._stream_size if in_a_block else 0):
            return None
        size = rows * width * left.itemsize
        if layer in self._in_vain or not self._is_too_large(size, left.itemsize, layer):
            return None
        first_node = private.next_node_number() - 1
        origin = Origin(block, rows, size, first_node, torch.is_grad_enabled(), layer, run and run.identity)
        origin.saved = [] if self._checks_versions and is_own(private.packing_hook()) else None
        return origin

    def _product(self, op: Any, args: Sequence[Any], origin: Origin, run: Run | None) -> Deferred | None:
        if not all(map(self._is_ordinary, args)) or (formula := product(op, args)) is None:
            return None
        self._latest = weakref.ref(origin)
        if run is not None:
            run.note(origin)
        *_, left, right = args
        shape = *left.shape[:-1], right.shape[-1]
        origin.product = Product(formula.node, shape[-1], left.dtype, formula.has_a_graph)
        return self._new(attrs.evolve(formula, origins=frozenset([origin])), shape, left.dtype)

    def _is_too_large(self, size: int, itemsize: int, layer: Layer | None) -> bool:
        """Tiles cost a head little for what they save. In a block they come last, after everything has been evicted."""
        space = self._space
        if size < space.capacity // _NEGLIGIBLE:
            return False
        if layer is None:
            return not space.has_room_beside_shards(_HEAD_COPIES * size * max(4 // itemsize, 1))
        # Until its activation has been seen. Nothing that a checkpointed function saves can be evicted.
        copies = self._copies.get(layer, _USUAL_COPIES if self.checkpoints.running() is None else _MOST_COPIES)
        return not space.has_room(copies * size + space.capacity // _TILE_SHARE, after_evicting=True)

    def _is_ordinary(self, tensor: torch.Tensor) -> bool:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        return (is_plain or self._stash.is_weight(tensor)) and tensor.device == self._device

    def _new(self, formula: Formula, shape: Sequence[int], dtype: torch.dtype) -> Deferred:
        formula = attrs.evolve(formula, itemsize=max(formula.itemsize, dtype.itemsize))
        matrix = Matrix(math.prod(shape[:-1]), shape[-1], dtype, self, formula, formula.origins)
        self._matrices[next(self._numbers)] = matrix
        with private.no_dispatch():
            like = torch.empty(shape, dtype=dtype, device="meta")
        return Deferred.of(matrix, like, self._device)
