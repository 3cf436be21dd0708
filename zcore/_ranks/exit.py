"""At the end of the process, each engine goes on serving until no other rank needs it."""

import sys
import threading
import weakref
from typing import TYPE_CHECKING

from zcore._ranks.groups import abort_all

if TYPE_CHECKING:
    from zcore._ranks.party import Party

_parties: "weakref.WeakSet[Party]" = weakref.WeakSet()


def leave_at_exit(party: "Party") -> None:
    _parties.add(party)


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
    parties = [party for party in _parties if party.is_this_process()]
    for party in parties:
        party.start_leaving(error)
    if error is not None and parties:
        abort_all(parties[0].device)  # giving memory back waits for the device, and so for the user's collectives
    for party in parties:
        party.finish_leaving()


# Unlike atexit, this also runs in children of multiprocessing, and while threads can still be started.
threading._register_atexit(_on_exit)  # type: ignore[attr-defined]
