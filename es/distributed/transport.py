"""How workers share a generation: deal the jobs by speed, gather the results, and audit some of them.

There may be thousands of workers, so nothing here loops over them. It imports neither torch nor MPI.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from es.core.errors import InputError, TrainingError
from es.core.protocols import Gathered, Work

if TYPE_CHECKING:
    from es.distributed.mpi.transport import Mailbox
    from es.trainer import Trainer

T = TypeVar("T")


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


@dataclass
class Membership:
    rank: int  # this worker's
    names: list[int]  # the rank that each worker had at the start


_HEADER = np.dtype([*((name, "<u4") for name in Checks._fields), ("clock", "<f4"), ("seconds", "<f4"), ("flags", "u1")])
_STOP, _UNBATCHED = 1, 2
_MISMATCHES = {
    "batch": "the batches differ between workers {ranks}. Every worker must pass the same batch: seed the shuffle "
    "alike on all, as in DataLoader(..., generator=torch.Generator().manual_seed(0)), and use no DistributedSampler",
    "settings": "the generation, seed, lr, sigma or chunk size differs between workers {ranks}: change them on all "
    "workers alike",
}
_LEARNING_RATE = 0.25  # of the workers' speeds
_MOST_SURPRISE = 3.0  # a factor: one hiccup must not starve a worker


class Transport:
    """The workers of one run. This class is one worker alone, and subclasses supply collectives with others.

    All workers must call the methods that communicate, in the same order. Where the loss of a worker can be survived,
    the rest get new ranks, so `rank` and `size` may change in any such call.
    """

    has_mail = False  # whether any two workers can exchange messages, from any thread

    def __init__(self) -> None:
        self.timeout = 1800.0  # seconds that workers wait for one another
        self.bytes_sent = 0  # the payload that this worker has handed over
        self.gathers = 0  # that this worker has begun with others. It is the same on all.
        self.seconds_waited = 0.0  # in `run`, for the others and their numbers
        self.own_status: Callable[[], Status] = Status  # read once in each `run`
        self.status = Status()  # the latest agreed one: the longest time, and any wish to stop
        self._membership = Membership(0, [0])
        self._helpers = 0  # volunteers whose returns were in time for the last generation
        self._speeds = np.ones(0)  # relative, by rank. They start afresh whenever the workers change.

    @property
    def rank(self) -> int:
        return self._membership.rank

    @property
    def names(self) -> list[int]:
        return self._membership.names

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
        return self.size + self._helpers

    def run(self, work: Work, checks: Checks, audit: Audit) -> Gathered:
        """Evaluate this worker's share, and gather everyone's. It also sets `status`. Call it within `retry`."""
        if self.size == 1:
            share = work.run(range(len(work.costs)))
            self.status = self.own_status()
            return Gathered(share.numbers, share.observed, share.fallback_reason)
        if len(self._speeds) != self.size:
            self._speeds = np.ones(self.size)
        shares = deal(work.costs, np.ones(self.size) if work.is_pinned else self._speeds)
        start = time.perf_counter()
        mine = work.run(range(shares[self.rank], shares[self.rank + 1]))
        finished = time.perf_counter()

        # A short header goes first, because workers that disagree may also disagree on the shares' sizes.
        status = self.own_status()
        flags = _STOP * status.stop | _UNBATCHED * (mine.fallback_reason is not None)
        header = np.array((*checks, status.seconds, finished - start, flags), _HEADER).tobytes()
        headers = np.frombuffer(self.gather(header, len(header)), _HEADER)
        for column, message in _MISMATCHES.items():
            if ranks := differing_ranks(headers[column]):
                raise TrainingError(message.format(ranks=ranks))

        sizes = np.diff(work.edges[shares]) * mine.numbers.itemsize
        numbers = np.frombuffer(self.gather(mine.numbers.tobytes(), sizes), mine.numbers.dtype).copy()
        any_flags = np.bitwise_or.reduce(headers["flags"])
        self.status = Status(float(headers["clock"].max()), bool(any_flags & _STOP))
        costs = np.diff(np.append(0, work.costs.cumsum())[shares])
        self._speeds = updated_speeds(self._speeds, costs, headers["seconds"].astype(np.float64))
        self.seconds_waited += time.perf_counter() - finished
        if drifted := differing_ranks(headers["weights"]):
            return Gathered(numbers, drifted=drifted)

        if audit.share:
            self._audit(work, numbers, shares, audit)
        fallback_reason = mine.fallback_reason
        if fallback_reason is None and any_flags & _UNBATCHED:
            fallback_reason = "vmap failed on another worker"
        return Gathered(numbers, None if mine.observed is None else self.add_up(mine.observed), fallback_reason)

    def _audit(self, work: Work, claimed: np.ndarray, shares: np.ndarray, audit: Audit) -> None:
        """Have some jobs run again by another worker, and raise if any differs from `claimed` by more than rounding.

        The jobs are drawn once the results are in, from bytes that every worker adds to, so none can know them before.
        Each checker judges by its own tolerance, so that a liar cannot widen it.
        """
        tolerance = audit.rounding * typical_size(claimed if work.typical_losses is None else work.typical_losses)

        def is_wrong(job: int) -> bool:
            own, theirs = work.run(range(job, job + 1)).numbers, claimed[work.edges[job] : work.edges[job + 1]]
            return not np.allclose(own, theirs, 0, tolerance, equal_nan=True)

        secret = hashlib.sha256(self.gather(os.urandom(8), 8)).digest()
        draw = np.random.RandomState(np.frombuffer(secret, "<u4"))  # This generator is the same in every NumPy.
        jobs = np.flatnonzero(draw.random_sample(len(work.costs)) < audit.share)
        owners = shares.searchsorted(jobs, "right") - 1
        checkers = (owners + draw.randint(1, self.size, len(jobs))) % self.size
        first_wrong = next(filter(is_wrong, jobs[checkers == self.rank]), -1)
        doubted = np.frombuffer(self.gather(np.int32(first_wrong).tobytes(), 4), np.int32)  # a job or -1, by checker
        if (job := doubted.max()) < 0:
            return

        owner, checker = shares.searchsorted(job, "right") - 1, doubted.argmax()
        wrong = [owner, checker]
        if self.size > 2:
            judge = draw.choice(np.setdiff1d(range(self.size), wrong))
            verdicts = self.gather(bytes([int(self.rank == judge and is_wrong(job))]), 1)
            wrong = [owner if verdicts[judge] else checker]
        who = " or ".join(f"worker {self.names[rank]}" for rank in sorted(wrong))
        raise TrainingError(
            f"the audit found that {who} gave returns that are wrong beyond rounding. They were not used: "
            "go on without it"
        )

    def gather(self, mine: bytes, sizes: ArrayLike | None = None) -> bytes:
        """Every worker's bytes, end to end in rank order.

        Given their lengths in `sizes`, or one length for all, it needs every worker, so call it within `retry`.
        Without, all must have one length, and it takes those of the survivors.
        """
        return mine

    def add_up(self, mine: np.ndarray) -> np.ndarray:
        """The sum of every worker's integers. Call it within `retry`."""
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

    def gather_values(self, mine: object) -> list[Any]:
        """Every worker's value, in rank order, for what JSON can hold. It needs them all, so call it within `retry`."""
        return list(map(json.loads, self.gather_each(json.dumps(mine).encode())))

    def gather_each(self, mine: bytes) -> list[bytes]:
        """The same for bytes of any length."""
        sizes = np.frombuffer(self.gather(len(mine).to_bytes(4, "little"), 4), "<i4")
        joined, ends = self.gather(mine, sizes), sizes.cumsum().tolist()
        return [joined[end - size : end] for end, size in zip(ends, sizes.tolist(), strict=True)]

    def mailbox(self) -> Mailbox:
        """A new one, if it `has_mail`. All workers must ask, in the same order."""
        raise NotImplementedError

    def host_peers(self) -> tuple[int, int]:
        """This worker's rank among those on its host, and their number."""
        hosts = np.frombuffer(self.gather(socket.gethostname().encode()[:255].ljust(255)), "S255")
        is_here = hosts == hosts[self.rank]
        return int(is_here[: self.rank].sum()), int(is_here.sum())

    def notify(self, message: str) -> None:
        """Tell the user something, from one worker for all."""
        if self.rank == 0:
            logging.getLogger("seedwise").warning("seedwise: %s", message)

    # Only a swarm uses the next four, as its volunteers come at any time and must then catch up.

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


