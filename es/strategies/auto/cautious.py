"""The rule for `OpenES` on a pretrained language model, which has far more weights than a run tries directions."""

from __future__ import annotations

import math

from es.strategies.auto.response import Chosen, Response, Search, rounded
from es.strategies.auto.trials import Trials

_MEMBERS = 16  # in one measurement

# As shares of the weights' root mean square:
_FIRST_SIGMA = 0.02
_LARGEST_SIGMA = 0.32
_LARGEST_STEP = 0.03

_MEASUREMENTS = 4
_FACTOR = 4.0  # the most that sigma changes by between two of them
_BEND = 0.5  # the bend that is aimed at, as a share of the slope
_CAUTION = 0.125  # of the step that is best for the measured batch: other batches share only part of its gradient


def choose(trials: Trials, sigma: float | None, search: Search) -> Chosen:
    """A `sigma` that is given stays.

    On a quadratic loss, the best step along the mean of n directions is n / trace(Hessian) times the estimated
    gradient. A pair's bend is sigma^2 trace(Hessian) / 2, so the measurement gives that step.
    """
    scale = trials.scale
    found = _search(trials) if sigma is None else trials.response(sigma, _MEMBERS)
    pairs = search.population / 2
    slope_by_bend = 1.0 if found.is_tied else found.slope / max(found.bend, found.slope * 1e-6)
    step = _CAUTION * math.sqrt(pairs) * found.sigma * slope_by_bend / 2  # the root mean square of a weight's move
    reason = (
        f"the weights' scale is {scale:.2g}; at that sigma the loss has a slope of {found.slope:.2g} and a bend of "
        f"{found.bend:.2g}, and {found.ties:.0%} of pairs tie"
    )
    return Chosen(found.sigma, found.rate(min(step, _LARGEST_STEP * scale), search), reason)


def _search(trials: Trials) -> Response:
    """A sigma that is large enough to break ties, and otherwise no larger than keeps the slope above the bend."""
    largest = rounded(_LARGEST_SIGMA * trials.scale)
    found = trials.response(rounded(_FIRST_SIGMA * trials.scale), _MEMBERS)
    for _ in range(_MEASUREMENTS - 1):
        factor = _FACTOR if found.is_tied or not found.bend else _BEND * found.slope / found.bend
        sigma = min(rounded(found.sigma * min(max(factor, 1 / _FACTOR), _FACTOR)), largest)
        if 0.5 <= sigma / found.sigma <= 2 and (not found.is_tied or sigma == found.sigma):
            break
        other = trials.response(sigma, _MEMBERS)
        if other.is_tied and not found.is_tied:
            break
        found = other
    return found
