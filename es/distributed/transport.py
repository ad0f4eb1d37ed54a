"""The interface between a trainer and the other workers of its run. It imports neither torch nor MPI."""

from __future__ import annotations

import contextlib
import json
import logging
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from es.core.errors import InputError
from es.core.protocols import Gathered, Work

if TYPE_CHECKING:
    from es.trainer import Trainer

T = TypeVar("T")
Sizes = Sequence[int] | np.ndarray  # in bytes, one for each worker


class Checks(NamedTuple):
    """Checksums of what must be the same on all workers."""

    batch: int = 0
    settings: int = 0
    weights: int = 0


class Audit(NamedTuple):
    share: float = 0.0  # of the jobs, to be run again by a second worker
    rounding: float = 0.0  # by which honest workers may differ, as a share of a typical loss


class Status(NamedTuple):
    """What workers must agree on although each has its own view: the time, and whether to stop."""

    seconds: float = 0.0
    stop: bool = False


class WorkerLost(Exception):
    """A collective has failed, and every survivor knows it. They have new ranks, and may try again."""


class Transport:
    """The workers of one run. This class is one worker alone, and its subclasses add others.

    All workers must call the methods that communicate, in the same order. Where the loss of a worker can be survived,
    the rest get new ranks, so `rank` and `size` may change in any such call.
    """

    def __init__(self) -> None:
        self.timeout = 1800.0  # seconds that workers wait for one another
        self.bytes_sent = 0  # the payload that this worker has handed over
        self.seconds_waited = 0.0  # in `run`, for the others and their numbers
        self.own_status: Callable[[], Status] = Status  # read once in each `run`
        self.status = Status()  # the latest agreed one: the longest time, and any wish to stop

    @property
    def rank(self) -> int:
        return 0

    @property
    def names(self) -> list[int]:
        """The rank that each worker had at the start."""
        return [0]

    @property
    def size(self) -> int:
        return len(self.names)

    @property
    def has_peers(self) -> bool:
        """Whether anyone else may evaluate. Volunteers do, though they take no part in collectives and have no rank."""
        return self.size > 1

    @property
    def contributors(self) -> int:
        """How many workers evaluated the last generation."""
        return self.size

    def run(self, work: Work, checks: Checks, audit: Audit) -> Gathered:
        """Evaluate this worker's share, and gather everyone's. It also sets `status`. Call it within `retry`."""
        share = work.run(range(len(work.costs)))
        self.status = self.own_status()
        return Gathered(share.numbers, share.observed, share.fallback_reason)

    def gather(self, mine: bytes, sizes: Sizes | None = None) -> bytes:
        """Every worker's bytes, end to end in rank order.

        With their lengths in `sizes` it needs them all, so call it within `retry`. Without, all must have one length,
        and it takes those of the survivors.
        """
        return mine

    def broadcast(self, data: bytes | None) -> bytes:
        """Rank 0's bytes. The other ranks pass None. Call it within `retry`."""
        assert data is not None
        return data

    def retry(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until no worker is lost during it."""
        while True:
            with contextlib.suppress(WorkerLost):
                return attempt()

    def from_first(self, produce: Callable[[], bytes]) -> bytes:
        """Call `produce` on rank 0 alone. All workers get its result, or all raise its InputError."""

        def outcome() -> bytes:
            try:
                return b"+" + produce()
            except InputError as error:
                return b"-" + str(error).encode(errors="backslashreplace")

        if self.size == 1:
            return produce()
        message = self.retry(lambda: self.broadcast(outcome() if self.rank == 0 else None))
        if message.startswith(b"-"):
            raise InputError(message[1:].decode())
        return message[1:]

    def value_from_first(self, compute: Callable[[], object]) -> Any:
        """`from_first` for what JSON can hold. Rank 0 too gets it by way of JSON, so that all have the same."""
        return json.loads(self.from_first(lambda: json.dumps(compute()).encode()))

    def host_peers(self) -> tuple[int, int]:
        """This worker's rank among those on its host, and their number."""
        hosts = np.frombuffer(self.gather(socket.gethostname().encode()[:255].ljust(255)), "S255")
        is_here = hosts == hosts[self.rank]
        return int(is_here[: self.rank].sum()), int(is_here.sum())

    def notify(self, message: str) -> None:
        """Tell the user something, from one worker for all."""
        if self.rank == 0:
            logging.getLogger("seedwise").warning("seedwise: %s", message)

    # Only a swarm uses the next three, as its volunteers come at any time and must then catch up.

    def lead(self, trainer: Trainer) -> None:
        """A new trainer will use this transport."""

    def announce(self) -> None:
        """The trainer is about to make the update for the numbers of the last `run`."""

    def supervise(self, step: Callable[[Any], T], batch: Any) -> T:
        """Take the trainer's `step`. If earlier steps prove to rest on wrong losses, they may be taken again too."""
        return step(batch)


def differing_ranks(values: ArrayLike) -> str | None:
    """Given a value from each worker: rank 0 and the first rank that disagrees with it, as words."""
    values = np.asarray(values)
    rank = (values != values[0]).argmax()
    return f"0 and {rank}" if rank else None
