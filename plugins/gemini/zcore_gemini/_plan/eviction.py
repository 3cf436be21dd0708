"""Does to a recorded pass the most that `activations="auto"` could, and counts what that took off the device."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import attrs
import torch

from zcore_gemini import _torch_private as private
from zcore_gemini._activations.blocks import blocks_of
from zcore_gemini._activations.tape import builds_on_its_target, is_repeatable
from zcore_gemini._activations.values import if_alive
from zcore_gemini._deferred.deferrer import Deferrer
from zcore_gemini._deferred.formula import Formula
from zcore_gemini._deferred.tiles import Tiling
from zcore_gemini._plan.shapes import Shape

_Way = Literal["moved", "recomputed"]


class _Saved:
    """One storage that autograd has saved. It is away whenever nothing else keeps it."""

    def __init__(self, meta: torch.Tensor, away: Counter[_Way], inputs: Iterable["_Saved"]) -> None:
        self.size, self._away = meta.untyped_storage().nbytes(), away
        self.way: _Way = "moved"
        self.inputs = list(inputs)
        """What it follows from, which is kept for as long as it may be recomputed."""
        self._watch(meta.untyped_storage())

    def __del__(self) -> None:
        self._away[self.way] -= self.size * (self._storage() is None)

    def can_be_recomputed(self, inputs_of_its_block: list["_Saved"]) -> None:
        size = self.size * (self._storage() is None)
        self._away.update({"moved": -size, "recomputed": size})
        self.way, self.inputs = "recomputed", self.inputs + inputs_of_its_block

    def storage(self) -> torch.UntypedStorage:
        if (storage := self._storage()) is None:
            self._away[self.way] -= self.size
            self._watch(storage := torch.UntypedStorage(self.size, device="meta"))
        return storage

    def _watch(self, storage: torch.UntypedStorage) -> None:
        me = weakref.ref(self)

        def gone(_: object) -> None:
            if (saved := me()) is not None:
                saved._away[saved.way] += saved.size

        self._storage = weakref.ref(storage, gone)


class _Packed(NamedTuple):
    """What autograd keeps in the place of a view of such a storage."""

    saved: _Saved
    dtype: torch.dtype
    geometry: tuple[Any, ...]


class _FewTiles(Tiling):
    """The later tiles need what the second does."""

    def tiles(self) -> Iterator[slice]:
        return (tile for _, tile in zip(range(2), super().tiles(), strict=False))


class _EagerDeferrer(Deferrer):
    """The engine's own, with no thought of making a deferred tensor whole."""

    def make_if_it_fits(self, formula: Formula, rows: int, needs_gradient: bool) -> bool:
        return False

    def tiling(self, formula: Formula, rows: int) -> Tiling:
        return _FewTiles(**attrs.asdict(super().tiling(formula, rows), recurse=False))


