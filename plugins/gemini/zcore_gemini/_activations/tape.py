"""Records the operators of one call of a block, so that any tensor that it saved can be computed again by itself.

Only operators are run again, and never the block's Python code. So hooks, caches and counters see one call. Whatever
cannot be trusted to repeat is left off the tape, and its results are kept as the block's inputs are.
"""

import enum
import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

import zcore
from zcore_gemini import _torch_private as private
from zcore_gemini._activations.costs import Costs
from zcore_gemini._activations.keeper import Keeper
from zcore_gemini._activations.values import Operand, Result, Step, View
from zcore_gemini._deferred.tiles import is_tiled
from zcore_gemini._retry import is_random, random_state

_FILLS = {"bernoulli_", "uniform_", "normal_", "fill_", "zero_", "copy_"}
_STATEFUL = (
    "batch_norm",
    "rnn",
    "lstm",
    "rrelu",
)  # parts of the names of operators that may write to what they are given


class _Kind(enum.Enum):
    """How an operator is recorded."""

    NOT_AT_ALL = enum.auto()
    PURE = enum.auto()
    IN_PLACE = enum.auto()
    FILL = enum.auto()
    """In place, with no regard for what was there."""
    BATCH_NORM = enum.auto()


_WRITING = (_Kind.IN_PLACE, _Kind.FILL)


