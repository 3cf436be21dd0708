"""The Trainer's `checkpoint-N` folders."""

import json
import os
from pathlib import Path

import transformers

from zcore import ZcoreError


class DurableState(transformers.TrainerState):  # type: ignore[misc]
    """Its file marks a checkpoint as finished, and older ones are deleted next. So it must be on the disk by then."""

    def save_to_json(self, json_path: str) -> None:
        super().save_to_json(json_path)
        for each in (json_path, os.path.dirname(json_path)):
            os.fsync(descriptor := os.open(each, os.O_RDONLY))
            os.close(descriptor)


def last_finished(output: Path) -> str:
    """A job that was killed may have left its last folder unfinished."""
    finished = {step: path for step, path in _by_step(output).items() if _is_finished(path)}
    if not finished:
        raise ZcoreError(f"output_dir {output} has no finished checkpoint. Leave out resume_from_checkpoint.")
    return str(finished[max(finished)])


def require_replaceable(output: Path, resumed: str | None) -> None:
    """Of the folders that a run may come to save to."""
    start = _step_of(Path(resumed)) if resumed else 0
    for step, path in _by_step(output).items():
        if step > start and saved_objects(str(path)) is None and any(path.iterdir()):
            raise ZcoreError(f"{path} is not zcore's, so a save would not replace it. Give another output_dir.")


def saved_objects(folder: str) -> list[str] | None:
    """None for a checkpoint of the stock Trainer's."""
    try:
        return list(json.loads(Path(folder, "manifest.json").read_bytes())["objects"])
    except FileNotFoundError:
        return [] if any(Path(folder).glob("zcore-*")) else None
    except (OSError, ValueError, LookupError, TypeError):
        return []  # the engine's load says what is wrong


def _by_step(output: Path) -> dict[int, Path]:
    return {step: path for path in output.glob("checkpoint-*") if (step := _step_of(path))}


def _step_of(folder: Path) -> int:
    return int(step) if (step := folder.name.removeprefix("checkpoint-")).isdigit() else 0


def _is_finished(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "trainer_state.json").read_bytes()))
    except (OSError, ValueError):
        return False
