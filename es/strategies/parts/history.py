"""Reasons to stop that follow from the losses alone (Hansen 2016, appendix B.3)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

_FLAT_GENERATIONS = 10
_LONGEST_WINDOW = 1000
_KEPT = 20_000


class History:
    """Each generation's best and median cost."""

    def __init__(self, dimension: int, population: int, tolfun: float) -> None:
        self._tolfun = tolfun
        self._window = min(10 + math.ceil(30 * dimension / population), _LONGEST_WINDOW)
        self._patience = 120 + math.ceil(100 * dimension**1.5 / population)
        self._best: list[float] = []
        self._median: list[float] = []
        self._range, self._flat = math.inf, 0

    def add(self, costs: np.ndarray) -> float:
        """Returns the range of the costs."""
        ordered = sorted(costs.tolist())
        self._best.append(ordered[0])
        self._median.append(ordered[len(ordered) // 2])
        del self._best[:-_KEPT], self._median[:-_KEPT]
        self._range = ordered[-1] - ordered[0]
        self._flat = self._flat + 1 if self._range == 0 else 0
        return self._range

    def spread(self) -> float:
        """How far the costs of this generation and the best of the last ten lie apart."""
        recent = self._best[-10:]
        return max(self._range, max(recent) - min(recent)) if len(recent) == 10 else math.inf

    def reasons(self) -> dict[str, float]:
        reasons: dict[str, float] = {}
        window = self._best[-self._window :]
        spread = min(self.spread(), max(window) - min(window) if len(window) == self._window else math.inf)
        if spread < self._tolfun:
            reasons["tolfun"] = spread
        if self._flat >= _FLAT_GENERATIONS:
            reasons["flat"] = self._flat
        length = max(self._patience, len(self._best) // 5)
        if len(self._best) >= length and len(self._best) % 5 == 0:
            part = length * 3 // 10
            if all(np.median(h[-part:]) >= np.median(h[-length : part - length]) for h in (self._best, self._median)):
                reasons["stagnation"] = length
        return reasons

    def state_dict(self) -> dict[str, Any]:
        return {"best": list(self._best), "median": list(self._median), "range": self._range, "flat": self._flat}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._median = list(state["best"]), list(state["median"])
        self._range, self._flat = state["range"], state["flat"]
