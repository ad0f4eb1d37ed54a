"""A rank's side of a launcher's job: what the launcher says of this process, and ending the job on an error.

`import es` runs this file, so it imports little, and needs no MPI.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import TracebackType
from typing import Any

# SLURM_NTASKS is no use: a batch script has it too, with no srun.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_CLAIM = 32767  # a message tag: "I will report"
_GRACE_SECONDS = 0.5  # how long a rank leaves for a lower one to claim
_START_GRACE_SECONDS = 3.0
_FLUSH_SECONDS = 0.1  # MPICH's launcher drops output that it has not passed on when the abort arrives
_PATIENCE_SECONDS = 10.0


def _first_number(names: tuple[str, ...]) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), None)


def launcher_size() -> int | None:
    """The number of processes that the launcher started, or None if there is no launcher.

    A Slurm step of one task is none. It is what salloc and `srun --pty` give a shell, in which workers may be started.
    """
    size = _first_number(_SIZES)
    in_lone_step = os.environ.get("SLURM_STEP_NUM_TASKS") == "1" and "OMPI_COMM_WORLD_SIZE" not in os.environ
    if size == 1 and in_lone_step:
        return None
    return size


def launcher_rank() -> int:
    """This process's rank, or 0 if there is no launcher."""
    return (_first_number(_RANKS) or 0) if is_launched() else 0


def is_launched() -> bool:
    """Whether this process may be one of several."""
    size = _first_number(_SIZES)
    return "PMIX_RANK" in os.environ if size is None else size > 1


def tell_launcher(subject: str, number: int = 0) -> None:
    """Tell our own launcher, if it started this process, how far it has come. `launch` reads these files."""
    if folder := os.environ.get("SEEDWISE_JOB"):
        with contextlib.suppress(OSError):
            Path(folder, f"{subject}-{os.getpid()}").write_text(str(number))


def _world() -> Any:
    """The world communicator, if MPI is running with more than one rank."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
        return mpi.COMM_WORLD
    return None


def fail(report: Callable[[], object], status: int = 1) -> None:
    """Call `report` on one of the ranks that have failed, and abort the job. Returns only outside MPI.

    Left alone, a failed rank would wait in MPI_Finalize and the others in their next collective, for ever.
    """
    world = _world()
    if world is None:
        if launcher_rank():  # With no MPI to agree over, give rank 0 the time to report and end the job.
            time.sleep(_START_GRACE_SECONDS)
        report()
        tell_launcher("status", status)
        return
    lost = sys.modules["mpi4py.MPI"].Exception  # under fault tolerance, some ranks may be gone
    requests = []

    def claim(ranks: range) -> None:
        for rank in ranks:
            with contextlib.suppress(lost):
                requests.append(world.Isend(b"", rank, _CLAIM))

    def is_claimed() -> bool:
        for rank in range(world.size):
            with contextlib.suppress(lost):
                if world.Iprobe(rank, _CLAIM):
                    return True
        return False

    claim(range(world.rank + 1, world.size))
    deadline = time.monotonic() + (_GRACE_SECONDS if world.rank else 0.02)
    while not (claimed := is_claimed()) and time.monotonic() < deadline:
        time.sleep(0.002)
    if not claimed:
        claim(range(world.rank))
        report()
        tell_launcher("status", status)
    sys.stdout.flush()
    sys.stderr.flush()
    deadline = time.monotonic() + (_PATIENCE_SECONDS if claimed else _FLUSH_SECONDS)
    while time.monotonic() < deadline:
        is_claimed()  # keeps the claims moving
        time.sleep(0.002)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI's banner would bury the cause
    world.Abort(status)


@cache
def abort_on_uncaught_errors() -> None:
    """Wrap `sys.excepthook` in `fail`, once."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        # torch.distributed wraps this hook and holds back its output until it returns, which an abort never does.
        stream = sys.stderr if _world() is None else sys.__stderr__
        with contextlib.redirect_stderr(stream):
            fail(lambda: previous(kind, error, traceback))

    sys.excepthook = hook
