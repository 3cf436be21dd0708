"""Does something at a chosen line of whatever is running, as a signal's handler would."""

import contextlib
import dis
import functools
import gc
import os
import random
import sys

import torch
import torch.distributed as dist

from support import stack

MANY = int(os.environ.get("ZCORE_TEST_INTERRUPTS", 1))  # times as many as usual
STOPPED = "engine has stopped|half-applied|raised KeyboardInterrupt"


class Tripwire:
    """Calls `action` at the line of that number among all that this thread runs in the block. It also counts them.

    With `only`, a file's path or a function's qualified name, other lines do not count.
    """

    def __init__(self, line=None, action=None, only=None):
        self.line, self.action, self.only, self.lines, self.where = line, action, only, 0, None

    def __enter__(self):
        gc.collect()  # or the finalizers of earlier garbage would be among the lines
        sys.settrace(self._trace)
        return self

    def __exit__(self, *exception):
        sys.settrace(None)

    def _trace(self, frame, event, argument):
        file = frame.f_code.co_filename
        if file == __file__ or self.where or self.only not in (None, file, frame.f_code.co_qualname):
            return None
        if event == "line" and frame.f_lasti not in _out_of_reach(frame.f_code):
            self.lines += 1
            if self.lines == self.line:
                self.where = f"{file}:{frame.f_lineno}"
                self.action()
        return self._trace


@functools.cache
def _out_of_reach(code):
    """The offsets of each `try:` and of each way out of a `with`. Python runs no signal's handler at those.

    It also leaves them out of the enclosing `with`, so an exception from there would keep any lock held for good.
    """
    instructions, offsets = list(dis.get_instructions(code)), set()
    steps = [(each.opname, each.argval) for each in instructions]
    exits = [[("LOAD_CONST", None)] * 3 + [(call, 2)] for call in ("PRECALL", "CALL")]
    for index, each in enumerate(instructions):
        ahead = steps[index + (each.opname in ("SWAP", "POP_TOP", "PUSH_EXC_INFO")) :][:4]
        if each.opname == "NOP" or ahead in exits or ahead[:1] == [("WITH_EXCEPT_START", None)]:
            offsets.add(each.offset)
    return offsets


def interrupt():
    raise KeyboardInterrupt


def interrupted(line, work):
    """Returns where, or None if the work had fewer lines this time. The interrupt must come out."""
    caught = None
    try:
        with Tripwire(line, interrupt) as wire:
            work()
    except KeyboardInterrupt as error:
        caught = error
    assert (caught is None) == (wire.where is None), f"The interrupt at {wire.where} was swallowed."
    interrupted.last = caught  # a notebook keeps the last error, and with it every frame
    return wire.where


def lines_of(work):
    with Tripwire() as wire:
        work()
    return wire.lines


def seeded_lines(total, count, seed=0):
    return random.Random(seed).sample(range(1, total + 1), min(count, total))


def batch(number, rank=None):
    rank = (dist.get_rank() if dist.is_initialized() else 0) if rank is None else rank
    return torch.randn(3, 8, generator=torch.Generator().manual_seed(100 * number + rank))


def backward(model, number):
    model(batch(number).to(next(model.parameters()).device)).float().square().mean().backward()


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


class Reference:
    """Plain PyTorch, on the batches of all ranks."""

    def __init__(self, ranks=1, optimizer=adam, autocast=False):
        self.model, self.ranks = stack(), ranks
        self.optimizer = optimizer(self.model)
        self.context = (lambda: torch.autocast("cpu")) if autocast else contextlib.nullcontext

    def gradients(self, number):
        self.model.zero_grad()
        for rank in range(self.ranks):
            with self.context():
                output = self.model(batch(number, rank))
            (output.float().square().mean() / self.ranks).backward()
        return [parameter.grad for parameter in self.model.parameters()]

    def step(self, number):
        self.gradients(number)
        self.optimizer.step()
        return self


def gradients_of(model):
    return [(parameter.grad + 0).cpu() for parameter in model.parameters()]


def state_of(model, optimizer):
    return model.state_dict(), optimizer.state_dict()["state"]
