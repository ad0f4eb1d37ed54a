"""From losses to the weights of an update. Every function here gives the same bits on any machine."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

_OUTLIER = 2.0**24  # times the median cost, or times 1: float32 holds nothing of the median beside it


def by_rank(weights: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Each member's weight, given the weights [..., members] from best to worst. Ties share the mean of theirs."""
    order = costs.argsort()
    ordered = costs[order]
    differs = ordered[1:] != ordered[:-1]
    if np.count_nonzero(differs) < len(differs):
        starts = np.flatnonzero(np.concatenate([[True], differs]))
        counts = np.diff(starts, append=len(costs))
        weights = np.repeat(np.add.reduceat(weights, starts, axis=-1) / counts, counts, axis=-1)
    result = np.empty_like(weights)
    result[..., order] = weights
    return result


def centred_ranks(costs: np.ndarray) -> np.ndarray:
    """Ranks spread over [-0.5, 0.5] (Salimans et al. 2017)."""
    return by_rank(np.arange(len(costs), dtype=np.float64), costs) / (len(costs) - 1) - 0.5


def raw(costs: np.ndarray) -> np.ndarray:
    """The costs themselves. A failed member counts as the worst finite one, and as much again as their range."""
    finite = np.isfinite(costs)
    best, worst = float(costs[finite].min()), float(costs[finite].max())
    penalty = (worst - best) or abs(worst) or 1.0
    return np.where(finite, costs, min(worst + penalty, np.finfo(np.float64).max))


def without_outliers(costs: np.ndarray) -> np.ndarray:
    """For raw costs. One that dwarfs the others would drown their differences, and stall Adam for good.

    So it counts as a failure, or if it is that much better, as the best of the others less their range.
    """
    sizes = np.sort(np.abs(costs[np.isfinite(costs)]))
    limit = _OUTLIER * max(float(sizes[(len(sizes) - 1) // 2]), 1.0)
    if sizes[-1] <= limit:
        return costs
    costs = np.where(costs > limit, np.inf, costs)
    ordinary = costs[np.abs(costs) <= limit]
    lead = float(np.ptp(ordinary)) or abs(float(ordinary[0])) or 1.0
    return np.where(costs < -limit, ordinary.min() - lead, costs)


def z_scores(costs: np.ndarray) -> np.ndarray:
    """Costs less their mean, over their standard deviation."""
    values = raw(costs)
    if values.min() == values.max():
        return np.zeros_like(values)
    values = values / np.abs(values).max()  # so that no square overflows
    values = values - math.fsum(values) / len(values)
    return values / math.sqrt(math.fsum(values * values) / len(values))


def pair_signs(costs: np.ndarray) -> np.ndarray:
    """1/2 for the worse member of each pair and -1/2 for the better, so that pairs may be scored on unlike tasks."""
    first, second = costs[0::2], costs[1::2]
    return np.outer((first > second) / 2 - (first < second) / 2, [1, -1]).reshape(-1)


def centred_by_example(values: np.ndarray) -> np.ndarray:
    """From [members, examples] to a loss a member, in which every example that tells members apart counts the same.

    Each example is centred over the members and scaled to the mean deviation. The mean loss stays what it was.
    """
    finite = np.isfinite(values).all(1)
    losses = np.full(len(values), np.nan, values.dtype)
    if finite.any():
        good = values[finite].astype(np.float64)
        deviations = np.where(np.ptp(good, axis=0) > 0, good.std(0), 0.0)
        gains = np.divide(deviations.mean(), deviations, out=np.zeros_like(deviations), where=deviations > 0)
        losses[finite] = ((good - good.mean(0)) * gains).mean(1) + good.mean()
    return losses


SHAPINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ranks": centred_ranks,
    "zscore": z_scores,
    "raw": raw,
    "signs": pair_signs,
}


def to_integers(weights: np.ndarray, limit: int) -> tuple[np.ndarray, float]:
    """Round `weights` to `integers * unit`, as finely as keeps the integers' magnitudes below `limit` in sum."""
    largest = float(np.abs(weights).max())
    if largest == 0:
        return np.zeros(len(weights), np.int32), 0.0
    weights = weights / largest
    gain = (limit - len(weights)) / math.fsum(np.abs(weights))  # rounding adds at most 1/2 to each
    return np.rint(weights * gain).astype(np.int32), largest / gain
