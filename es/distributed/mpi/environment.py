"""What the launcher says about this process. Reading it needs no MPI library."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

# SLURM_NTASKS is no use: a batch script has it too, with no srun.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")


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


def leave_word(subject: str, number: int = 0) -> None:
    """Tell our own launcher, if it started this process, how far it has come. See `watch`."""
    if folder := os.environ.get("SEEDWISE_JOB"):
        with contextlib.suppress(OSError):
            Path(folder, f"{subject}-{os.getpid()}").write_text(str(number))
