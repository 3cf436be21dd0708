"""Carries an operator's write to a paged tensor back to the shards. Every rank must make the same ones.

Note: writes
An element-wise write to all of a tensor runs on each rank's own shard, after a meeting that compares its arguments. Any
other write runs on a whole copy, the *draft*. The ranks then compare checksums of their drafts, and each keeps its
shard. Under `engine.init()` a draft stays open until another parameter is touched, and then rank 0's is broadcast.
For the one exception, see the note on private weights.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.gate import Gate, mutation
from zcore._runtime.exchange.edits import ShardEditor
from zcore._runtime.exchange.history import History
from zcore._runtime.exchange.private import PrivateWeights
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.exchange.sync import SAME_WRITES, Sync
from zcore._runtime.storage.factory import StoreFactory, with_low_bits
from zcore._runtime.storage.meshes import Meshes
from zcore._runtime.storage.sources import Source
from zcore._runtime.storage.stores import Contents, EarlyStore, GradientStore, SinceCheck, Store
from zcore._runtime.storage.units import PartStore, WeightStore
from zcore._runtime.tensor.arguments import substitute, tensors_in
from zcore._runtime.tensor.backing import Arguments, Keywords
from zcore._runtime.tensor.paged import PagedTensor, over, real, whole_store
from zcore._runtime.training.gradients import Gradients
from zcore._runtime.training.pager import Pager
from zcore._torch.modes import unobserved
from zcore._torch.operators import Operator, returns_nothing, single_name

_FILL = {"fill_", "zero_"}
_OVERWRITE = {"copy_", "normal_", "uniform_"} | _FILL
_ELEMENTWISE = {"copy_", "fill_", "zero_", "clamp_", "clamp_min_", "clamp_max_", "nan_to_num_", "lerp_", "neg_"}
_ELEMENTWISE |= {"add_", "sub_", "mul_", "div_", "addcmul_", "addcdiv_"}


@attrs.define(eq=False)
class Writer:
    """Under mixed precision a write goes to the master, so that it is neither rounded nor lost."""

    _gate: Gate
    _sync: Sync
    _pager: Pager
    _editor: ShardEditor
    _residency: Residency
    _stores: StoreFactory
    _meshes: Meshes
    _gradients: Gradients
    _history: History
    _private: PrivateWeights
    building_thread: int | None = attrs.field(default=None, init=False)
    """The one that is inside `engine.init()`."""
    _drafted: Store | None = attrs.field(default=None, init=False)
    """There, the one store whose draft is open."""

    @mutation("a write to a sharded tensor")
    def write(
        self, targets: list[torch.Tensor], op: Operator, run: Callable[..., Any], args: Arguments, kwargs: Keywords
    ) -> Any:
        """Run an operator that writes to `targets`, of which some are paged."""
        name = single_name(op)
        sources = list(dict.fromkeys(t._zcore_source for t in targets if isinstance(t, PagedTensor)))
        operands = tensors_in([*args, *kwargs.values()])
        alone = self.is_alone(sources)
        for source in sources:
            if isinstance(source, PartStore):
                raise ZcoreError(f"{name} would write to one rank's part of {source.name}. Write to the parameter.")
            self._editor.before_change(source)
            if isinstance(source, WeightStore) and name not in _OVERWRITE and not alone:
                self._ensure_master(source)
        # Copying low-precision values onto a weight must not wipe out what training has added to its master.
        rounded = name == "copy_" and operands[-1].dtype.itemsize == 2
        covered = whole_store(targets[0]) if len(targets) == 1 else None
        if isinstance(covered, GradientStore) and name in _OVERWRITE:
            self._gradients.settle()
            covered.since_check = SinceCheck.CLEARED if name in _FILL else SinceCheck.EDITED
        by_shard = not (alone or rounded) and name in _ELEMENTWISE
        if covered and by_shard and all(is_cut_like(each, covered) for each in operands):
            for store in filter(None, map(whole_store, operands[name in _OVERWRITE :])):
                store.require_filled()
            self._write_shards(covered, op, args, kwargs)
            if name == "zero_":
                covered.mark(Contents.ZEROED)
            return None if returns_nothing(op) else targets[0]

        exact = all(isinstance(t, PagedTensor) and t.dtype == t._zcore_source.dtype for t in targets)
        paged = [each._zcore_source for each in operands if isinstance(each, PagedTensor)]
        blank = bool(covered) and name in _OVERWRITE and paged.count(sources[0]) == 1
        for source in paged:  # as when one model's weights are copied to another's
            if source not in sources and source.whole is None:
                self._pager.sweep(source)
        drafts = {source: self._draft_of(source, exact, blank) for source in sources}
        result = _run_on_drafts(name, run, args, kwargs, drafts, widen=exact)
        for source, draft in drafts.items():
            if isinstance(source, Store) and alone:
                self._private.write(source, draft, self._pager.exact_copy)
            elif isinstance(source, Store) and source is not self._drafted:
                self._commit(source, draft, rounded)
        return result

    def is_alone(self, sources: Sequence[Source]) -> bool:
        """Whether no other rank comes to this write, where the engine allows that."""
        if self._pager.is_lossy or not self._private.can_take(sources):  # then exact reads go past what is resident
            return False
        names = " and ".join(source.name for source in sources if isinstance(source, Store))
        return len(self._private) > 0 or not self._sync.all_reach(f"a write to {names}")

    def commit_draft(self) -> None:
        if (store := self._drafted) is not None and store.whole is not None:
            self._commit(store, store.whole)
        self._drafted = None

    def discard_draft(self) -> None:
        store, self._drafted = self._drafted, None
        if store is not None:
            store.hide()

    def _ensure_master(self, store: WeightStore) -> None:
        """A frozen weight that is updated by hand, as a teacher's is, needs a master as much as a trained one."""
        for weight in store.unit.weights if store.master is None else ():
            if weight.data is store and weight.exact_dtype != store.dtype:
                with self._sync.change(f"a write to {store.name}"):
                    self._stores.ensure_master(weight)

    def _draft_of(self, source: Source, exact: bool, blank: bool) -> torch.Tensor:
        """Whole memory for an operator to write to: the master's values if `exact`, and no values if `blank`."""
        if not isinstance(source, Store) or source is self._drafted:
            return self._pager.read(source)
        store = source.exact if exact else source
        stays_open = isinstance(source, EarlyStore) and self.building_thread == threading.get_ident()
        if stays_open:
            self.commit_draft()
        if blank:
            with unobserved():
                draft = torch.empty(store.numel, dtype=store.dtype, device=store.device)
        else:
            draft = self._pager.exact_copy(store)
        if stays_open:
            self._residency.forget(source)
            source.show(draft)
            self._drafted = source
        return draft

    def _commit(self, store: Store, draft: torch.Tensor, rounded: bool = False) -> None:
        subject, rank_zero_wins = f"a write to {store.name}", isinstance(store, EarlyStore)
        if not rank_zero_wins:
            self._sync.require_same(subject, draft)
        with self._sync.change(subject), self._editor.editing() as edit:
            draft = self._meshes.from_rank_zero(draft) if rank_zero_wins else draft
            shard = self._meshes.cut(draft, store.mesh)
            self._remember_unedited(store)
            edit.write(store, with_low_bits(store, shard) if rounded else shard, whole=draft)

    def _write_shards(self, store: Store, op: Operator, args: Arguments, kwargs: Keywords) -> None:
        """Run an element-wise write on each rank's own shards, with nothing gathered."""

        def describe(tensor: torch.Tensor) -> object:
            return other.key if (other := whole_store(tensor)) else tensor.item()

        def local(tensor: torch.Tensor) -> torch.Tensor:
            other = whole_store(tensor)
            values = shard if other is store else other.exact.shard.values() if other else tensor
            values = values.to(shard.device, _operand_dtype(tensor, store))
            return values[:filled] if other else values

        filled = store.span.stop - store.span.start  # the rest of a shard is padding
        if any(isinstance(whole_store(tensor), GradientStore) for tensor in tensors_in([*args, *kwargs.values()])):
            self._gradients.settle()
        trial_args, trial_kwargs = substitute(lambda tensor: _specimen(tensor, store), args, kwargs, torch.Tensor)
        op(*trial_args, **trial_kwargs)  # raises for bad arguments, before anything has changed
        facts = {"the operation": f"{op}{substitute(describe, args, kwargs, torch.Tensor)}"}
        with self._sync.change(f"a write to {store.name}", facts, SAME_WRITES), self._editor.editing() as edit:
            self._remember_unedited(store)
            if single_name(op) in _FILL:
                store.exact.shard.factor = 1.0
            store.exact.shard.apply_factor()
            shard = store.exact.shard.values()
            args, kwargs = substitute(local, args, kwargs, torch.Tensor)
            op(*args, **kwargs)
            if filled < len(shard):  # a factor that is not finite has reached it too, and norms read it
                shard[filled:].zero_()
            edit.write(store, shard)

    def _remember_unedited(self, store: Store) -> None:
        if self._history.steps:  # before any step, a master has no low bits that training gave it
            self._stores.remember_unedited(store)


