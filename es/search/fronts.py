"""A search for the Pareto front of several objectives."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from es.core.errors import NonFiniteError
from es.core.front import balanced, violations
from es.search.folder import Outcome, StoredSearch
from es.search.loop import SearchLoop
from es.search.plan import Standing
from es.strategies.mocmaes import MOCMAES

_TOLD_TOGETHER = 64  # lines of a log


class FrontSearch(SearchLoop):
    """Its strategy keeps what it has found and treats constraints itself, so there are no restarts and no penalties."""

    _strategy: MOCMAES

    def _learn(self, tell: Callable[..., None], measures: np.ndarray) -> list[str]:
        costs, limits = np.hsplit(measures, [self._plan.objectives])
        with contextlib.suppress(NonFiniteError):  # Nothing has succeeded yet, which the log will say.
            tell(costs * self._plan.signs, limits)
        return []

    def _standing(self, is_read: bool) -> Standing:
        """Its point is the most balanced one. A long front is not worked out for a generation that nobody reads."""
        standing, plan = super()._standing(is_read), self._plan
        if not is_read:
            return standing
        rows, measures = self._log.front.arrays()
        costs = measures[:, : plan.objectives]
        front = list(zip(rows.tolist(), (costs * plan.signs).tolist(), strict=True))
        row, values = front[balanced(costs)]
        is_feasible = not violations(measures[0], plan.objectives)
        return dataclasses.replace(standing, row=row, value=values, feasible=is_feasible, front=front)

    def _go_on_from_log(self, stored: StoredSearch) -> None:
        """The strategy is told all that is logged."""
        self._begin_run(self._plan.strategy(seed=self._spend_log(stored)))
        lines: Any = stored.ranked()[::-1]
        for first in range(0, len(lines) if self._log.count < self._log.budget else 0, _TOLD_TOGETHER):
            some = lines[first : first + _TOLD_TOGETHER]
            rows = np.array([self._plan.row_of(line["x"]) for line in some])
            numbers = np.concatenate([Outcome.of_line(line).numbers for line in some])
            self._strategy.tell_late(rows, *np.hsplit(numbers, [self._plan.objectives]))
