"""Turns an object into its entry in the manifest, and the tensors that this rank writes of it."""

import itertools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import torch

from zcore import Encoding, HeldTensor, LocalShard, TrainingState, ZcoreError
from zcore._builtin.checkpoints import adapters, manifest, objects, tree
from zcore._builtin.checkpoints.classes import Classes
from zcore._builtin.checkpoints.tensorfile import Content, Item, name_of
from zcore._builtin.model_libraries import export_notes, with_own_adapter
from zcore._torch.instances import wraps_tensors
from zcore._torch.layout import Layout

_WORTH_A_FILE = 1 << 16  # bytes of frozen weights


class Share:
    """What this rank writes of one object, and the object's entry in the manifest."""

    def __init__(self, engine: TrainingState, in_background: bool) -> None:
        self._engine, self._in_background = engine, in_background
        self._items: dict[str, Item] = {}
        self._keys: dict[Hashable, str] = {}  # by the identity of each sharded tensor
        self._encodings: dict[Encoding, int] = {}
        self._spreads: dict[tuple[tuple[int, ...], int], int] = {}
        self._frozen: set[Hashable] = set()  # the identities of such tensors
        self._sets_frozen_apart = False
        self._apart: set[str] = set()  # the keys for their file

    def find_frozen(self, model: torch.nn.Module, trained: Collection[int], sets_apart: bool) -> None:
        """The weights that need no gradient, or are in none of the optimizers that are saved with them, if any are."""
        size = 0
        for parameter in model.parameters():
            if not parameter.requires_grad or (trained and id(parameter) not in trained):
                tensors = [parameter, *(self._engine.inner_tensors(parameter) or {}).values()]
                self._frozen.update(self._identity(each, self._engine.shard_of(each)) for each in tensors)
                size += parameter.numel() * parameter.itemsize
        self._sets_frozen_apart = sets_apart and size >= _WORTH_A_FILE

    def describe(self, name: str, kind: str, value: Any) -> None:
        self.entry: dict[str, Any] = {"kind": kind, "spreads": [], "tensors": {}}
        if kind == "model":
            state = self._of_model(value)
        elif kind == "optimizer":
            state = self._of_optimizer(value)
        else:
            state = value if isinstance(value, dict) else value.state_dict()
            self.entry |= {} if state is value else {"class": type(value).__name__}
        encoder = tree.Encoder(self._tensor, Classes(value if kind == "optimizer" else None))
        self._state = tree.to_json(encoder, state, name)
        self.version = 4 if self._apart else 3 if "encodings" in self.entry else encoder.version

    def summary(self) -> str:
        return f"{len(self.entry['tensors'])}, set {manifest.checksum(self.entry['tensors']):x}"

    def content(self, name: str) -> Content:
        items = {key: item for key, item in self._items.items() if key not in self._apart}
        return Content(name, items, {"state": self._state})

    def frozen_content(self, name: str) -> Content | None:
        items = {key: item for key, item in self._items.items() if key in self._apart}
        return Content(name, items, {}) if items else None

    def _of_model(self, model: torch.nn.Module) -> dict[str, Any]:
        state = model.state_dict(keep_vars=True)
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if not self._engine.has_values(tensor):
                raise ZcoreError(
                    f"{'' if isinstance(tensor, torch.nn.Parameter) else 'The buffer '}{name} was built on the meta "
                    "device and has no values yet. Fill it with engine.load or load_state_dict first."
                )
        self.entry |= export_notes(model)
        if (adapted := with_own_adapter(model)) is not None:
            self.entry["transformers"]["peft"] = adapters.notes_on(adapted, state)
        tables = {"state": state, "other_buffers": objects.other_buffers(model, state)}
        if inner := objects.inner_tensors(self._engine, state):
            tables["inner"] = inner
            state.update({key: type(state[key]).__name__ for key in inner if wraps_tensors(state[key])})
        return {key: {objects.plain_name(k): v for k, v in table.items()} for key, table in tables.items()}

    def _of_optimizer(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        divided = self._engine.divided(optimizer)
        packed = (divided or optimizer).state_dict()
        if divided is not None and (owners := divided.owners()) is not None:
            self.entry["owners"] = owners
        parameters = objects.describe_groups(self._engine, optimizer)
        return {"class": type(optimizer).__name__, "parameters": parameters, "state": packed}

    def _tensor(self, tensor: torch.Tensor, where: str) -> dict[str, Any]:
        """Note a tensor for writing, and return what stands for it in the state."""
        engine, role = self._engine, {"parameter": True} if isinstance(tensor, torch.nn.Parameter) else {}
        if role and self.entry["kind"] == "state" and "class" not in self.entry:
            raise ZcoreError(f"{where} is a Parameter, which a load would replace and not fill. Put it in a module.")
        shard = None if self.entry["kind"] == "state" else engine.shard_of(tensor)
        if shard is not None and shard.identity in self._keys:  # it is tied
            return {"key": self._keys[shard.identity]}
        key = where
        while key in self._items or key in self.entry["tensors"]:
            key += "'"
        is_frozen = self._identity(tensor, shard) in self._frozen
        if is_frozen and self._sets_frozen_apart:
            self._apart.add(key)
        if shard is not None:
            self._keys[shard.identity] = key
            self._add_shard(key, shard, role | ({"master": True} if shard.is_master else {}), is_frozen)
            return {"key": key}
        dtype, row_major = engine.dtype_of(tensor), Layout.in_order(tensor.shape, range(tensor.dim()))

        def read() -> torch.Tensor:
            return row_major.flatten(engine.on_host(tensor))

        self._add(key, dtype, tensor.shape, read, lambda: engine.background.hold(read, tensor.numel() * dtype.itemsize))
        return role | {"key": key, "dtype": name_of(dtype), "shape": list(tensor.shape), "device": tensor.device.type}

    def _add_shard(self, key: str, shard: LocalShard, role: Mapping[str, bool], is_frozen: bool) -> None:
        """Where rows replicate the shards, they take turns to write."""
        mesh, tensors = shard.mesh, self.entry["tensors"]
        row = mesh.rows[len(tensors) % len(mesh.rows)]
        if (spread := self._spreads.setdefault((row, mesh.parts), len(self._spreads))) == len(self.entry["spreads"]):
            self.entry["spreads"].append({"ranks": list(row), "parts": mesh.parts})
        order = Layout(shard.shape, shard.strides).order()
        form, count = shard.compact_form, shard.span.stop - shard.span.start
        dtype, read = form if isinstance(form, torch.dtype) else shard.dtype, shard.read_compact or shard.read
        tensors[key] = {"dtype": name_of(dtype), "shape": list(shard.shape), "order": order, "spread": spread, **role}
        if isinstance(form, Encoding):
            tensors[key]["encoding"], dtype, count = self._number_of(form), torch.uint8, form.size(count)
        if self._engine.rank in row:
            self._add(key, dtype, [count], read, lambda: self._engine.background.hold_shard(shard, is_frozen))

    def _add(
        self,
        key: str,
        dtype: torch.dtype,
        shape: Sequence[int],
        read: Callable[[], torch.Tensor],
        hold: Callable[[], HeldTensor],
    ) -> None:
        if self._in_background:
            held = hold()
            self._items[key] = Item(dtype, shape, held.pieces, held.release)
        else:
            self._items[key] = Item(dtype, shape, lambda: [read()])

    def _identity(self, tensor: torch.Tensor, shard: LocalShard | None) -> Hashable:
        return id(tensor) if shard is None else shard.identity

    def _number_of(self, encoding: Encoding) -> int:
        if encoding not in self._encodings:
            self._encodings[encoding] = len(self._encodings)
            self.entry.setdefault("encodings", []).append({"block": encoding.block, "table": list(encoding.table)})
        return self._encodings[encoding]
