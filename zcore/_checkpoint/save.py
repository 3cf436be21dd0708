"""`engine.save`: each rank writes one file for each object, and rank 0 then commits the manifest."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from zcore._checkpoint import folder, manifest, objects, tensorfile, tree
from zcore._checkpoint.classes import Classes
from zcore._checkpoint.export import export_notes
from zcore._checkpoint.tensorfile import Item, name_of
from zcore._errors import UNFILLED, ZcoreError
from zcore._model.state_dict import to_host
from zcore._optim.kinds import Update
from zcore._optim.saved_state import sharded_state
from zcore._runtime.gate import Phase
from zcore._runtime.runtime import Runtime
from zcore._tensors.layout import Layout
from zcore._tensors.paged import whole_store
from zcore._tensors.store import Store

_ADVICE = "Every rank must save the same objects."


def save(runtime: Runtime, path: object, given: Mapping[str, Any]) -> None:
    party = runtime.party
    runtime.shelf.require_whole()
    runtime.passes.end()
    with party.all_or_none("save"):
        runtime.handed_out.check_all()
        target, kinds = objects.folder_at(path), objects.kinds_of(given)
        bindings = [objects.divided_binding(runtime, given[name]) for name in kinds]
    party.agree("save", {"the objects": str(kinds), "the checkpoint's name": target.name}, _ADVICE)
    for binding in filter(None, bindings):
        binding.adopt_state()
    with party.all_or_none("save"):
        parts = {name: _Part(runtime, name, kind, given[name]) for name, kind in kinds.items()}
        parts[manifest.ENGINE] = _Part(runtime, manifest.ENGINE, "state", objects.engine_state(runtime))
    summaries = {f"the tensors of {name}": part.summary() for name, part in parts.items()}
    version = max(party.agree("save", summaries, _ADVICE, value=max(part.version for part in parts.values())))
    with contextlib.ExitStack() as afterwards:
        with party.all_or_none("save"), _writing(target):
            draft = afterwards.enter_context(contextlib.closing(folder.Draft(target))) if party.rank == 0 else None
        generation = party.agree("save", value=draft and draft.generation)[0]
        with party.all_or_none("save"), _writing(target):
            home = next((home for home in folder.homes(target) if (home / generation).is_dir()), None)
            if home is None:
                raise ZcoreError(f"Rank {party.rank} does not see rank 0's {target}. Give a path that all ranks share.")
            mine = runtime.gate.run("engine.save", Phase.BUSY, Phase.OPERATION, _write, parts, home, generation)
        files = party.agree("save", value=mine)
        with party.all_or_none("save"), _writing(target):
            if draft is not None:
                entries = {name: part.entry | {"files": [own[name] for own in files]} for name, part in parts.items()}
                draft.commit(manifest.dumps({"version": version, "ranks": party.size, "objects": entries}))


def _write(parts: Mapping[str, "_Part"], home: Path, generation: str) -> dict[str, Any]:
    return {name: part.write(home, generation) for name, part in parts.items()}


@contextlib.contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ZcoreError(f"The checkpoint {target} cannot be written: {error}. What was there is kept.") from error


class _Part:
    """This rank's part of one object."""

    def __init__(self, runtime: Runtime, name: str, kind: str, value: Any) -> None:
        self._runtime, self._name = runtime, name
        self.entry: dict[str, Any] = {"kind": kind, "spreads": [], "tensors": {}}
        self._items: dict[str, Item] = {}
        self._keys: dict[Store, str] = {}
        self._spreads: dict[tuple[tuple[int, ...], int], int] = {}
        if kind == "model":
            state = self._of_model(value)
        elif kind == "optimizer":
            state = self._of_optimizer(value)
        else:
            state = value if isinstance(value, dict) else value.state_dict()
            self.entry |= {} if state is value else {"class": type(value).__name__}
        encoder = tree.Encoder(self._tensor, Classes(value if kind == "optimizer" else None))
        try:
            self._state = json.dumps(encoder.encode(state, name), separators=(",", ":"))
        except RecursionError:
            raise ZcoreError(f"{name} contains itself, so it cannot be saved.") from None
        self.version = encoder.version

    def summary(self) -> str:
        return f"{len(self.entry['tensors'])}, set {manifest.checksum(self.entry['tensors']):x}"

    def write(self, home: Path, generation: str) -> dict[str, Any]:
        path = f"{generation}/{self._name}-{self._runtime.party.rank:05}.safetensors"
        size, crc = tensorfile.write(home / path, self._items, {"state": self._state})
        return {"path": path, "bytes": size, "crc32": crc}

    def _of_model(self, model: torch.nn.Module) -> dict[str, Any]:
        state = model.state_dict(keep_vars=True)
        for name, buffer in model.named_buffers():
            if objects.is_unfilled(self._runtime, buffer):
                raise ZcoreError(f"The buffer {name} {UNFILLED}")
        self.entry |= export_notes(model)
        tables = {"state": state, "other_buffers": objects.other_buffers(model, state)}
        return {key: {objects.plain_name(k): v for k, v in table.items()} for key, table in tables.items()}

    def _of_optimizer(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        binding = objects.divided_binding(self._runtime, optimizer)
        packed = optimizer.state_dict() if binding is None else sharded_state(binding)
        if binding is not None and binding.update is Update.PER_TENSOR:
            weights = (objects.weight_of(self._runtime, each) for each in objects.parameters_of(optimizer))
            self.entry["owners"] = [weight and binding.owners.first_rank(weight) for weight in weights]
        return {"class": type(optimizer).__name__, "parameters": objects.describe_groups(optimizer), "state": packed}

    def _tensor(self, tensor: torch.Tensor, where: str) -> dict[str, Any]:
        store, role = whole_store(tensor), {"parameter": True} if isinstance(tensor, torch.nn.Parameter) else {}
        if role and self.entry["kind"] == "state" and "class" not in self.entry:
            raise ZcoreError(f"{where} is a Parameter, which a load would replace and not fill. Put it in a module.")
        if store is not None and store in self._keys:  # it is tied
            return {"key": self._keys[store]}
        key = where
        while key in self._items or key in self.entry["tensors"]:
            key += "'"
        if store is not None and store.runtime is self._runtime and store.prepared and self.entry["kind"] != "state":
            self._keys[store] = key
            self._add_shard(key, store.exact, role | ({"master": True} if store.master else {}))
            return {"key": key}
        dtype = tensor.dtype if store is None else store.exact.dtype
        row_major = Layout.in_order(tensor.shape, range(tensor.dim()))
        self._items[key] = Item(dtype, tensor.shape, lambda: [row_major.flatten(to_host(tensor.detach()))])
        return role | {"key": key, "dtype": name_of(dtype), "shape": list(tensor.shape), "device": tensor.device.type}

    def _add_shard(self, key: str, store: Store, role: Mapping[str, bool]) -> None:
        """Where rows replicate the shards, they take turns to write."""
        store.require_filled()
        mesh, tensors = store.holders.mesh, self.entry["tensors"]
        row = mesh.rows[len(tensors) % len(mesh.rows)]
        if (spread := self._spreads.setdefault((row, mesh.parts), len(self._spreads))) == len(self.entry["spreads"]):
            self.entry["spreads"].append({"ranks": list(row), "parts": mesh.parts})
        about = {"dtype": name_of(store.dtype), "shape": list(store.layout.shape), "order": store.layout.order()}
        tensors[key] = {**about, "spread": spread, **role}
        if row == store.holders.row:
            held = store.held_by(store.holders.index)
            count = held.stop - held.start
            self._items[key] = Item(store.dtype, [count], lambda: [store.payload[:count]])
