"""Our own duplicate of a communicator, and all that can go wrong while waiting on it."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from es.core.errors import TrainingError

_SPIN_SECONDS = 2e-4  # a peer that is this close is worth a busy wait
_SLEEP_SECONDS = 5e-5  # past that, sleep: a spinning rank starves the others on a shared core
_LOOK_SECONDS = 0.05  # between looks for a peer that has left or stalled
_ROLL_CALL_SECONDS = 1.0
_FAULT_TOLERANCE = "OMPI_MCA_mpi_ft_enable"  # what `mpirun --with-ft ulfm` sets
_FAREWELL, _PRESENT = 1, 2  # message tags


class WorkerLost(Exception):
    """The collective failed, and every survivor knows it. They have been numbered anew, and may try again."""


class Channel:
    """Under Open MPI's fault tolerance (ULFM), the workers agree after each collective that it reached them all.

    A rank that exits tells the next in the ring how many collectives it has finished. If that one waits in a later
    collective, it knows that the wait is in vain.
    """

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi = mpi
        self._survives = os.environ.get(_FAULT_TOLERANCE, "").lower() in ("1", "true")
        self._failures = (mpi.ERR_PROC_FAILED, mpi.ERR_PROC_FAILED_PENDING, mpi.ERR_REVOKED) if self._survives else ()
        self._first = comm.Get_group()
        self._abandoned: list[Any] = []  # MPI may yet write to the buffers of a request that failed
        self._adopt(comm.Shrink() if self._survives else comm.Dup())

    def _adopt(self, comm: Any) -> None:
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.names: list[int] = comm.Get_group().Translate_ranks(None, self._first)  # each worker's rank at the start
        self._finished, self._previous_finished = 0, np.full(1, np.iinfo(np.int64).max)
        self._farewell = None
        with contextlib.suppress(self._mpi.Exception):
            self._farewell = comm.Irecv(self._previous_finished, (self.rank - 1) % self.size, _FAREWELL)

    def collective(self, start: Callable[[Any], Any], timeout: float) -> None:
        """Wait for the request that `start(comm)` makes. Raises WorkerLost if it cannot finish."""
        done = self._attempt(start, timeout)
        if self._survives:
            if not done:
                self.comm.Revoke()  # or a survivor could wait for ever for one that has given up
            agreed = np.array([done], np.intc)
            if not (self._attempt(lambda comm: comm.Iagree(agreed), timeout) and agreed[0]):
                before = self.names
                self._abandoned.append((start, agreed, self._farewell, self._previous_finished))
                self.comm.Revoke()
                self._adopt(self.comm.Shrink())
                raise WorkerLost(", ".join(str(name) for name in before if name not in self.names))
        self._finished += 1

    def _attempt(self, start: Callable[[Any], Any], timeout: float) -> bool:
        try:
            self._wait(start(self.comm), timeout)
        except self._mpi.Exception as error:
            if error.Get_error_class() not in self._failures:
                raise
            return False
        return True

    def _wait(self, request: Any, timeout: float) -> None:
        start = time.perf_counter()
        next_look = start + _LOOK_SECONDS
        while not request.Test():
            if (now := time.perf_counter()) > next_look:
                next_look = now + _LOOK_SECONDS
                with contextlib.suppress(self._mpi.Exception):  # A lost peer is for the request itself to report.
                    self._check_peers(now - start > timeout, timeout)
            if now > start + _SPIN_SECONDS:
                time.sleep(_SLEEP_SECONDS)

    def _check_peers(self, overdue: bool, timeout: float) -> None:
        if overdue or self.comm.Iprobe(tag=_PRESENT):
            others = [rank for rank in range(self.size) if rank != self.rank]
            self._abandoned += [self.comm.Isend(b"", rank, _PRESENT) for rank in others]
            deadline = time.perf_counter() + _ROLL_CALL_SECONDS
            while (
                absent := [r for r in others if not self.comm.Iprobe(r, _PRESENT)]
            ) and time.perf_counter() < deadline:
                time.sleep(0.01)
            who = f"worker {', '.join(str(self.names[rank]) for rank in absent)}" if absent else "a worker"
            raise TrainingError(
                f"{who} has stalled: the others waited over {timeout:g} s for it. If a step can take that long, "
                "raise the timeout"
            )
        if self._farewell is not None and self._farewell.Test() and self._previous_finished[0] <= self._finished:
            raise TrainingError(
                f"worker {self.names[self.rank - 1]} has exited while worker {self.names[self.rank]} waits for it: "
                "every worker must take the same steps"
            )

    def leave(self) -> list[Any]:
        """Returns the requests that must finish before MPI does."""
        requests = [] if self._farewell is None else [self._farewell]
        with contextlib.suppress(self._mpi.Exception):
            finished = np.array([self._finished], np.int64)
            requests.append(self.comm.Isend(finished, (self.rank + 1) % self.size, _FAREWELL))
        return requests
