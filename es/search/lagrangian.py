"""The treatment of constraints in a search of one objective."""

from __future__ import annotations

import math

import numpy as np

_DAMPING = 5  # of the multipliers
_FAR = 0.6  # deviations of a constraint, between the best member and its boundary
_WEAK = 5


class Lagrangian:
    """Turns measures [members, 1 + constraints] into costs [members]. Without constraints it changes nothing.

    It is an adaptive augmented Lagrangian, after Atamna, Auger and Hansen 2016, and Dufossé and Hansen 2021. Their
    penalties adapt to how the mean moves. Ours compare the best member with its generation, so they need no
    evaluation of the mean and do not depend on any units. The constants were chosen on bbob-constrained.
    """

    def __init__(self, dimension: int) -> None:
        self._dimension = dimension
        self._multipliers = self._penalties = np.zeros(0)

    def costs(self, measures: np.ndarray) -> np.ndarray:
        costs = measures[:, 0].copy()
        if measures.shape[1] > 1 and (usable := np.isfinite(costs)).any():
            if not len(self._penalties):
                limits = measures[usable, 1:]
                if (limits == limits[0]).all() and (limits[0] > 0).any():
                    # All break the constraints alike. Their costs would only draw the search to an infeasible optimum.
                    return np.where(usable, 0.0, costs)
                self._begin(measures[usable])
            limits = np.maximum(measures[usable, 1:], -self._multipliers / self._penalties)
            costs[usable] += limits @ self._multipliers + limits**2 @ self._penalties / 2
        return costs

    def _begin(self, measures: np.ndarray) -> None:
        """At first, a typical violation costs as much as the members' costs differ."""
        spreads = np.subtract(*np.quantile(measures, [0.9, 0.1], axis=0))
        spreads = np.where(spreads > 0, spreads, 1.0)
        self._multipliers = np.zeros(len(spreads) - 1)
        self._penalties = spreads[0] / spreads[1:] ** 2

    def adapt(self, measures: np.ndarray) -> None:
        """A penalty grows while the best member is far from its boundary, or while it hardly affects the ranking."""
        if not len(self._penalties):
            return
        measures = measures[np.isfinite(measures[:, 0])]
        costs = self.costs(measures)
        limits, spreads = measures[costs.argmin(), 1:], measures[:, 1:].std(0)
        is_active = limits * self._penalties > -self._multipliers
        is_far = abs(limits) > _FAR * spreads
        is_weak = self._penalties * spreads**2 < _WEAK * costs.std() / self._dimension
        direction = is_active * np.where(is_far | is_weak, 1, -1)
        self._penalties = (self._penalties * 2 ** (direction / (2 * math.sqrt(self._dimension)))).clip(1e-100, 1e100)
        self._multipliers = (self._multipliers + self._penalties * limits / _DAMPING).clip(min=0)