class Eviction(private.TorchDispatchMode):
    """It is its deferrer's `Space` and `zcore.Stash` too."""

    def __init__(
        self, capacity: int, refuge: int, used: Callable[[], int], note: Callable[[torch.Tensor], None]
    ) -> None:
        """`refuge` is the room in further tiers, and `used` gives the device's bytes that cannot leave.

        `note` is shown each tensor that comes back.
        """
        super().__init__()
        self.capacity, self._refuge, self._used, self._note = capacity, refuge, used, note
        self.away = Counter[_Way]()
        self.tiled = 0
        self.largest_block = 0
        """The most bytes that one block has saved and could recompute."""
        self._is_weight: Callable[[torch.Tensor], bool] = lambda _: False
        self._saved = weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[_Saved]]()
        self._inputs: list[_Saved] | None = None  # of the running block
        self._in_the_block: list[weakref.ref[_Saved]] = []
        self._off_the_tape = weakref.WeakSet[torch.UntypedStorage]()  # these cannot be recomputed
        self._sources = weakref.WeakKeyDictionary[torch.UntypedStorage, set[_Saved]]()  # those that each follows from
        self._deferrer = _EagerDeferrer(self, self, torch.device("cpu"), self._count)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def applied_to(self, model: torch.nn.Module, is_weight: Callable[[torch.Tensor], bool]) -> Iterator[None]:
        self._is_weight = is_weight
        with contextlib.ExitStack() as stack:
            for block in blocks_of(model):
                stack.enter_context(block.register_forward_pre_hook(self._enter))
                stack.enter_context(block.register_forward_hook(self._leave))
            stack.enter_context(self)
            yield

    def saving(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """As in the engine, only what the model itself saves can be evicted."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                return model(*args, **kwargs)

        return call

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        deferrer, in_a_block = self._deferrer, self._inputs is not None
        deferred = deferrer.defer(op, args, kwargs or {}, "", in_a_block) if deferrer.may_defer(op) else None
        result = op(*args, **kwargs or {}) if deferred is None else deferred
        if in_a_block and not (op.is_view or private.name_of(op) in private.UNDECLARED_VIEWS):
            self._follow(op, args, private.operands(args, kwargs or {}), _storages(private.tensors_in(result)))
        return result

    def has_room(self, size: int, after_evicting: bool = False) -> bool:
        stranded = max(self.away["moved"] - self._refuge, 0)
        return after_evicting and self._used() + stranded + size <= self.capacity

    def has_room_beside_shards(self, size: int) -> bool:
        return False

    def is_weight(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, Shape)

    def gathered(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.detach()

    def _count(self, block: str, way: str, size: int) -> None:
        self.tiled += size

    def _follow(
        self, op: Any, args: Sequence[Any], operands: list[torch.Tensor], results: set[torch.UntypedStorage]
    ) -> None:
        """What no tape could make again is kept for as long as anything that follows from it may be recomputed."""
        builds_on_the_unknown = bool(args) and self._is_off_the_tape(args[0]) and builds_on_its_target(op, args[0].meta)
        if builds_on_the_unknown or not (torch.is_grad_enabled() and is_repeatable(op, args)):
            self._off_the_tape |= results
            for storage in results:
                self._sources.pop(storage, None)
            return
        self._off_the_tape -= results
        packed = map(self._pack, filter(self._is_off_the_tape, operands))
        sources = {each.saved for each in packed if isinstance(each, _Packed)}
        sources = sources.union(*(self._sources.get(storage, ()) for storage in _storages(operands)))
        self._sources.update(dict.fromkeys(results, sources))

    def _is_off_the_tape(self, tensor: torch.Tensor) -> bool:
        return isinstance(tensor, Shape) and tensor.meta.untyped_storage() in self._off_the_tape

    def _enter(self, block: torch.nn.Module, args: Any) -> None:
        if private.backward_number() < 0:
            self._deferrer.begin_block()
            packed = map(self._pack, private.tensors_in(args))
            self._inputs, self._in_the_block = [each.saved for each in packed if isinstance(each, _Packed)], []

    def _leave(self, block: torch.nn.Module, args: Any, output: Any) -> None:
        alive = list(filter(None, map(if_alive, self._in_the_block))) if self._inputs is not None else []
        for saved in alive:
            saved.can_be_recomputed(self._inputs or [])
        self.largest_block = max(self.largest_block, sum(saved.size for saved in alive))
        self._inputs, self._in_the_block = None, []
        self._sources.clear()

    def _pack(self, tensor: torch.Tensor) -> Any:
        if not isinstance(tensor, Shape) or self._is_weight(tensor):
            return tensor.detach()
        meta = tensor.meta
        if (saved := if_alive(self._saved.get(meta.untyped_storage()))) is None:
            saved = _Saved(meta, self.away, self._sources.get(meta.untyped_storage(), ()))
            self._saved[meta.untyped_storage()] = weakref.ref(saved)
            if not self._is_off_the_tape(tensor):
                self._in_the_block.append(weakref.ref(saved))
        return _Packed(saved, meta.dtype, (meta.storage_offset(), meta.shape, meta.stride()))

    def _unpack(self, packed: Any) -> torch.Tensor:
        if not isinstance(packed, _Packed):
            return packed
        with private.no_dispatch():
            meta = torch.empty(0, dtype=packed.dtype, device="meta").set_(packed.saved.storage(), *packed.geometry)
        self._note(tensor := Shape.of(meta))
        return tensor


def _storages(tensors: Iterable[torch.Tensor]) -> set[torch.UntypedStorage]:
    return {each.meta.untyped_storage() for each in tensors if isinstance(each, Shape)}
