"""The workers of an MPI communicator, and the few collectives that they need."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable
from functools import cache
from operator import methodcaller
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from es.core.errors import InputError, TrainingError, first_line
from es.distributed.mpi.environment import abort_on_uncaught_errors, is_launched, launcher_size, tell_launcher
from es.distributed.transport import Membership, Transport, WorkerLost

_PIECE = 2**30  # MPI counts are 32-bit
_SPIN_SECONDS = 2e-4  # a peer that is this close is worth a busy wait
_SLEEP_SECONDS = 5e-5  # past that, sleep: a spinning rank starves the others on a shared core
_LONGEST_SLEEP = 2e-3
_LOOK_SECONDS = 0.05  # between looks for a peer that has left or stalled
_REPLY_SECONDS = 1.0  # for the peers to show that they have not stalled
_FAULT_TOLERANCE = "OMPI_MCA_mpi_ft_enable"  # what `mpirun --with-ft ulfm` sets
_FAREWELL, _PRESENT = 1, 2  # message tags
_channels: list[_Channel] = []


def join(comm: Any = None) -> Transport:
    """The transport that `comm=` asks for: an mpi4py communicator, "local", or None for the world of any launcher."""
    if isinstance(comm, Transport):
        return comm
    if comm is None and is_launched():
        comm = _mpi().COMM_WORLD
        if launcher_size() not in (None, comm.size):
            raise InputError(
                f"the launcher started {launcher_size()} processes but MPI sees {comm.size}: the launcher does not "
                f"belong to the library that mpi4py loaded ({_mpi().get_vendor()[0]}), so use that library's own mpirun"
            )
    if comm is None or (isinstance(comm, str) and comm == "local"):
        return Transport()
    if not type(comm).__module__.startswith("mpi4py") or not isinstance(comm, _mpi().Intracomm) or not comm:
        raise InputError(f'comm must be an mpi4py intracommunicator, an es.Swarm, "local" or None, not {comm!r}')
    return MpiTransport(comm) if comm.size > 1 else Transport()


class MpiTransport(Transport):
    """Its collectives raise WorkerLost if a worker dies, and TrainingError if one stalls or exits."""

    def __init__(self, comm: Any) -> None:
        super().__init__()
        if comm.Get_attr(_channel_key()) is None:  # MPI has few communicators to give, so each is duplicated once.
            comm.Set_attr(_channel_key(), _Channel(comm))
            tell_launcher("joined")
        self._membership = self._channel = comm.Get_attr(_channel_key())
        self.has_mail = not self._channel.survives and _mpi().Query_thread() == _mpi().THREAD_MULTIPLE

    def mailbox(self) -> Mailbox:
        return Mailbox(self._channel.comm, next(self._channel.tags))

    def gather(self, mine: bytes, sizes: ArrayLike | None = None) -> bytes:
        if sizes is None:
            return self.retry(lambda: self.gather(mine, len(mine)))
        counts = np.full(self.size, sizes)
        everything = bytearray(int(counts.sum()))
        self.gathers += 1
        if counts.min() == counts.max():
            self._channel.collective(self, lambda comm: comm.Iallgather(mine, everything))
        else:
            self._channel.collective(self, lambda comm: comm.Iallgatherv(mine, (everything, counts.tolist())))
        self.bytes_sent += len(mine)
        return bytes(everything)

    def add_up(self, mine: np.ndarray) -> np.ndarray:
        total = np.empty_like(mine)
        self._channel.collective(self, lambda comm: comm.Iallreduce(mine, total))
        self.bytes_sent += mine.nbytes
        return total

    def broadcast(self, data: bytes | None) -> bytes:
        size = np.array([0 if data is None else len(data)], np.int64)
        self._channel.collective(self, lambda comm: comm.Ibcast(size))
        buffer = memoryview(data if self.rank == 0 and data is not None else bytearray(int(size[0])))
        for start in range(0, len(buffer), _PIECE):
            self._channel.collective(self, methodcaller("Ibcast", buffer[start : start + _PIECE]))
        self.bytes_sent += size.nbytes + len(buffer) if self.rank == 0 else 0
        return bytes(buffer)


class Mailbox:
    """Messages that JSON can hold, between any two ranks. Those of one sender arrive in order."""

    def __init__(self, comm: Any, tag: int) -> None:
        self._comm, self._tag = comm, tag
        self._sending: list[Any] = []

    def send(self, rank: int, value: object) -> None:
        """It does not wait for the other rank."""
        self._sending = [request for request in self._sending if not request.Test()]
        self._sending.append(self._comm.Isend(json.dumps(value).encode(), rank, self._tag))

    def receive(self) -> tuple[int, Any]:
        """The next message, with its sender."""
        status, began = _mpi().Status(), time.perf_counter()
        while not (message := self._comm.Improbe(tag=self._tag, status=status)):
            _pause(time.perf_counter() - began)
        message.Recv(data := bytearray(status.Get_count()))
        return status.source, json.loads(data)

    def flush(self) -> None:
        """Wait until all that was sent has left."""
        while not all(request.Test() for request in self._sending):
            time.sleep(1e-3)


class _Channel(Membership):
    """Our own duplicate of a communicator, and all that can go wrong while waiting on it.

    Under Open MPI's fault tolerance (ULFM), the workers agree after each collective that it reached them all.

    A rank that exits tells the next in the ring how many collectives it has finished. If that one waits in a later
    collective, it knows that the wait is in vain.
    """

    def __init__(self, comm: Any) -> None:
        mpi = _mpi()
        self.survives = os.environ.get(_FAULT_TOLERANCE, "").lower() in ("1", "true")
        self._failures = (mpi.ERR_PROC_FAILED, mpi.ERR_PROC_FAILED_PENDING, mpi.ERR_REVOKED) if self.survives else ()
        self._first = comm.Get_group()
        self.tags = itertools.cycle(range(_PRESENT + 1, 2**15))  # A mailbox never gets what a failed search has left.
        self._abandoned: list[Any] = []  # MPI may yet write to the buffers of a request that failed
        self._adopt(comm.Shrink() if self.survives else comm.Dup())
        _channels.append(self)

    def _adopt(self, comm: Any) -> None:
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.names = comm.Get_group().Translate_ranks(None, self._first)
        self._finished, self._previous_finished = 0, np.full(1, np.iinfo(np.int64).max)
        self._farewell = None
        with contextlib.suppress(_mpi().Exception):
            self._farewell = comm.Irecv(self._previous_finished, (self.rank - 1) % self.size, _FAREWELL)

    def collective(self, transport: Transport, start: Callable[[Any], Any]) -> None:
        """Wait for the request that `start(comm)` makes. Raises WorkerLost if it cannot finish."""
        done = self._attempt(start, transport.timeout)
        if self.survives:
            if not done:
                self.comm.Revoke()  # or a survivor could wait for ever for one that has given up
            agreed = np.array([done], np.intc)
            if not (self._attempt(lambda comm: comm.Iagree(agreed), transport.timeout) and agreed[0]):
                before = self.names
                self._abandoned.append((start, agreed, self._farewell, self._previous_finished))
                self.comm.Revoke()
                self._adopt(self.comm.Shrink())
                if lost := ", ".join(str(name) for name in before if name not in self.names):
                    transport.notify(f"worker {lost} was lost, and the run goes on with the other {self.size}")
                raise WorkerLost
        self._finished += 1

    def _attempt(self, start: Callable[[Any], Any], timeout: float) -> bool:
        """Whether the request has finished. It has not if a worker was lost."""
        try:
            request, began = start(self.comm), time.perf_counter()
            next_look = began + _LOOK_SECONDS
            while not request.Test():
                if (now := time.perf_counter()) > next_look:
                    next_look = now + _LOOK_SECONDS
                    with contextlib.suppress(_mpi().Exception):  # A lost peer is for the request itself to report.
                        self._check_peers(now - began > timeout, timeout)
                if now > began + _SPIN_SECONDS:
                    _pause(now - began)
        except _mpi().Exception as error:
            if error.Get_error_class() not in self._failures:
                raise
            return False
        return True

    def _check_peers(self, overdue: bool, timeout: float) -> None:
        """Raise if a peer has stalled or exited. Those that wait tell one another, so the silent one is known."""
        if overdue or self.comm.Iprobe(tag=_PRESENT):
            others = [rank for rank in range(self.size) if rank != self.rank]
            self._abandoned += [self.comm.Isend(b"", rank, _PRESENT) for rank in others]
            deadline = time.perf_counter() + _REPLY_SECONDS
            absent = others
            while absent and time.perf_counter() < deadline:
                time.sleep(0.01)
                absent = [rank for rank in absent if not self.comm.Iprobe(rank, _PRESENT)]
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
        with contextlib.suppress(_mpi().Exception):
            finished = np.array([self._finished], np.int64)
            requests.append(self.comm.Isend(finished, (self.rank + 1) % self.size, _FAREWELL))
        return requests


def _pause(waited: float) -> None:
    """A long wait looks less often, which makes it about 1% longer and frees the core."""
    time.sleep(min(_SLEEP_SECONDS + waited / 200, _LONGEST_SLEEP))


def _leave_all() -> None:
    mpi = _mpi()
    for request in [] if mpi.Is_finalized() else [request for channel in _channels for request in channel.leave()]:
        with contextlib.suppress(mpi.Exception):  # that peer is lost
            while not request.Test():
                time.sleep(1e-3)


@cache
def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            f"several workers need MPI ({first_line(error)}): install the extra seedwise[mpi], "
            "or mpi4py beside your cluster's own MPI"
        ) from None
    abort_on_uncaught_errors()
    atexit.register(_leave_all)
    return MPI


@cache
def _channel_key() -> int:
    return int(_mpi().Comm.Create_keyval())