def is_cut_like(tensor: torch.Tensor, store: Store) -> bool:
    """Whether a tensor is a scalar, or is cut into shards just as the store is."""
    if not isinstance(tensor, PagedTensor):
        return tensor.dim() == 0
    other = whole_store(tensor)
    if other is None or isinstance(other, EarlyStore):
        return False
    return other.mesh is store.mesh and other.layout == store.layout


def _run_on_drafts(
    name: str,
    run: Callable[..., Any],
    args: Arguments,
    kwargs: Keywords,
    drafts: Mapping[Source, torch.Tensor],
    widen: bool,
) -> Any:
    """Run an operator with drafts in the place of its targets. With `widen`, its operands take the drafts' dtypes."""
    widened = {source.dtype: draft.dtype for source, draft in drafts.items()} if widen else {}
    originals: dict[int, torch.Tensor] = {}

    def unpage(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, PagedTensor):
            return tensor.to(widened.get(tensor.dtype, tensor.dtype))
        if tensor._zcore_source not in drafts:
            return real(tensor).to(widened.get(tensor.dtype, tensor.dtype))
        view = over(tensor, drafts[tensor._zcore_source])
        originals[id(view)] = tensor
        return view

    real_args, real_kwargs = substitute(unpage, args, kwargs, torch.Tensor)
    result = run(*real_args, **real_kwargs)
    for view in tensors_in([*real_args, *real_kwargs.values()]):
        if view.shape != originals.get(id(view), view).shape:
            raise ZcoreError(f"{name} would resize a sharded tensor. Assign the result to .data instead.")
    if isinstance(result, tuple):
        return tuple(originals.get(id(each), each) for each in result)
    return originals.get(id(result), result)


def _specimen(tensor: torch.Tensor, target: Store) -> torch.Tensor:
    """A host tensor of one element that an operator accepts exactly if it accepts the real one."""
    store = whole_store(tensor)
    dtype = _operand_dtype(tensor, target)
    return torch.ones(1, dtype=dtype, device="cpu") if store else tensor.to("cpu", dtype)


def _operand_dtype(tensor: torch.Tensor, target: Store) -> torch.dtype:
    return target.exact.dtype if tensor.dtype == target.dtype else tensor.dtype
