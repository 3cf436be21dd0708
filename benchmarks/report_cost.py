"""What the observers that are always on cost, as a share of a step.

That is far less than the noise between two runs. So the events of one step are recorded, and then told to the same
observers again many times with no work between them. The time of that is set against the step's.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jobs import build

import zcore
from zcore_zoo import spawn

JOBS = {"48 tiny layers": ("tiny", 8), "GPT-2 124M": ("gpt2", 128)}  # the shape, and the tokens


class Recorder(zcore.Observer):
    """Keeps the arguments of each event. It is given only to an engine that is not timed."""

    def __init__(self) -> None:
        self.activities: list[tuple[str, str]] = []
        self.moves: list[tuple[str, int, str]] = []

    def begin(self, activity: zcore.Activity) -> None:
        self.activities.append((activity.kind, activity.name))

    def moved(self, path: str, size: int, name: str) -> None:
        self.moves.append((path, size, name))


def trained(shape: str, tokens: int, observers: Sequence[zcore.Observer]) -> tuple[zcore.Engine, Callable[[], None]]:
    """An engine after two steps, and what takes another."""
    engine, model = zcore.launch(offload="host", observers=observers), build(shape)
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
    batch = torch.randint(64, (1, tokens))

    def step() -> None:
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        engine.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step()
    step()
    return engine, step


def seconds(work: Callable[[], None], times: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(times):
        work()
    return (time.perf_counter() - start) / times


def measure(shape: str, tokens: int) -> tuple[int, float, float]:
    """The events in a step, their seconds, and the step's."""
    recorder = Recorder()
    engine, step = trained(shape, tokens, [recorder])
    recorder.activities, recorder.moves = [], []
    step()
    activities, moves = list(recorder.activities), list(recorder.moves)
    engine.close()

    engine, step = trained(shape, tokens, [])
    events: Any = engine.topology.world.events

    def replay() -> None:
        for activity in activities:
            with events.during(*activity):
                pass
        for move in moves:
            events.moved(*move)

    costs, steps = zip(*((seconds(replay, 10), seconds(step)) for _ in range(7)), strict=True)
    return len(activities) + len(moves), statistics.median(costs), statistics.median(steps)


def main() -> None:
    print(f"{'on 2 ranks':16}{'events':>8}{'their ms':>10}{'step, ms':>10}{'share':>8}")
    for title, job in JOBS.items():
        count, cost, step = spawn(lambda job=job: measure(*job), 2, timeout=600)[0]
        print(f"{title:16}{count:8}{cost * 1e3:10.2f}{step * 1e3:10.0f}{cost / step:8.2%}", flush=True)


if __name__ == "__main__":
    main()
