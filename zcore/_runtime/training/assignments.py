"""`tensor.data = value` and `parameter.grad = value`, which put another store behind a tensor."""

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.gate import Gate, mutation
from zcore._runtime.exchange.anticipation import Anticipation
from zcore._runtime.exchange.edits import ShardEditor
from zcore._runtime.exchange.sync import SAME_WRITES, Sync
from zcore._runtime.storage.factory import StoreFactory, with_low_bits
from zcore._runtime.storage.meshes import Meshes
from zcore._runtime.storage.stores import Contents, EarlyStore, GradientStore, SinceCheck, Store
from zcore._runtime.storage.units import Inventory, Weight, WeightStore, unit_of
from zcore._runtime.tensor.dispatch import is_blank_for
from zcore._runtime.tensor.paged import PagedTensor, paged, plain, repoint, whole_store
from zcore._runtime.training.gradients import Gradients
from zcore._runtime.training.writer import Writer, is_cut_like
from zcore._torch.layout import Layout


@attrs.define(eq=False)
class Assignments:
    """Every rank must make the same ones."""

    _gate: Gate
    _sync: Sync
    _writer: Writer
    _editor: ShardEditor
    _stores: StoreFactory
    _meshes: Meshes
    _gradients: Gradients
    _anticipation: Anticipation
    _inventory: Inventory

    def assign_data(self, tensor: PagedTensor, value: torch.Tensor) -> None:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        old, given, weight = whole_store(tensor), whole_store(value), tensor._zcore_weight
        if old is not None and old is given:
            return
        if weight is not None:
            shows_master = old is weight.data.master  # as it does while some optimizers step, too
            self._assign_weight(weight, value, shows_master)
        elif isinstance(old, EarlyStore):
            self._writer.commit_draft()
            if not isinstance(given, EarlyStore):
                values = plain(value)
                with self._sync.change(f"an assignment to {old.name}", _describe(values), SAME_WRITES):
                    given = self._stores.early(old.name, values)
            repoint(tensor, given)
        elif old is not None and unit_of(old) is None and (value.shape, value.dtype) == (tensor.shape, tensor.dtype):
            self._assign_gradient_or_state(tensor, old, value)
        else:
            raise ZcoreError(
                "Only a parameter's .data can be replaced freely. That of a view cannot, nor that of state which one "
                "rank keeps whole, and a sharded gradient or state must keep its shape and dtype. Use copy_()."
            )

    def _assign_gradient_or_state(self, tensor: PagedTensor, old: Store, value: torch.Tensor) -> None:
        """In a new store, since views of the tensor keep the old values."""
        new = self._zeros_like(old)
        paged(new, tensor._zcore_backing).copy_(value.detach())
        repoint(tensor, new)
        for weight in self._inventory.weights:
            if weight.grad_tensor is tensor:
                self.assign_gradient(weight, tensor)

    @mutation("an assignment to .data")
    def _zeros_like(self, store: Store) -> Store:
        store.shard.open()
        with self._sync.change(f"an assignment to the .data of {store.name}", advice=SAME_WRITES):
            unit = self._inventory.holder_of(store.shard)
            # A slot that an offload has made by itself cannot be made again, so that one is written to.
            return store if unit is None else self._stores.zeros_like(store, unit)

    @mutation("an assignment to a gradient")
    def assign_gradient(self, weight: Weight, value: torch.Tensor | None) -> None:
        self._assign_gradient(weight, value)

    def _assign_gradient(self, weight: Weight, value: torch.Tensor | None) -> None:
        data = weight.data
        self._gradients.settle(weight)
        self._anticipation.stop_if_reading(weight)
        if value is None:
            weight.grad_tensor = weight.grad = None
            weight.finite.clear()
            weight.spoiled = False
            return
        data.shard.open()
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"assigned grad expected to be a Tensor or None but got {type(value).__name__}")
        if value.shape != data.layout.shape or value.dtype not in (data.dtype, weight.exact_dtype):
            raise RuntimeError(
                f"The gradient of {weight.name} must be {list(data.layout.shape)} {weight.exact_dtype}, "
                f"not {list(value.shape)} {value.dtype}."
            )
        given = whole_store(value)
        if isinstance(given, GradientStore) and is_cut_like(value, data):
            weight.grad, weight.grad_tensor, weight.spoiled = given, value, False
            given.may_be_shared, given.since_check = True, SinceCheck.EDITED
            return
        subject, flat = f"an assignment to {weight.name}.grad", data.layout.flatten(plain(value).to_dense())
        self._sync.require_same(subject, flat)
        with self._sync.change(subject):
            weight.grad = self._stores.enrol(self._stores.pending_gradient(weight, self._meshes.cut(flat, data.mesh)))
            weight.grad_tensor, weight.spoiled = None, False

    @mutation("an assignment to .data")
    def _assign_weight(self, weight: Weight, value: torch.Tensor, shows_master: bool) -> None:
        old, given, subject = weight.data, whole_store(value), f"an assignment to {weight.name}.data"
        old.shard.open()
        dtype = weight.exact_dtype if weight.shows_master else old.dtype
        if value.dtype not in (dtype, weight.exact_dtype) or value.device != old.device:
            raise ZcoreError(
                f"{weight.name} cannot become {value.dtype} on {value.device} after prepare: it is {dtype} on "
                f"{old.device}. Cast the model before prepare, or use the settings precision and device."
            )
        if is_blank_for(value, weight):  # from `to_empty()`: any values will do, so it keeps those that it has
            old.mark(Contents.VALUES)
            return
        if self._writer.is_alone([old]) and torch.equal(plain(value), plain(weight.parameter)):
            return  # as in `model.float()` on the main process, before it saves
        gradient = self._gradients.get(weight)
        kind = old.mesh, old.cut_dim, old.dtype
        if isinstance(given, WeightStore) and (given.mesh, given.cut_dim, given.dtype) == kind:
            with self._sync.change(subject, {"the tensor": given.key}, SAME_WRITES):
                given.join(weight.unit)
                self._put_behind(weight, given, shows_master)
        else:
            if not Layout.of(value).divides_into(parts := old.mesh.parts, old.cut_dim or 0):
                raise ZcoreError(f"Dimension {old.cut_dim} of {weight.name} must keep a length that {parts} divides.")
            layout = Layout.of(value).with_outermost(old.cut_dim)
            flat = layout.flatten(plain(value))
            self._sync.require_same(subject, flat)
            with self._sync.change(subject, _describe(value), SAME_WRITES):
                self._replace_values(weight, layout, self._meshes.cut(flat, old.mesh))
                self._put_behind(weight, weight.data, shows_master)
        if gradient is not None and weight.data.layout != old.layout:
            self._assign_gradient(weight, gradient if gradient.shape == value.shape else None)

    def _replace_values(self, weight: Weight, layout: Layout, shard: torch.Tensor) -> None:
        """In new stores, since views of the weight keep the old values."""
        old = weight.data
        weight.replace_data(self._stores.weight(weight.unit, weight.name, layout, shard.to(old.dtype), old.cut_dim))
        if old.master is not None:
            shard = with_low_bits(old, shard) if layout == old.layout else shard
            self._stores.ensure_master(weight, shard.to(weight.exact_dtype, copy=True))
            if layout == old.layout and weight.data.master is not None:
                weight.data.master.unedited = old.master.unedited or old.master.shard

    def _put_behind(self, weight: Weight, store: WeightStore, shows_master: bool) -> None:
        weight.replace_data(store)
        self._editor.refresh([store])
        repoint(weight.parameter, store.exact if shows_master else store)


def _describe(tensor: torch.Tensor) -> dict[str, str]:
    return {"its shape": f"{list(tensor.shape)} {tensor.dtype}"}