class Tape:
    """It lasts for the call. Afterwards, each saved tensor keeps the steps that lead to it."""

    def __init__(self, keeper: Keeper, stash: zcore.Stash, costs: Costs, device: torch.device) -> None:
        self._keeper, self._stash, self._costs, self._device = keeper, stash, costs, device
        self._results = weakref.WeakKeyDictionary[torch.UntypedStorage, Result]()
        self._saved: list[Result] = []
        self._first_node, self._steps = private.next_node_number(), 0

    def saving(self, tensor: torch.Tensor) -> Result | None:
        """Autograd saves a tensor. Returns how it was computed, if that is on the tape."""
        result = self._results.get(tensor.untyped_storage())
        if result is not None and result.saved is None:
            self._saved.append(result)
        return result

    def forget(self, tensor: torch.Tensor) -> None:
        """Something that is not on the tape has written to it."""
        if self._keeper.is_plain(tensor):
            self._results.pop(tensor.untyped_storage(), None)

    def can_record(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """A custom Function runs with gradients off, so nothing in it is recorded."""
        if not (torch.is_grad_enabled() and is_repeatable(op, args)):
            return False
        tensors = private.operands(args, kwargs)
        if not tensors or not all(map(self._can_keep, tensors)):
            return False
        if (kind := _kind(op)) in _WRITING:
            target = args[0]
            return self._keeper.is_plain(target) and (_fills(kind, target) or target.untyped_storage() in self._results)
        return True

    def record(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run an operator, and note how to run it again."""
        step = self._step(op, args, kwargs)
        tensors = private.operands(args, kwargs)
        if step.in_place:
            self._keeper.before_write(args[0])
            self.forget(args[0])
        work = id(op), *[(each.dtype, *map(int.bit_length, each.shape)) for each in tensors]
        returned = self._costs.run(work, lambda: self._stash.run(op, args, kwargs))
        step.seconds = self._costs.seconds(work)
        for index, output in enumerate(private.tensors_in(returned)):
            # Which index wins may hang on the last bit of a float, which some kernels do not repeat.
            if self._keeper.is_plain(output) and (output.is_floating_point() or output.dtype == torch.bool):
                storage = output.untyped_storage()
                if step.in_place or all(storage is not each.untyped_storage() for each in tensors):
                    self._results[storage] = Result(storage.nbytes(), step, index)
        return returned

    def end(self, output: Any) -> None:
        """Offer what the block saved for recomputation, unless code has run whose writes no tape can see."""
        outputs = private.tensors_in(output)
        nodes = private.nodes_behind(outputs, self._first_node)
        is_complete = bool(outputs) and not any(map(_may_write_unseen, nodes))
        for result in self._saved:
            if (held := result.held()) is not None and is_complete:
                self._keeper.may_recompute(held, _seconds_for(result))
            elif held is not None:
                held.result = None

    def _can_keep(self, tensor: torch.Tensor) -> bool:
        return self._keeper.is_plain(tensor) or self._stash.is_weight(tensor)

    def _step(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Step:
        kind = _kind(op)
        reads: list[Result] = []
        if kind is _Kind.BATCH_NORM and args[5]:  # in training, the running statistics are only written
            args = [*args[:3], None, None, *args[5:]]
        if _fills(kind, args[0]):
            blank = Operand(Result(args[0].untyped_storage().nbytes()), View.of(args[0]))
            arguments = [blank, *self._kept(reads, args[1:])]
        else:
            arguments = self._kept(reads, args)
        options = dict(zip(kwargs, self._kept(reads, kwargs.values()), strict=True)) if kwargs else {}
        rewind = random_state(args, kwargs, self._device) if is_random(op) else None
        self._steps += 1
        return Step(self._steps, op, arguments, options, reads, kind in _WRITING, rewind)

    def _kept(self, reads: list[Result], arguments: Iterable[Any]) -> list[Any]:
        kept = list(arguments)
        for place, each in enumerate(kept):
            if not isinstance(each, torch.Tensor):
                if isinstance(each, private.SEQUENCES):
                    kept[place] = self._kept(reads, each)
            elif self._stash.is_weight(each):
                kept[place] = self._keeper.as_weight(each)
            else:
                reads.append(self._results.get(each.untyped_storage()) or self._keeper.as_input(each))
                kept[place] = Operand(reads[-1], View.of(each))
        return kept


def is_repeatable(op: Any, args: Sequence[Any]) -> bool:
    """Whether a tape takes such an operator."""
    if op is torch.ops.aten.index.Tensor:
        has_a_mask = any(each is not None and each.itemsize == 1 for each in args[1])  # its values decide the size
        return args[0].requires_grad and not has_a_mask  # a memory bank would have to be copied before each write
    return _kind(op) is not _Kind.NOT_AT_ALL


def builds_on_its_target(op: Any, target: torch.Tensor) -> bool:
    """Such an operator can be run again only if what it writes to can be made again first."""
    return (kind := _kind(op)) in _WRITING and not _fills(kind, target)


@functools.cache
def _kind(op: Any) -> _Kind:
    name = private.name_of(op)
    if op is torch.ops.aten.index.Tensor:
        return _Kind.PURE
    if name in private.BATCH_NORMS:
        return _Kind.BATCH_NORM
    # Native code may be about to fill a new tensor, out of any mode's sight.
    is_factory = private.reads_only_the_layout(op) or name.startswith("lift_fresh")
    if not name or op.is_view or name in private.UNDECLARED_VIEWS or is_factory or any(s in name for s in _STATEFUL):
        return _Kind.NOT_AT_ALL
    if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.inplace_view} & set(op.tags):
        return _Kind.NOT_AT_ALL
    schema = private.schema_of(op)
    written = [place for place, _ in private.written_arguments(op)]
    if not written:
        return _Kind.PURE
    if written != [0] or len(schema.returns) != 1 or name.startswith(("resize", "set_", "_foreach")):
        return _Kind.NOT_AT_ALL
    return _Kind.FILL if name in _FILLS else _Kind.IN_PLACE


def _may_write_unseen(node: Any) -> bool:
    """A custom Function may vouch for itself, as the engine's collectives do. Its results are then kept as inputs."""
    return private.is_custom(node) and not (is_tiled(node) or getattr(node, "writes_only_results", False))


def _fills(kind: _Kind, target: torch.Tensor) -> bool:
    return kind is _Kind.FILL and target.nbytes == target.untyped_storage().nbytes()


def _seconds_for(result: Result) -> float:
    """Its own step, and those before it whose results were not saved. A saved one is paid for by itself."""
    steps, queue = set[Step](), [result]
    for each in queue:
        if each.step is not None and each.step not in steps and (each is result or each.held() is None):
            steps.add(each.step)
            queue += each.step.reads
    return sum(step.seconds for step in steps)
