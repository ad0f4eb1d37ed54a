"""Reasons to stop that follow from the losses alone (Hansen 2016, appendix B.3)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

FLAT_GENERATIONS = 10
_LONGEST_WINDOW = 1000
_KEPT = 20_000
_ROUNDING = 2e-15  # of a cost, as a share of it
_SETTLED = 1e-12  # of the first range


class History:
    """Each generation's best and median cost. Without a `tolfun`, no reason depends on the costs' units."""

    def __init__(self, dimension: int, population: int, tolfun: float | None) -> None:
        self._tolfun = tolfun
        self._window = min(10 + math.ceil(30 * dimension / population), _LONGEST_WINDOW)
        self._patience = 120 + math.ceil(100 * dimension**1.5 / population)
        self._best: list[float] = []
        self._median: list[float] = []
        self._range, self._flat = math.inf, 0
        self.first_range = 0.0  # of finite costs, in the first generation where it was more than rounding

    def add(self, costs: np.ndarray) -> float:
        """Returns the range of the costs."""
        ordered = sorted(costs.tolist())
        self._best.append(ordered[0])
        self._median.append(ordered[len(ordered) // 2])
        del self._best[:-_KEPT], self._median[:-_KEPT]
        self._range = ordered[-1] - ordered[0]
        if not self.first_range:
            finite_range = float(np.ptp(costs[np.isfinite(costs)]))
            self.first_range = finite_range if finite_range > self._rounding() else 0.0
        self._flat = self._flat + 1 if self._range == 0 else 0
        return self._range

    def spread(self) -> float:
        """How far the costs of this generation and the best of the last ten lie apart."""
        recent = self._best[-10:]
        return max(self._range, max(recent) - min(recent)) if len(recent) == 10 else math.inf

    def _rounding(self) -> float:
        return _ROUNDING * abs(self._best[-1]) if self._best else 0.0

    def _has_settled(self, spread: float, is_narrow: bool) -> bool:
        """The first range may be huge, as on an exponential, so it is a measure only once the search is narrow."""
        if self._tolfun is not None:
            return spread < self._tolfun
        return spread <= self._rounding() or (is_narrow and spread < _SETTLED * self.first_range)

    def reasons(self, is_narrow: bool) -> dict[str, float]:
        reasons: dict[str, float] = {}
        window = self._best[-self._window :]
        spread = min(self.spread(), max(window) - min(window) if len(window) == self._window else math.inf)
        if self._has_settled(spread, is_narrow):
            reasons["tolfun"] = spread
        if self._flat >= FLAT_GENERATIONS:
            reasons["flat"] = self._flat
        length = max(self._patience, len(self._best) // 5)
        if len(self._best) >= length and len(self._best) % 5 == 0:
            part = length * 3 // 10
            if all(np.median(h[-part:]) >= np.median(h[-length : part - length]) for h in (self._best, self._median)):
                reasons["stagnation"] = length
        return reasons

    def state_dict(self) -> dict[str, Any]:
        lists = {"best": list(self._best), "median": list(self._median)}
        return lists | {"range": self._range, "flat": self._flat, "first range": self.first_range}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._median = list(state["best"]), list(state["median"])
        self._range, self._flat = state["range"], state["flat"]
        self.first_range = state["first range"]
