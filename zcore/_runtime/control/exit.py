"""At the end of the process, each engine goes on serving until no other rank needs it."""

import sys
import threading
import weakref
from typing import Protocol

import torch

from zcore._runtime.control.groups import abort_all
from zcore._torch.patches import before_threads_end


class Leaver(Protocol):
    """What `Peers` has for leaving."""

    device: torch.device

    def is_this_process(self) -> bool: ...

    def start_leaving(self, error: BaseException | None = None) -> None: ...

    def finish_leaving(self) -> None: ...


_leavers: "weakref.WeakSet[Leaver]" = weakref.WeakSet()


def leave_at_exit(peers: Leaver) -> None:
    _leavers.add(peers)


def _on_exit() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if uncaught is None and _users_threads():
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


before_threads_end(_on_exit)
