"""A save: each rank writes a file for each object, and rank 0 then commits the manifest."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from zcore import TrainingState, ZcoreError
from zcore._builtin.checkpoints import drafts, manifest, objects
from zcore._builtin.checkpoints.places import Place
from zcore._builtin.checkpoints.share import Share
from zcore._builtin.checkpoints.tensorfile import Content

_ADVICE = "Every rank must save the same objects."


class Turn(Protocol):
    """What a series adds to one of its saves."""

    @property
    def step(self) -> int: ...

    def begin(self) -> str | None:
        """On rank 0. Gives the name of a neighbouring checkpoint, whose frozen weights may be the same."""

    def write_frozen(self, content: Content, file: Place, neighbour: str | None, owner: tuple[str, int]) -> Any:
        """Gives the file's entry in the manifest. `owner` is the object's name and the rank."""

    def end(self) -> None:
        """On rank 0, once the checkpoint is durable."""


def save_objects(engine: TrainingState, path: object, given: Mapping[str, Any], turn: Turn | None = None) -> None:
    with contextlib.closing(_Save(engine, turn, in_background=False)) as save:
        save.begin(path, given)
        with engine.all_or_none("save"):
            mine = engine.at_rest(save.write)
        files = engine.agree("save", value=mine)
        with engine.all_or_none("save"):
            if engine.rank == 0:
                save.commit(files)


def start_saving(
    engine: TrainingState, path: object, given: Mapping[str, Any], turn: Turn | None = None
) -> Future[None]:
    with contextlib.ExitStack() as unless_begun:
        save = unless_begun.enter_context(contextlib.closing(_Save(engine, turn, in_background=True)))
        save.begin(path, given)
        unless_begun.pop_all()
    return engine.background.start(f"The save to {save.target}", save.write, save.commit, save.close)


class _Save:
    """Only `begin` holds meetings, so the rest may run on another thread."""

    def __init__(self, engine: TrainingState, turn: Turn | None, in_background: bool) -> None:
        self._engine, self._turn, self._in_background = engine, turn, in_background
        self._draft: drafts.Draft | None = None
        self._shares: dict[str, Share] = {}

    def begin(self, path: object, given: Mapping[str, Any]) -> None:
        engine, neighbour = self._engine, None
        self._describe(path, given)
        with engine.all_or_none("save"), self._writing():
            if engine.rank == 0:
                neighbour = None if self._turn is None else self._turn.begin()
                self._draft = drafts.begin(self.target)
        told = engine.agree("save", value=self._draft and [self._draft.generation, neighbour])
        self._generation, self._neighbour = told[0]
        with engine.all_or_none("save"), self._writing():
            if (home := drafts.home_of(self.target, self._generation)) is None:
                raise ZcoreError(
                    f"Rank {engine.rank} does not see rank 0's {self.target}. Give a path that all ranks share."
                )
            self._home = home

    def write(self) -> dict[str, Any]:
        """Gives this rank's entry in the manifest for each object. Frozen weights go last, since no step waits."""
        files, rank = {}, self._engine.rank
        with self._writing():
            for name, share in self._shares.items():
                path = f"{self._generation}/{name}-{rank:05}.safetensors"
                files[name] = {"path": path} | share.content(name).write_to(self._home / path)
            for name, share in self._shares.items():
                if self._turn is not None and (frozen := share.frozen_content(name)) is not None:
                    path = f"{self._generation}/{name}-{rank:05}-frozen.safetensors"
                    entry = self._turn.write_frozen(frozen, self._home / path, self._neighbour, (name, rank))
                    files[name]["frozen"] = entry | {"path": path}
        return files

    def commit(self, files: Sequence[Mapping[str, Any]]) -> None:
        assert self._draft is not None
        entries = {name: each.entry | {"files": [own[name] for own in files]} for name, each in self._shares.items()}
        content = {"version": self._version, "ranks": len(files), "objects": entries}
        text = manifest.dumps(content | ({} if self._turn is None else {"step": self._turn.step}))
        with self._writing():
            self._draft.commit(text, {file["path"] for entry in entries.values() for file in manifest.files_of(entry)})
        if self._turn is not None:
            self._turn.end()

    def close(self) -> None:
        self._shares = {}
        if self._draft is not None:
            self._draft.close()

    def _describe(self, path: object, given: Mapping[str, Any]) -> None:
        engine = self._engine
        with engine.all_or_none("save"):
            self.target, kinds = objects.folder_at(engine, path), objects.kinds_of(given)
            optimizers = [given[name] for name, kind in kinds.items() if kind == "optimizer"]
            divided = list(map(engine.divided, optimizers))
        facts = {"the objects": str(kinds), "the checkpoint's name": self.target.name}
        engine.agree("save", facts | {"whether it is in the background": self._in_background}, _ADVICE)
        for optimizer in filter(None, divided):
            optimizer.divide()
        with engine.all_or_none("save"):
            trained = {id(each) for optimizer in optimizers for each in objects.parameters_in(optimizer)}
            for name, kind in kinds.items():
                self._shares[name] = share = Share(engine, self._in_background)
                if kind == "model":
                    share.find_frozen(given[name], trained, sets_apart=self._turn is not None)
                share.describe(name, kind, given[name])
            own = {"random": objects.random_state(engine.device)} | engine.state_dict()
            self._shares[manifest.ENGINE] = share = Share(engine, self._in_background)
            share.describe(manifest.ENGINE, "state", own)
        summaries = {f"the tensors of {name}": share.summary() for name, share in self._shares.items()}
        version = max(share.version for share in self._shares.values())
        self._version = max(engine.agree("save", summaries, _ADVICE, value=version))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ZcoreError(
                f"The checkpoint {self.target} cannot be written: {error}. What was there is kept."
            ) from error
