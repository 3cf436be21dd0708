"""Carries writes to paged tensors back to the shards. Every rank must make the same ones."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch

from zcore import _torch_private as private
from zcore._errors import ZcoreError
from zcore._ranks.meetings import name_ranks
from zcore._runtime.gate import change
from zcore._runtime.units import Weight
from zcore._runtime.weights import ensure_master, remember_unedited, with_low_bits, working_store
from zcore._tensors.dispatch import Arguments, Keywords, is_blank_for, substitute, tensors_in
from zcore._tensors.layout import Layout, checksum
from zcore._tensors.paged import PagedTensor, over, plain, real, repoint, whole_store
from zcore._tensors.store import Copy, Part, Source, Store
from zcore._torch_private import Operator

if TYPE_CHECKING:
    from zcore._runtime.runtime import Runtime

_OVERWRITE = {"copy_", "fill_", "zero_", "normal_", "uniform_"}
_ELEMENTWISE = {"copy_", "fill_", "zero_", "clamp_", "clamp_min_", "clamp_max_", "nan_to_num_", "lerp_", "neg_"}
_ELEMENTWISE |= {"add_", "sub_", "mul_", "div_", "addcmul_", "addcdiv_"}
_ADVICE = "Every rank must make the same writes: seed random ones alike, and average what depends on the batch."


class Writer:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.gate = runtime.gate
        self._draft: Store | None = None  # inside engine.init(), the one store whose writes are still local

    @change("a write to a sharded tensor")
    def write(
        self, targets: list[torch.Tensor], op: Operator, run: Callable[..., Any], args: Arguments, kwargs: Keywords
    ) -> Any:
        """Run an operator that writes to `targets`, of which some are paged."""
        name = private.operator_name(op).removeprefix("_foreach_")
        sources = list(dict.fromkeys(t._zcore_source for t in targets if isinstance(t, PagedTensor)))
        operands = tensors_in([*args, *kwargs.values()])
        for source in sources:
            if isinstance(source, Part):
                raise ZcoreError(f"{name} would write to one rank's part of {source.name}. Write to the parameter.")
            _before_change(source)
            if isinstance(source, Store) and name not in _OVERWRITE:
                self._ensure_master(source)
        # Copying low-precision values onto a weight must not wipe out what training has added to its master.
        rounded = name == "copy_" and operands[-1].dtype.itemsize == 2
        covered = whole_store(targets[0]) if len(targets) == 1 else None
        if (
            covered
            and covered.prepared
            and not rounded
            and name in _ELEMENTWISE
            and all(_aligned(t, covered) for t in operands)
        ):
            for operand in operands[name in _OVERWRITE :]:
                if (store := whole_store(operand)) is not None:
                    store.require_filled()
            self._write_shards(covered, op, args, kwargs)
            covered.fill()
            covered.zeroed = name == "zero_"
            return None if private.returns_nothing(op) else targets[0]

        # Under mixed precision the write goes to the master, so that it is neither rounded nor lost.
        exact = all(isinstance(t, PagedTensor) and t.dtype == t._zcore_source.dtype for t in targets)
        blank = bool(covered) and name in _OVERWRITE and sum(isinstance(t, PagedTensor) for t in operands) == 1
        drafts = {source: self._draft_of(source, exact, blank) for source in sources}
        widened = {source.dtype: draft.dtype for source, draft in drafts.items()} if exact else {}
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
        for source, draft in drafts.items():
            if isinstance(source, Store) and source is not self._draft:
                self._commit(source, draft, rounded)
        if isinstance(result, tuple):
            return tuple(originals.get(id(each), each) for each in result)
        return originals.get(id(result), result)

    def commit_draft(self) -> None:
        store, self._draft = self._draft, None
        if store is not None and store.whole is not None:
            self._commit(store, store.whole)

    def discard_draft(self) -> None:
        store, self._draft = self._draft, None
        if store is not None:
            store.hide()

    def assign(self, tensor: PagedTensor, value: torch.Tensor) -> None:
        """`tensor.data = value`."""
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        old, given, weight = whole_store(tensor), whole_store(value), tensor._zcore_weight
        if old is not None and old is given:
            return
        if weight is not None:
            shows_master = old is weight.data.master  # as it does while some optimizers step, too
            self._assign_weight(weight, value, shows_master)
        elif old is not None and not old.prepared:
            self.commit_draft()
            if given is None or given.prepared:
                values = plain(value)
                with self._runtime.together(f"an assignment to {old.name}", _describe(values), _ADVICE):
                    given = self._runtime.initializer.new_store(old.name, values)
            repoint(tensor, given)
        elif old is not None and old.unit is None and (value.shape, value.dtype) == (tensor.shape, tensor.dtype):
            tensor.detach().copy_(value.detach())
        else:
            raise ZcoreError("Only a parameter's .data can be replaced, not that of a view of it. Use copy_().")

    @change("an assignment to a gradient")
    def assign_gradient(self, weight: Weight, value: torch.Tensor | None) -> None:
        self._assign_gradient(weight, value)

    def _assign_gradient(self, weight: Weight, value: torch.Tensor | None) -> None:
        """`parameter.grad = value`."""
        runtime, data = self._runtime, weight.data
        runtime.gradients.settle(weight)
        if value is None:
            weight.grad_tensor = weight.grad = weight.finite = None
            weight.spoiled = False
            return
        data.cell.open()
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"assigned grad expected to be a Tensor or None but got {type(value).__name__}")
        if value.shape != data.layout.shape or value.dtype not in (data.dtype, weight.exact_dtype):
            raise RuntimeError(
                f"The gradient of {weight.name} must be {list(data.layout.shape)} {weight.exact_dtype}, "
                f"not {list(value.shape)} {value.dtype}."
            )
        given = whole_store(value)
        if given is not None and given.is_gradient and _aligned(value, data):
            weight.grad, weight.grad_tensor, weight.spoiled = given, value, False
            return
        flat = data.layout.flatten(plain(value).to_dense())
        self._require_same(f"an assignment to {weight.name}.grad", flat)
        with runtime.together(f"an assignment to {weight.name}.grad"):
            weight.grad = runtime.shelf.add(runtime.gradients.new_store(weight, runtime.shard_of(flat, data.holders)))
            weight.grad_tensor, weight.spoiled = None, False

    @change("an assignment to .data")
    def _assign_weight(self, weight: Weight, value: torch.Tensor, shows_master: bool) -> None:
        runtime, old, given = self._runtime, weight.data, whole_store(value)
        old.cell.open()
        subject, parameter = f"an assignment to {weight.name}.data", cast(PagedTensor, weight.parameter)
        dtype = weight.exact_dtype if weight.shows_master else old.dtype
        if value.dtype not in (dtype, weight.exact_dtype) or value.device != old.device:
            raise ZcoreError(
                f"{weight.name} cannot become {value.dtype} on {value.device} after prepare: it is {dtype} on "
                f"{old.device}. Cast the model before prepare, or use the settings precision and device."
            )
        if is_blank_for(value, weight):  # from `to_empty()`: any values will do, so it keeps those that it has
            old.fill()
            return
        gradient = runtime.gradients.get(weight)
        if given is not None and given.unit is not None and given.holders is old.holders and given.dtype == old.dtype:
            with runtime.together(subject, {"the tensor": given.key}, _ADVICE):
                weight.data = given
                given.join(weight.unit)
                runtime.pager.refresh([given])
                repoint(parameter, given.exact if shows_master else given)
        else:
            layout = Layout.of(value)
            if not layout.divides_into(parts := old.holders.mesh.parts):
                raise ZcoreError(f"{weight.name} must stay contiguous, with a first dimension that {parts} divides.")
            flat = layout.flatten(plain(value))
            self._require_same(subject, flat)
            with runtime.together(subject, _describe(value), _ADVICE):
                shard = runtime.shard_of(flat, old.holders)
                weight.data = working_store(runtime, weight.unit, weight.name, layout, shard.to(old.dtype))
                if old.master is not None:
                    shard = with_low_bits(old, shard) if layout == old.layout else shard
                    ensure_master(weight, shard.to(weight.exact_dtype, copy=True))
                    if layout == old.layout:
                        weight.data.exact.unedited = old.master.unedited or old.master.cell
                runtime.pager.refresh([weight.data])
                repoint(parameter, weight.data.exact if shows_master else weight.data)
        if gradient is not None and weight.data.layout != old.layout:
            self._assign_gradient(weight, gradient if gradient.shape == value.shape else None)

    def _ensure_master(self, store: Store) -> None:
        """A frozen weight that is updated by hand, as a teacher's is, needs a master as much as a trained one."""
        if store.unit is not None and store.master is None:
            for weight in store.unit.weights:
                if weight.data is store and weight.exact_dtype != store.dtype:
                    with self._runtime.together(f"a write to {store.name}"):
                        ensure_master(weight)

    def _draft_of(self, source: Source, exact: bool, blank: bool) -> torch.Tensor:
        """Whole memory for an operator to write to, which no other rank sees until it is committed."""
        if not isinstance(source, Store) or source is self._draft:
            return source.read()
        runtime, store = self._runtime, source.exact if exact else source
        deferred = runtime.initializer.active and not source.prepared
        if deferred:
            self.commit_draft()
        if blank:
            with private.unobserved():
                draft = torch.empty(store.numel, dtype=store.dtype, device=store.device)
        else:
            draft = runtime.pager.exact_copy(store)
        if deferred:
            runtime.pager.forget(source)
            source.show(draft)
            self._draft = source
        return draft

    def _commit(self, store: Store, draft: torch.Tensor, rounded: bool = False) -> None:
        runtime, subject = self._runtime, f"a write to {store.name}"
        if store.prepared:
            self._require_same(subject, draft)
        with runtime.together(subject):
            if not store.prepared:
                draft = runtime.from_rank_zero(draft)
            shard = runtime.shard_of(draft, store.holders)
            if runtime.passes.steps:
                remember_unedited(store)
            shard = with_low_bits(store, shard) if rounded else shard
            store.fill()
            for each in _family(store):
                each.cell.write(shard)
                if (part := each.part) is not each:
                    runtime.pager.forget(each)
                if part.whole is not None and part.unit is not None and (part.unit.always_whole or part.unit.pins):
                    part.whole.copy_(draft[each.holders.own_part(each.numel)])
                else:
                    runtime.pager.forget(part)

    def _write_shards(self, store: Store, op: Operator, args: Arguments, kwargs: Keywords) -> None:
        """Run an element-wise write on each rank's own shards, with nothing gathered."""
        runtime, exact = self._runtime, store.exact

        def describe(tensor: torch.Tensor) -> object:
            return other.key if (other := whole_store(tensor)) else tensor.item()

        def local(tensor: torch.Tensor) -> torch.Tensor:
            other = whole_store(tensor)
            values = shard if other is store else other.exact.payload if other else tensor
            values = values.to(shard.device, _operand_dtype(tensor, store))
            return values[:count] if other else values

        stores = [whole_store(tensor) for tensor in tensors_in([*args, *kwargs.values()])]
        if any(other is not None and other.is_gradient for other in stores):
            runtime.gradients.settle()
        trial_args, trial_kwargs = substitute(lambda tensor: _specimen(tensor, store), args, kwargs, torch.Tensor)
        op(*trial_args, **trial_kwargs)  # raises for bad arguments, before anything has changed
        facts = {"the operation": f"{op}{substitute(describe, args, kwargs, torch.Tensor)}"}
        with runtime.together(f"a write to {store.name}", facts, _ADVICE):
            if runtime.passes.steps:
                remember_unedited(store)
            exact.cell.apply_factor()
            shard, held = exact.payload, store.held_by(store.holders.index)
            count = held.stop - held.start  # the padding stays zero
            args, kwargs = substitute(local, args, kwargs, torch.Tensor)
            op(*args, **kwargs)
            for each in _family(store):
                each.cell.write(shard)
            runtime.pager.refresh(_family(store))

    def _require_same(self, subject: str, flat: torch.Tensor) -> None:
        self._runtime.passes.end()
        digests = self._runtime.party.agree(subject, value=checksum(flat))
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise ZcoreError(
                f"Refused {subject}: the values on {name_ranks(others)} differ from those on rank 0. {_ADVICE}"
            )


