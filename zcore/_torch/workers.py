"""Keeps a DataLoader's workers alive through a request to stop.

Launchers signal a rank's whole process group, and schedulers every process of the job. A worker would die of that, and
torch would raise an error in the rank before it had saved.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading

from torch.utils.data.dataloader import _BaseDataLoaderIter

from zcore._torch.patches import after_a_worker_sets_its_handlers, end_at_once


def shield_running_workers() -> None:
    """Their handlers are out of reach, so they leave the process group. Each still ends when its parent has."""
    if multiprocessing.active_children():
        iterators = [each for each in gc.get_objects() if issubclass(type(each), _BaseDataLoaderIter)]
        for worker in [worker for each in iterators for worker in getattr(each, "_workers", ())]:
            with contextlib.suppress(OSError):  # it has ended, or was not forked
                os.setpgid(worker.pid, worker.pid)


def shield_new_worker() -> None:
    """Call it in a child that has just been forked. It has no effect unless that becomes a worker."""
    if hasattr(signal, "sigwaitinfo"):
        after_a_worker_sets_its_handlers(_ignore_requests_to_stop)


def _ignore_requests_to_stop() -> None:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_end_when_the_parent_says, name="zcore", daemon=True).start()


def _end_when_the_parent_says() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    end_at_once(0)
