"""`engine.checkpoints`: one run's checkpoints, each in a folder that is named after its step."""

import contextlib
import re
import warnings
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import attrs

from zcore import TrainingState, ZcoreError
from zcore._builtin.checkpoints import drafts, load, manifest, objects, tensorfile
from zcore._builtin.checkpoints.manifest import Damaged
from zcore._builtin.checkpoints.places import LocalPlace, Place
from zcore._builtin.checkpoints.reader import Checkpoint
from zcore._builtin.checkpoints.save import save_objects, start_saving
from zcore._builtin.checkpoints.tensorfile import Content


class FolderSeries:
    """It is a `zcore.StoredSeries`. Only rank 0 lists the folder and removes from it."""

    def __init__(self, folder: object, keep: int | None, prefix: str) -> None:
        if not isinstance(prefix, str) or "/" in prefix:
            raise ZcoreError(f"prefix cannot be {prefix!r}. Give the text that starts each checkpoint's name.")
        self._given, self._keep, self._prefix = objects.folder_at(None, folder), keep, prefix
        self._pattern = re.compile(f"{re.escape(prefix)}(0|[1-9][0-9]*)")
        self._damaged: set[int] = set()  # the steps that were passed over
        self._stamps: dict[tuple[str, int], object] = {}  # of the last frozen file that was known to be whole

    def save(self, state: TrainingState, step: int, given: Mapping[str, Any]) -> None:
        save_objects(state, self._folder(state) / self._name(step), given, _Turn(self, self._folder(state), step))

    def start_save(self, state: TrainingState, step: int, given: Mapping[str, Any]) -> Future[None]:
        folder = self._folder(state)
        return start_saving(state, folder / self._name(step), given, _Turn(self, folder, step))

    def resume(self, state: TrainingState, given: Mapping[str, Any]) -> int | None:
        folder, steps, passed_over = self._folder(state), [], dict[int, str]()
        with state.all_or_none("resume"), manifest.reading(folder):
            objects.kinds_of(given)
            if state.rank == 0:
                steps = [[step, self._is_committed(folder, step)] for step in self._steps_written(folder)]
        steps = state.agree("resume", value=steps)[0]
        for step, _ in steps:
            checkpoint = self._whole(state, folder / self._name(step))
            if isinstance(checkpoint, Checkpoint):
                self._tell(state, passed_over, f"Resuming from {checkpoint.folder}.")
                load.load_objects(state, checkpoint, given)
                return step if checkpoint.step is None else checkpoint.step  # it may be a renamed copy
            passed_over[step] = checkpoint
        # Only at a URL does a killed first save leave a step without its manifest. A local one is staged.
        if any(is_committed or isinstance(folder, LocalPlace) for _, is_committed in steps):
            raise ZcoreError(
                f"No checkpoint in {folder} is whole. {' '.join(passed_over.values())} "
                "To start afresh, move them away or give another folder."
            )
        self._tell(state, passed_over, "There is no other.")
        return None

    def before_saving(self, folder: Place, step: int) -> str | None:
        """Clear what killed saves have left, which may take the room that this one needs. Names the newest other."""
        steps = self._steps_written(folder)
        for name in folder.names() or ():
            if (staged := drafts.STAGING.fullmatch(name)) and self._pattern.fullmatch(staged[1]):
                drafts.discard(folder / name)
        committed = [each for each in steps if self._is_committed(folder, each)]
        if self._keep is not None:
            for unfinished in [each for each in steps if each < step and each not in committed]:
                drafts.discard(folder / self._name(unfinished))
            if later := [each for each in committed if each > step and each not in self._damaged]:
                warnings.warn(
                    f"{folder} has step {later[0]}, which is later than step {step}. It is kept, and resume() would "
                    "prefer it. If it is of another run, move it away.",
                    stacklevel=2,
                )
        earlier_first = sorted(set(committed) - self._damaged, key=lambda each: (each > step, abs(each - step)))
        return self._name(earlier_first[0]) if earlier_first else None

    def after_saving(self, folder: Place, step: int) -> None:
        """Remove those before the oldest that is kept. A failure leaves them for the next save."""
        self._damaged.discard(step)
        if self._keep is None:
            return
        with contextlib.suppress(OSError):
            own = [each for each in self._steps(folder) if each <= step and self._is_own(folder, each)]
            kept = [each for each in own if each not in self._damaged][: self._keep]
            for old in own if len(kept) == self._keep else ():
                if old < kept[-1]:
                    drafts.discard(folder / self._name(old))

    def write_frozen(self, content: Content, file: Place, neighbour: Place | None, owner: tuple[str, int]) -> Any:
        """Share the neighbour's file if that has the same bytes and is whole, and else write one."""
        entry = None
        with contextlib.suppress(OSError, ZcoreError, LookupError):  # not every file system has hard links
            if neighbour is not None:
                theirs = manifest.read(neighbour)["objects"][owner[0]]["files"][owner[1]]["frozen"]
                original = neighbour / theirs["path"]
                is_same = theirs["bytes"] == content.size and theirs["sha256"] == content.sha256()
                if is_same and self._is_as_stated(original, theirs, owner):
                    file.share(original)
                    entry = theirs
        entry = entry or content.write_to(file, with_sha256=True)
        self._stamps[owner] = file.stamp()
        return entry

    def _is_as_stated(self, file: Place, entry: Mapping[str, Any], owner: tuple[str, int]) -> bool:
        if file.stamp() == self._stamps.get(owner):
            return True
        return file.size() == entry["bytes"] and tensorfile.checksum(file) == entry["crc32"]

    def _folder(self, state: TrainingState) -> Place:
        return objects.folder_at(state, self._given)

    def _name(self, step: int) -> str:
        return f"{self._prefix}{step}"

    def _steps(self, folder: Place) -> list[int]:
        """The newest first."""
        names = folder.names()
        if names is None and folder.exists():
            raise ZcoreError(f"{folder} is not a folder, so it cannot hold a series of checkpoints.")
        if manifest.NAME in (names or ()) and any(map(drafts.GENERATION.fullmatch, names or ())):
            raise ZcoreError(f"{folder} is one checkpoint, not a series. Use engine.load, or give another folder.")
        return sorted((int(match[1]) for name in names or () if (match := self._pattern.fullmatch(name))), reverse=True)

    def _steps_written(self, folder: Place) -> list[int]:
        """Those in whose folders a save has been at work."""

        def is_written(name: str) -> bool:
            return name == manifest.NAME or bool(drafts.GENERATION.fullmatch(name))

        return [step for step in self._steps(folder) if any(map(is_written, (folder / self._name(step)).names() or ()))]

    def _is_committed(self, folder: Place, step: int) -> bool:
        return (folder / self._name(step) / manifest.NAME).exists()

    def _is_own(self, folder: Place, step: int) -> bool:
        """Whether a series has written it there."""
        try:
            return not (place := folder / self._name(step)).is_link() and manifest.parse(place).get("step") == step
        except ZcoreError:
            return False

    def _whole(self, state: TrainingState, place: Place) -> Checkpoint | str:
        """Or else what is wrong with it. Collective. Any other error, such as a store that is down, is raised."""
        damage = ""
        with state.all_or_none("resume"):
            try:
                checkpoint = Checkpoint(place)
                checkpoint.verify([*checkpoint.names(), manifest.ENGINE], state.rank, state.size)
            except Damaged as error:
                damage = str(error)
        return next(filter(None, state.agree("resume", value=damage)), None) or checkpoint

    def _tell(self, state: TrainingState, passed_over: Mapping[int, str], outcome: str) -> None:
        self._damaged |= passed_over.keys()
        if passed_over and state.rank == 0:
            reasons = " ".join(f"Passed over {self._name(step)}: {why}" for step, why in passed_over.items())
            warnings.warn(f"{reasons} {outcome}", stacklevel=2)


@attrs.frozen
class _Turn:
    """One save's view of its series."""

    _series: FolderSeries
    _folder: Place
    step: int

    def begin(self) -> str | None:
        return self._series.before_saving(self._folder, self.step)

    def write_frozen(self, content: Content, file: Place, neighbour: str | None, owner: tuple[str, int]) -> Any:
        return self._series.write_frozen(content, file, None if neighbour is None else self._folder / neighbour, owner)

    def end(self) -> None:
        self._series.after_saving(self._folder, self.step)
