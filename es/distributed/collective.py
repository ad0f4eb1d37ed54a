"""A generation's traffic: a short header from every worker, and then the results of its share."""

from __future__ import annotations

import hashlib
import os
import time

import numpy as np
from numpy.typing import ArrayLike

from es.core.errors import TrainingError
from es.core.protocols import Audit, Checks, Gathered, Status, Transport, Work


def differing_ranks(values: ArrayLike) -> str | None:
    """Rank 0 and the first that disagrees with it, as words."""
    values = np.asarray(values)
    rank = (values != values[0]).argmax()
    return f"0 and {rank}" if rank else None


def cross_check(group: Transport, work: Work, claimed: np.ndarray, shares: np.ndarray, audit: Audit) -> None:
    """Have some jobs run again by another worker, and raise if any differs from `claimed` by more than rounding.

    `shares` are those of `deal`. The jobs are drawn once the results are in, from bytes that every worker adds to, so
    none can know them before. A collective.
    """
    tolerance = audit.rounding * _typical_size(group, claimed if work.typical_losses is None else work.typical_losses)
    secret = hashlib.sha256(group.gather(os.urandom(8), np.full(group.size, 8))).digest()
    draw = np.random.RandomState(np.frombuffer(secret, "<u4"))  # This generator is the same in every NumPy.

    def rerun(jobs: np.ndarray, runners: np.ndarray) -> np.ndarray:
        """`claimed`, with the runners' own numbers for these jobs."""
        jobs_in_order = jobs[runners.argsort(kind="stable")]
        mine = b"".join(work.run(range(job, job + 1)).numbers.tobytes() for job in jobs[runners == group.rank])
        totals = np.bincount(runners, sizes[jobs], group.size).astype(int)
        lengths = sizes[jobs_in_order]
        places = np.arange(totals.sum()) + (work.edges[jobs_in_order] - (lengths.cumsum() - lengths)).repeat(lengths)
        numbers = claimed.copy()
        numbers[places] = np.frombuffer(group.gather(mine, totals * claimed.itemsize), claimed.dtype)
        return numbers

    def differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return ~np.isclose(first, second, 0, tolerance, equal_nan=True)

    sizes = np.diff(work.edges)
    jobs = np.flatnonzero(draw.random_sample(len(sizes)) < audit.share)
    if not len(jobs):
        return
    owners = shares.searchsorted(jobs, "right") - 1
    checkers = (owners + draw.randint(1, group.size, len(jobs))) % group.size
    second = rerun(jobs, checkers)
    if not (doubted := differ(claimed, second)).any():
        return

    which = jobs.searchsorted(work.edges.searchsorted(doubted.argmax(), "right") - 1)
    wrong = pair = [owners[which], checkers[which]]
    if group.size > 2:
        third = rerun(jobs[[which]], draw.choice(np.setdiff1d(range(group.size), pair), 1))
        place = slice(work.edges[jobs[which]], work.edges[jobs[which] + 1])
        found = zip(pair, (claimed, second), strict=True)
        wrong = [rank for rank, seen in found if differ(seen[place], third[place]).any()] or pair
    names = sorted(group.names[rank] for rank in wrong)
    who = f"worker {names[0]} gave" if len(names) == 1 else f"worker {names[0]} or worker {names[1]} gave"
    raise TrainingError(
        f"the audit found that {who} returns that are wrong beyond rounding. They were not used: go on without it"
    )


def _typical_size(group: Transport, losses: np.ndarray) -> float:
    """Rank 0's smallest quartile, so that a liar cannot widen the tolerance."""
    sizes = np.abs(losses[np.isfinite(losses)] if group.rank == 0 else losses[:0])
    quartile = np.float64(np.quantile(sizes, 0.25) if len(sizes) else 0)
    return float(np.frombuffer(group.broadcast(quartile.tobytes()))[0])


_LEARNING_RATE = 0.25
_MOST_SURPRISE = 3.0  # a factor: one hiccup must not starve a worker


def deal(costs: np.ndarray, speeds: np.ndarray) -> np.ndarray:
    """Where each worker's consecutive jobs start, and their total. All should finish at about the same time."""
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
    # A dear job can span several shares. While there are jobs enough, all but the slow workers still get one.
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


_HEADER = np.dtype([*((name, "<u4") for name in Checks._fields), ("clock", "<f4"), ("seconds", "<f4"), ("flags", "u1")])
_STOP, _UNBATCHED = 1, 2
_MISMATCHES = {
    "batch": "the batches differ between workers {ranks}. Every worker must pass the same batch: seed the shuffle "
    "alike on all, as in DataLoader(..., generator=torch.Generator().manual_seed(0)), and use no DistributedSampler",
    "settings": "the generation, seed, lr, sigma or chunk size differs between workers {ranks}: change them on all "
    "workers alike",
}


class Exchange:
    """Deals each generation's jobs by the speeds that the workers have shown, and gathers the results."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._speeds = np.ones(transport.size)

    def __call__(self, work: Work, checks: Checks, audit: Audit) -> Gathered:
        """The header goes first because workers that disagree may also disagree on the shares' sizes."""
        transport = self._transport
        if len(self._speeds) != transport.size:
            self._speeds = np.ones(transport.size)
        shares = deal(work.costs, self._speeds)
        start = time.perf_counter()
        mine = work.run(range(shares[transport.rank], shares[transport.rank + 1]))
        finished = time.perf_counter()

        status = transport.own_status()
        flags = _STOP * status.stop | _UNBATCHED * (mine.refusal is not None)
        header = np.array((*checks, status.seconds, finished - start, flags), _HEADER).tobytes()
        headers = np.frombuffer(transport.gather(header, np.full(transport.size, len(header))), _HEADER)
        for column, message in _MISMATCHES.items():
            if ranks := differing_ranks(headers[column]):
                raise TrainingError(message.format(ranks=ranks))

        sizes = np.diff(work.edges[shares]) * mine.numbers.itemsize
        numbers = np.frombuffer(transport.gather(mine.numbers.tobytes(), sizes), mine.numbers.dtype).copy()
        any_flags = np.bitwise_or.reduce(headers["flags"])
        transport.status = Status(float(headers["clock"].max()), bool(any_flags & _STOP))
        costs = np.diff(np.append(0, work.costs.cumsum())[shares])
        self._speeds = updated_speeds(self._speeds, costs, headers["seconds"].astype(np.float64))
        transport.seconds_waited += time.perf_counter() - finished
        if drifted := differing_ranks(headers["weights"]):
            return Gathered(numbers, drifted=drifted)

        if audit.share and transport.size > 1:
            cross_check(transport, work, numbers, shares, audit)
        refusal = mine.refusal
        if refusal is None and any_flags & _UNBATCHED:
            refusal = "vmap failed on another worker"
        return Gathered(numbers, None if mine.observed is None else transport.add_up(mine.observed), refusal)
