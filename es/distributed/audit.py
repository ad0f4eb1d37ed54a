"""Checking some of the workers' results against another's, for workers that cannot be trusted."""

from __future__ import annotations

import hashlib
import os

import numpy as np
from numpy.typing import ArrayLike

from es.core.errors import TrainingError
from es.core.protocols import Audit, Transport, Work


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
