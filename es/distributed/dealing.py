"""Who evaluates which jobs. A job's result does not depend on who runs it, so this may follow the clock.

Every worker must deal alike, so only arithmetic that has the same bits on any machine is used. There may be thousands
of workers, so nothing here loops over them.
"""

from __future__ import annotations

import numpy as np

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