def typical_size(losses: np.ndarray) -> float:
    """The lower quartile of the finite losses' magnitudes. Rounding is judged by it."""
    sizes = np.abs(losses[np.isfinite(losses)])
    return float(np.quantile(sizes, 0.25)) if len(sizes) else 0.0


def deal(costs: np.ndarray, speeds: np.ndarray) -> np.ndarray:
    """Where each worker's consecutive jobs start, and their total. All should finish at about the same time.

    A job's result does not depend on who runs it, so this may follow the clock. But every worker must deal alike, so it
    uses only arithmetic that has the same bits on any machine.
    """
    if len(costs) and costs.min() < costs.max():
        return _by_cost(costs, speeds)
    return np.append(0, _counts(len(costs), speeds).cumsum())


def _counts(jobs: int, speeds: np.ndarray) -> np.ndarray:
    """Each gets its whole share. The jobs that are left go to the workers that would finish them first."""
    parts = speeds / _total(speeds)
    counts = (jobs * parts).astype(int)
    offers = ((jobs + len(speeds)) * parts).astype(int) + 1 - counts
    ranks = np.arange(len(speeds)).repeat(offers)
    extra = np.arange(len(ranks)) - (offers.cumsum() - offers)[ranks] + 1
    soonest = ((counts[ranks] + extra) / speeds[ranks]).argsort(kind="stable")[: jobs - counts.sum()]
    return counts + np.bincount(ranks[soonest], minlength=len(speeds))


