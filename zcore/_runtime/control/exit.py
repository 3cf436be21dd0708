"""At the end of the process, each engine goes on serving until no other rank needs it.

A save in the background is finished first. If it fails, so does the process.
"""

import atexit
import concurrent.futures.thread  # noqa: F401  (so that thread pools, which a save may need, stop after `_on_exit`)
import multiprocessing
import sys
import threading
import weakref
from typing import Protocol

import torch

from zcore._runtime.control.groups import abort_all
from zcore._runtime.control.tasks import JointTasks, unseen_failures
from zcore._torch.patches import before_threads_end, end_at_once


class Leaver(Protocol):
    """What `Peers` has for leaving."""

    device: torch.device
    tasks: JointTasks

    def is_this_process(self) -> bool: ...

    def start_leaving(self, error: BaseException | None = None) -> None: ...

    def finish_leaving(self) -> None: ...


_leavers: "weakref.WeakSet[Leaver]" = weakref.WeakSet()


def leave_at_exit(peers: Leaver) -> None:
    _leavers.add(peers)


def _on_exit() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if uncaught is None and _users_threads():
        for peers in list(_leavers):
            peers.tasks.wait()
        # Some of them end only after this function has returned, such as a thread pool's.
        threading.Thread(target=_leave_after_the_users_threads, name="zcore", daemon=False).start()
    else:
        _leave_all(uncaught)


def _users_threads() -> list[threading.Thread]:
    others = set(threading.enumerate()) - {threading.main_thread()}
    return [thread for thread in others if not thread.daemon and thread.name != "zcore"]


def _leave_after_the_users_threads() -> None:
    while threads := _users_threads():
        threads[0].join()
    _leave_all(None)


def _leave_all(error: BaseException | None) -> None:
    leavers = [peers for peers in _leavers if peers.is_this_process()]
    for peers in leavers:
        peers.start_leaving(error)
    if error is not None and leavers:
        abort_all(leavers[0].device)  # giving memory back waits for the device, and so for the user's collectives
    for peers in leavers:
        peers.finish_leaving()
    if multiprocessing.parent_process() is not None:  # its children skip `atexit`
        _fail_if_a_task_has()


def _fail_if_a_task_has() -> None:
    if failures := unseen_failures():
        sys.stdout.flush()
        print(*(f"zcore.ZcoreError: {failure}" for failure in failures), sep="\n", file=sys.stderr, flush=True)
        end_at_once(1)


before_threads_end(_on_exit)
atexit.register(_fail_if_a_task_has)
