"""Checking some of the workers' results against another's, for workers that cannot be trusted."""

from __future__ import annotations

import os
import random
from collections.abc import Sequence

import numpy as np

from es.errors import TrainingError
from es.protocols import Audit, Transport, Work


def differing_ranks(values: Sequence[object]) -> str | None:
    """Rank 0 and the first that disagrees with it, as words."""
    return next((f"0 and {rank}" for rank, value in enumerate(values) if value != values[0]), None)


def cross_check(group: Transport, work: Work, claimed: np.ndarray, shares: list[range], audit: Audit) -> None:
    """Have some jobs run again by another worker, and raise if any differs from `claimed` by more than rounding.

    The jobs are drawn once the results are in, from bytes that every worker adds to, so none can know them before.
    A collective.
    """
    tolerance = audit.rounding * _typical_size(group, claimed if work.typical_losses is None else work.typical_losses)
    draw = random.Random(group.gather(os.urandom(8), [8] * group.size))

    def other_than(*ranks: int) -> int:
        rest = [rank for rank in range(group.size) if rank not in ranks]
        return rest[int(draw.random() * len(rest))]

    def rerun(runners: dict[int, int]) -> dict[int, np.ndarray]:
        order = sorted(runners, key=lambda job: (runners[job], job))
        sizes = {job: work.size(range(job, job + 1)) for job in order}
        mine = b"".join(work.run(range(job, job + 1)).numbers.tobytes() for job in order if runners[job] == group.rank)
        totals = np.bincount([runners[job] for job in order], list(sizes.values()), group.size).astype(int)
        numbers = np.frombuffer(group.gather(mine, (totals * claimed.itemsize).tolist()), claimed.dtype)
        return dict(zip(order, np.split(numbers, np.cumsum(list(sizes.values()))[:-1]), strict=True))

    def agree(first: np.ndarray, second: np.ndarray) -> bool:
        return bool(np.allclose(first, second, 0, tolerance, equal_nan=True))

    owners = {job: rank for rank, jobs in enumerate(shares) for job in jobs if draw.random() < audit.share}
    checkers = {job: other_than(owner) for job, owner in owners.items()}
    for job, second in rerun(checkers).items() if checkers else ():
        first, pair = claimed[work.edges[job] : work.edges[job + 1]], (owners[job], checkers[job])
        if agree(first, second):
            continue
        wrong = list(pair)
        if group.size > 2:
            third = rerun({job: other_than(*pair)})[job]
            wrong = [rank for rank, seen in zip(pair, (first, second), strict=True) if not agree(seen, third)] or wrong
        names = sorted(group.names[rank] for rank in wrong)
        who = f"worker {names[0]} gave" if len(names) == 1 else f"worker {names[0]} or worker {names[1]} gave"
        raise TrainingError(
            f"the audit found that {who} returns that are wrong beyond rounding. They were not used: go on without it"
        )


def _typical_size(group: Transport, losses: np.ndarray) -> float:
    """Rank 0's smallest quartile, so that a liar cannot widen the tolerance."""
    sizes = np.abs(losses[np.isfinite(losses)])
    quartile = np.float64(np.quantile(sizes, 0.25) if len(sizes) else 0)
    return float(np.frombuffer(group.broadcast(quartile.tobytes()))[0])
