"""The workers of an MPI communicator, and the few collectives that they need."""

from __future__ import annotations

import atexit
import contextlib
import socket
import time
from collections.abc import Callable
from functools import cache
from operator import methodcaller
from typing import Any, TypeVar

import numpy as np

from es.core.errors import InputError, first_line
from es.core.protocols import Audit, Checks, Gathered, Sizes, Transport, Work
from es.distributed.local import LocalTransport
from es.distributed.mpi.channel import Channel, WorkerLost
from es.distributed.mpi.environment import is_launched, launcher_size, leave_word
from es.distributed.mpi.exchange import Exchange
from es.distributed.mpi.failure import abort_on_uncaught_errors

_PIECE = 2**30  # MPI counts are 32-bit
T = TypeVar("T")


class MpiTransport(Transport):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._exchange = Exchange(self)

    @classmethod
    def open(cls, comm: Any) -> Transport | None:
        if comm is None and is_launched():
            comm = _world()
        if not type(comm).__module__.startswith("mpi4py") or not isinstance(comm, _mpi().Intracomm) or not comm:
            return None
        if comm.size == 1:
            return LocalTransport()
        if (channel := comm.Get_attr(_channel_key())) is None:  # communicators are few: duplicate each once
            channel = Channel(_mpi(), comm)
            comm.Set_attr(_channel_key(), channel)
            _channels.append(channel)
            leave_word("joined")
        return cls(channel)

    @property
    def rank(self) -> int:
        return self._channel.rank

    @property
    def names(self) -> list[int]:
        return self._channel.names

    def run(self, work: Work, checks: Checks, audit: Audit) -> Gathered:
        return self._exchange(work, checks, audit)

    def retry(self, attempt: Callable[[], T]) -> T:
        while True:
            with contextlib.suppress(WorkerLost):
                return attempt()

    def from_first(self, produce: Callable[[], bytes]) -> bytes:
        return self.retry(lambda: self._from_first(produce))

    def _from_first(self, produce: Callable[[], bytes]) -> bytes:
        if self.size == 1:
            return produce()
        message = None
        if self.rank == 0:
            try:
                message = b"+" + produce()
            except InputError as error:
                message = b"-" + str(error).encode(errors="backslashreplace")
        message = self.broadcast(message)
        if message.startswith(b"-"):
            raise InputError(message[1:].decode())
        return message[1:]

    def host_peers(self) -> tuple[int, int]:
        mine = socket.gethostname().encode()[:255].ljust(255)
        names = self.gather(mine)
        peers = [rank for rank in range(self.size) if names[255 * rank : 255 * rank + 255] == mine]
        return peers.index(self.rank), len(peers)

    def gather(self, mine: bytes, sizes: Sizes | None = None) -> bytes:
        if sizes is None:
            return self.retry(lambda: self.gather(mine, np.full(self.size, len(mine))))
        counts = np.asarray(sizes)
        everything = bytearray(int(counts.sum()))
        if counts.min() == counts.max():
            self._collective(lambda comm: comm.Iallgather(mine, everything))
        else:
            self._collective(lambda comm: comm.Iallgatherv(mine, (everything, counts.tolist())))
        self.bytes_sent += len(mine)
        return bytes(everything)

    def add_up(self, mine: np.ndarray) -> np.ndarray:
        total = np.empty_like(mine)
        self._collective(lambda comm: comm.Iallreduce(mine, total))
        self.bytes_sent += mine.nbytes
        return total

    def broadcast(self, data: bytes | None) -> bytes:
        size = np.array([0 if data is None else len(data)], np.int64)
        self._collective(lambda comm: comm.Ibcast(size))
        buffer = memoryview(data if self.rank == 0 and data is not None else bytearray(int(size[0])))
        for start in range(0, len(buffer), _PIECE):
            self._collective(methodcaller("Ibcast", buffer[start : start + _PIECE]))
        self.bytes_sent += size.nbytes + len(buffer) if self.rank == 0 else 0
        return bytes(buffer)

    def _collective(self, start: Callable[[Any], Any]) -> None:
        try:
            self._channel.collective(start, self.timeout)
        except WorkerLost as lost:
            if str(lost):
                self.notify(f"worker {lost} was lost, and the run goes on with the other {self.size}")
            raise


_channels: list[Channel] = []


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


def _world() -> Any:
    world = _mpi().COMM_WORLD
    if launcher_size() not in (None, world.size):
        library = _mpi().get_vendor()[0]
        raise InputError(
            f"the launcher started {launcher_size()} processes but MPI sees {world.size}: the launcher does not "
            f"belong to the library that mpi4py loaded ({library}), so use that library's own mpirun"
        )
    return world