def _by_cost(costs: np.ndarray, speeds: np.ndarray) -> np.ndarray:
    ends = np.cumsum(costs)
    edges = np.append(0, np.searchsorted(ends - costs / 2, np.cumsum(speeds) / _total(speeds) * ends[-1]))
    # A costly job can span several shares. While there are jobs enough, all but the slow workers still get one.
    least = np.append(0, np.cumsum(speeds > _total(speeds) / len(speeds) / 2))
    if least[-1] > len(costs):
        return edges
    return np.maximum.accumulate(edges - least).clip(max=len(costs) - least[-1]) + least


def updated_speeds(speeds: np.ndarray, costs: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Relative speeds after a generation. A worker that had no job drifts back to the mean, and so gets another try."""
    worked = (costs > 0) & (seconds > 0)
    seen = np.ones(len(speeds))
    if worked.any():
        rates = costs[worked] / seconds[worked]
        seen[worked] = rates * _total(speeds[worked]) / _total(rates)
    step = np.where(worked, _LEARNING_RATE, _LEARNING_RATE / 16)
    speeds = speeds + step * (seen.clip(speeds / _MOST_SURPRISE, speeds * _MOST_SURPRISE) - speeds)
    return speeds * (len(speeds) / _total(speeds))


def _total(values: np.ndarray) -> float:
    """Added in order. `sum` groups its terms by the processor's vector width."""
    return float(values.cumsum()[-1])


class EmulatedTransport(Transport):
    """One real worker among many that are made up, for timing a large job on one machine.

    All are equally fast, and the real one has the costliest share. The others echo its messages at once.
    """

    def __init__(self, workers: int) -> None:
        super().__init__()
        self.jobs = 0  # the most in one exchange, of which a step may have several
        self.gathered_bytes = 0  # in the last exchange, from all workers
        self._membership = Membership(0, list(range(workers)))
        self._random = np.random.default_rng(0)

    def run(self, work: Work, checks: Checks, audit: Audit) -> Gathered:
        self.jobs = max(self.jobs, len(work.costs))
        self.gathered_bytes = 0
        self._speeds = np.ones(self.size)
        shares = deal(work.costs, self._speeds)
        self._membership.rank = int(np.diff(np.append(0, work.costs.cumsum())[shares]).argmax())
        gathered = super().run(work, checks, Audit())
        self._membership.rank = 0
        # Echoed losses would tie, and an update's time depends on how its weights are spread.
        spread = self._random.random(len(gathered.numbers), np.float32)
        return gathered._replace(numbers=gathered.numbers * (1 + spread))

    def gather(self, mine: bytes, sizes: ArrayLike | None = None) -> bytes:
        total = int(np.full(self.size, len(mine) if sizes is None else sizes).sum())
        self.bytes_sent += len(mine)
        self.gathered_bytes += total
        self.gathers += 1
        return (mine * -(-total // len(mine)))[:total] if mine else bytes(total)

    def add_up(self, mine: np.ndarray) -> np.ndarray:
        return mine * self.size

    def notify(self, message: str) -> None:
        """Its notices would be about a run that nobody has asked for."""
