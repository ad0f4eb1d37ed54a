"""What the rules measure, and what they give."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

_SPREAD = {"zscore": 1.0, "signs": 1.0, "ranks": 12**-0.5}  # of the shaped losses


class Chosen(NamedTuple):
    sigma: float
    lr: float
    reason: str


class Search(NamedTuple):
    """The settings of `OpenES` that bear on its rate."""

    population: int
    shaping: str
    optimizer: str


class Response(NamedTuple):
    """What perturbations of one size do to the loss, over mirrored pairs."""

    sigma: float
    slope: float  # the root mean square of half a pair's difference, which grows as sigma
    bend: float  # that of a pair's mean, less the loss of the unperturbed weights, which grows as sigma squared
    harm: float  # the median of the latter
    usual_slope: float  # the median size of the former. A deep model's slopes have a heavy tail.
    ties: float  # the share of pairs that tell nothing

    @classmethod
    def of(cls, sigma: float, costs: np.ndarray, unperturbed: float) -> Response:
        pairs = costs.astype(np.float64).reshape(-1, 2)
        if not np.isfinite(pairs).all():
            return cls(sigma, 1.0, math.inf, math.inf, 1.0, 0.0)
        halves = (pairs[:, 0] - pairs[:, 1]) / 2
        bends = pairs.mean(1) - unperturbed
        slope, bend = (math.sqrt(np.mean(values**2)) for values in (halves, bends))
        harm, usual_slope = (float(np.median(values)) for values in (bends, np.abs(halves)))
        return cls(sigma, slope, bend, harm, usual_slope, float(np.mean(halves == 0)))

    @property
    def is_tied(self) -> bool:
        return self.ties > 0.5

    def rate(self, step: float, search: Search) -> float:
        """The rate that moves a weight by about `step`, at this sigma."""
        if search.optimizer == "sgd":
            step *= self.sigma * math.sqrt(search.population / 2) / _SPREAD.get(search.shaping, self.slope or 1.0)
        return rounded(step)


def rounded(value: float) -> float:
    return float(f"{value:.2g}")