def _family(store: Store) -> Sequence[Store]:
    """A store with its master or its working copy, which change together."""
    other = store.master or store.working()
    return [store] if other is None else [store, other]


def _before_change(source: Source) -> None:
    if isinstance(source, Store):
        source.cell.open()  # it may have been released
    if isinstance(source, Copy):
        source.make_real()
    for each in _family(source) if isinstance(source, Store) else [source]:
        each.keep_copies()


def _aligned(tensor: torch.Tensor, store: Store) -> bool:
    """Whether a tensor is a scalar, or is cut into shards just as the store is."""
    if not isinstance(tensor, PagedTensor):
        return tensor.dim() == 0
    other = whole_store(tensor)
    return other is not None and other.prepared and other.holders is store.holders and other.layout == store.layout


def _specimen(tensor: torch.Tensor, target: Store) -> torch.Tensor:
    """A host tensor of one element that an operator accepts exactly if it accepts the real one."""
    store = whole_store(tensor)
    dtype = _operand_dtype(tensor, target)
    return torch.ones(1, dtype=dtype, device="cpu") if store else tensor.to("cpu", dtype)


def _operand_dtype(tensor: torch.Tensor, target: Store) -> torch.dtype:
    return target.exact.dtype if tensor.dtype == target.dtype else tensor.dtype


def _describe(tensor: torch.Tensor) -> dict[str, str]:
    return {"its shape": f"{list(tensor.shape)} {tensor.dtype}"}
