"""`engine.save`: each rank writes one file for each object, and rank 0 then commits the manifest."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from zcore import Encoding, LocalShard, TrainingState, ZcoreError
from zcore._builtin.checkpoints import folder, manifest, objects, tensorfile, tree
from zcore._builtin.checkpoints.classes import Classes
from zcore._builtin.checkpoints.tensorfile import Item, name_of
from zcore._builtin.model_libraries import export_notes
from zcore._torch.instances import wraps_tensors
from zcore._torch.layout import Layout

_ADVICE = "Every rank must save the same objects."


def save_objects(engine: TrainingState, path: object, given: Mapping[str, Any]) -> None:
    with engine.all_or_none("save"):
        target, kinds = objects.folder_at(path), objects.kinds_of(given)
        divided = [engine.divided(given[name]) for name, kind in kinds.items() if kind == "optimizer"]
    engine.agree("save", {"the objects": str(kinds), "the checkpoint's name": target.name}, _ADVICE)
    for optimizer in filter(None, divided):
        optimizer.divide()
    with engine.all_or_none("save"):
        shares = {name: _Share(engine, name, kind, given[name]) for name, kind in kinds.items()}
        own = {"random": objects.random_state(engine.device)} | engine.state_dict()
        shares[manifest.ENGINE] = _Share(engine, manifest.ENGINE, "state", own)
    summaries = {f"the tensors of {name}": share.summary() for name, share in shares.items()}
    version = max(engine.agree("save", summaries, _ADVICE, value=max(share.version for share in shares.values())))
    with contextlib.ExitStack() as afterwards:
        with engine.all_or_none("save"), _writing(target):
            draft = afterwards.enter_context(contextlib.closing(folder.Draft(target))) if engine.rank == 0 else None
        generation = engine.agree("save", value=draft and draft.generation)[0]
        with engine.all_or_none("save"), _writing(target):
            home = next((home for home in folder.homes(target) if (home / generation).is_dir()), None)
            if home is None:
                raise ZcoreError(
                    f"Rank {engine.rank} does not see rank 0's {target}. Give a path that all ranks share."
                )
            mine = engine.at_rest(lambda: {name: share.write(home, generation) for name, share in shares.items()})
        files = engine.agree("save", value=mine)
        with engine.all_or_none("save"), _writing(target):
            if draft is not None:
                entries = {name: each.entry | {"files": [own[name] for own in files]} for name, each in shares.items()}
                draft.commit(manifest.dumps({"version": version, "ranks": engine.size, "objects": entries}))


@contextlib.contextmanager
def _writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ZcoreError(f"The checkpoint {target} cannot be written: {error}. What was there is kept.") from error


class _Share:
    """What this rank writes of one object, and the object's entry in the manifest."""

    def __init__(self, engine: TrainingState, name: str, kind: str, value: Any) -> None:
        self._engine, self._name = engine, name
        self.entry: dict[str, Any] = {"kind": kind, "spreads": [], "tensors": {}}
        self._items: dict[str, Item] = {}
        self._keys: dict[Hashable, str] = {}  # by the identity of each sharded tensor
        self._encodings: dict[Encoding, int] = {}
        self._spreads: dict[tuple[tuple[int, ...], int], int] = {}
        if kind == "model":
            state = self._of_model(value)
        elif kind == "optimizer":
            state = self._of_optimizer(value)
        else:
            state = value if isinstance(value, dict) else value.state_dict()
            self.entry |= {} if state is value else {"class": type(value).__name__}
        encoder = tree.Encoder(self._tensor, Classes(value if kind == "optimizer" else None))
        self._state = tree.to_json(encoder, state, name)
        self.version = 3 if "encodings" in self.entry else encoder.version

    def summary(self) -> str:
        return f"{len(self.entry['tensors'])}, set {manifest.checksum(self.entry['tensors']):x}"

    def write(self, home: Path, generation: str) -> dict[str, Any]:
        path = f"{generation}/{self._name}-{self._engine.rank:05}.safetensors"
        size, crc = tensorfile.write(home / path, self._items, {"state": self._state})
        return {"path": path, "bytes": size, "crc32": crc}

    def _of_model(self, model: torch.nn.Module) -> dict[str, Any]:
        state = model.state_dict(keep_vars=True)
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if not self._engine.has_values(tensor):
                raise ZcoreError(
                    f"{'' if isinstance(tensor, torch.nn.Parameter) else 'The buffer '}{name} was built on the meta "
                    "device and has no values yet. Fill it with engine.load or load_state_dict first."
                )
        self.entry |= export_notes(model)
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
        if shard is not None:
            self._keys[shard.identity] = key
            self._add_shard(key, shard, role | ({"master": True} if shard.is_master else {}))
            return {"key": key}
        dtype, row_major = engine.dtype_of(tensor), Layout.in_order(tensor.shape, range(tensor.dim()))
        self._items[key] = Item(dtype, tensor.shape, lambda: [row_major.flatten(engine.on_host(tensor))])
        return role | {"key": key, "dtype": name_of(dtype), "shape": list(tensor.shape), "device": tensor.device.type}

    def _add_shard(self, key: str, shard: LocalShard, role: Mapping[str, bool]) -> None:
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
            self._items[key] = Item(dtype, [count], lambda: [read()])

    def _number_of(self, encoding: Encoding) -> int:
        if encoding not in self._encodings:
            self._encodings[encoding] = len(self._encodings)
            self.entry.setdefault("encodings", []).append({"block": encoding.block, "table": list(encoding.table)})
        return self._encodings[encoding]
