"""A local search on a quadratic model: BFGS, with slopes from finite differences."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

Costs = Callable[[np.ndarray], np.ndarray]  # of rows of coordinates

_WIDTH = 0.05  # of a difference, in roots of the precision
_LONGEST_STEP = 3
_OF_THE_WAY = 0.01  # A step may also be this share of the way so far, since the unit may be far too small.
_LEAST_GAIN = 1e-9  # of the latest steps, as a share of all steps'
_OPTIMISM = 1e6  # BFGS soon mends a curvature that it took for too low, and is slow to mend one that is too high.
_TRIES = 10  # of a line search


def descend(costs: Costs, x: np.ndarray, precision: float) -> Iterator[float]:
    """Yields the cost after each step, until the steps gain nothing.

    A coordinate's unit is the expected distance to the optimum. `precision` is the epsilon of the points' type.
    Differences are one-sided until their error stalls the search, and central from then on.
    """
    n, cost = len(x), float(costs(x[None])[0])
    start, history = x, [cost]
    inverse: np.ndarray | None = None  # of the Hessian
    before: tuple[np.ndarray, np.ndarray] | None = None  # the last point, and its slope
    is_central = False
    while math.isfinite(cost):
        widths = _WIDTH * math.sqrt(precision) * np.maximum(1, abs(x))
        probes = np.diag(widths)
        if is_central:
            ahead, behind = costs(np.concatenate([x + probes, x - probes])).reshape(2, n)
        else:
            ahead, behind = costs(x + probes), np.full(n, cost)
        if not np.isfinite([ahead, behind]).all():
            return
        slope = (ahead - behind) / (widths * (1 + is_central))
        if not 0 < slope @ slope < math.inf:
            return
        if before is not None:
            inverse = _updated(inverse, x - before[0], slope - before[1])
        direction = -slope * math.sqrt(n / (slope @ slope)) if inverse is None else -inverse @ slope
        longest = max(_LONGEST_STEP, _OF_THE_WAY * abs(x - start).max())
        direction /= max(1, math.sqrt(direction @ direction / n) / longest)
        length, cost = _line_search(costs, x, cost, direction, float(slope @ direction))
        before, x = (x, slope), x + length * direction
        history.append(cost)
        yield cost
        if abs(length * direction).max() < 10 * widths.max():
            if is_central or len(history) == 2:
                return
            is_central, before = True, None
        latest = 5 + n // 2
        if len(history) > 2 * latest and history[-latest - 1] - cost < _LEAST_GAIN * (history[0] - cost):
            return


def _updated(inverse: np.ndarray | None, step: np.ndarray, change: np.ndarray) -> np.ndarray | None:
    curvature = float(step @ change)
    if not curvature > 1e-10 * math.sqrt((step @ step) * (change @ change)):
        return inverse
    if inverse is None:
        inverse = np.eye(len(step)) * _OPTIMISM * (step @ step) / curvature
    mapped = inverse @ change
    across = np.outer(step, mapped)
    return inverse + ((1 + change @ mapped / curvature) * np.outer(step, step) - across - across.T) / curvature


def _line_search(costs: Costs, x: np.ndarray, cost: float, direction: np.ndarray, slope: float) -> tuple[float, float]:
    """The best length that parabolas through the start lead to, and its cost. The length is 0 if none is better."""
    best, length = (0.0, cost), 1.0
    for _ in range(_TRIES):
        tried = float(costs((x + length * direction)[None])[0])
        if tried < best[1]:
            best = length, tried
        elif best[0]:
            break
        bend = tried - cost - slope * length
        factor = -slope * length / (2 * bend) if bend > 0 else math.inf
        if best[0] and abs(factor - 1) < 0.5:
            break
        length *= min(max(factor, 0.03), 4)
    return best
