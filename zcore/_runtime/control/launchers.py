"""Reads which rank this process is from srun's or mpirun's variables, and restates that in torchrun's.

torch, accelerate and most scripts know only torchrun's names, so those are set in the environment for all to see.
"""

import os
import re
import zlib
from typing import NamedTuple

from zcore._kernel.errors import ZcoreError

_PORTS = range(20000, 32000)  # below those that Linux hands out by itself
_TORCHRUNS_PORT = 29500
_ALONE = "To have each process train on its own, set RANK=0 and WORLD_SIZE=1."


class Launcher(NamedTuple):
    """The names of a launcher's variables."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str | None
    job: tuple[str, ...]
    """These tell one job from another, so that two on one machine meet on different ports."""


# mpirun comes before srun, because inside an allocation it starts its own daemons with srun.
# SLURM_NTASKS would not do as a size: a batch script has it too, and is one process.
_OPEN_MPI = Launcher(
    name="Open MPI",
    rank="OMPI_COMM_WORLD_RANK",
    size="OMPI_COMM_WORLD_SIZE",
    local_rank="OMPI_COMM_WORLD_LOCAL_RANK",
    local_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    job=("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
)
_HYDRA = Launcher("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", job=())
_SLURM = Launcher(
    "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", None, ("SLURM_JOB_ID", "SLURM_STEP_ID")
)
_PMI = Launcher("a PMI launcher", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE", job=("PMI_JOBID",))
_RANKS_WITHOUT_A_SIZE = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")


def adopt_launchers_variables() -> None:
    """If a launcher other than torchrun has started several tasks, set RANK and the rest. Those that are set stay."""
    if {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        return
    launcher = _find_launcher()
    if launcher not in (_OPEN_MPI, _HYDRA) and _is_under_an_interactive_shell():
        return
    if launcher is None:
        _refuse_a_task_with_no_size()
        return
    rank, size = number_in_environment(launcher.rank), number_in_environment(launcher.size)
    if size == 1:
        return
    if rank >= size:
        raise ZcoreError(f"{launcher.rank}={rank} is not below {launcher.size}={size}. Set RANK and WORLD_SIZE.")
    local_size = _local_size(launcher)
    address = os.environ.get("MASTER_ADDR") or _first_host(launcher, all_here=local_size == size)
    port = os.environ.get("MASTER_PORT") or _port(launcher)
    if address is None or port is None:
        raise ZcoreError(
            f"This is task {rank} of {size} under {launcher.name}, which does not say where the tasks can meet. Export "
            f"MASTER_ADDR (the host of task 0) and MASTER_PORT (a free port there) to every task. {_ALONE}"
        )
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR=address, MASTER_PORT=str(port))
    if launcher.local_rank in os.environ:
        os.environ.setdefault("LOCAL_RANK", str(number_in_environment(launcher.local_rank)))
    if local_size is not None:
        os.environ.setdefault("LOCAL_WORLD_SIZE", str(local_size))


def number_in_environment(variable: str, default: int | None = None) -> int:
    """A variable of the environment that counts from 0."""
    text = os.environ.get(variable, "" if default is None else str(default))
    if not text.strip().isdecimal():
        raise ZcoreError(
            f"The variable {variable}={text!r} is not a whole number. Check the command that starts ranks."
        )
    return int(text)


def _find_launcher() -> Launcher | None:
    hydra = [_HYDRA] if _HYDRA.local_rank in os.environ else []  # the mpirun of MPICH and Intel MPI
    candidates = [_OPEN_MPI, *hydra, _SLURM, _PMI]
    return next((each for each in candidates if {each.rank, each.size} <= os.environ.keys()), None)


def _is_under_an_interactive_shell() -> bool:
    """`srun --pty bash` makes its shell task 0 of several, but what is started from there is one process.

    A further srun from that shell inherits the variable, but its tasks have no terminal.
    """
    task = os.environ.get("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in os.environ or task == str(os.getpid()):
        return False
    try:
        return os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/")
    except OSError:  # in a container with process ids of its own
        return os.isatty(0)


def _refuse_a_task_with_no_size() -> None:
    for variable in _RANKS_WITHOUT_A_SIZE:
        if rank := number_in_environment(variable, default=0):
            raise ZcoreError(
                f"{variable}={rank} says that this is one of several tasks, but not of how many. Export RANK, "
                f"WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT, or start the ranks with torchrun. {_ALONE}"
            )


def _local_size(launcher: Launcher) -> int | None:
    if launcher is not _SLURM:
        variable = launcher.local_size
        return number_in_environment(variable) if variable and variable in os.environ else None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # as in "4(x2),3"
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return dict(enumerate(by_node)).get(number_in_environment("SLURM_NODEID", default=0))


def _first_host(launcher: Launcher, all_here: bool) -> str | None:
    if all_here:
        return "127.0.0.1"
    if launcher is not _SLURM:
        return None
    # Each bracket, as in "rack[1-2]-gpu[07,09-12],login", stands for its first number.
    hosts = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
    return hosts.split(",")[0] or None


def _port(launcher: Launcher) -> int | None:
    job = [os.environ[variable] for variable in launcher.job if variable in os.environ]
    if job:
        return _PORTS[zlib.crc32(" ".join(job).encode()) % len(_PORTS)]
    return _TORCHRUNS_PORT if "MASTER_ADDR" in os.environ else None
