"""A search of a noisy function.

A few members of each generation are evaluated twice, as in Hansen et al. 2009, to see how much of the ranking is
noise. With some noise the population grows, and with much, sigma is kept from shrinking.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from typing import Any

import numpy as np

from es.core.errors import NonFiniteError
from es.core.front import violations
from es.core.population import as_rows
from es.search.folder import Outcome
from es.search.loop import SearchLoop
from es.search.plan import Standing
from es.strategies.base import Strategy
from es.strategies.cmaes import CMAES

_SOME_NOISE, _MUCH_NOISE = 0.3, 0.6  # where 1 is a random ranking
_MEMORY = 5  # repeated members, over which the level of noise is averaged
_GROWTH = 0.3
_FEWEST_GENERATIONS = 40  # The population stays under a run's evaluations so far, divided by this.
_LARGEST_POPULATION = 2**12
_AVERAGED = 0.3  # the last share of a run, whose means are averaged
_FALLBACKS = 200

# The violation and the cost of a typical member around a point, which no lucky draw can flatter. Then the point's row,
# and the rows of the run's latest feasible members.
Recommendation = tuple[float, float, np.ndarray, np.ndarray]


class NoisySearch(SearchLoop):
    """It recommends the mean of its best run, and keeps the end of the budget to measure that point."""

    _STATE = (*SearchLoop._STATE, "noise", "size", "began", "means", "feasible", "present", "earlier")
    _strategy: CMAES
    _present: Recommendation | None = None
    _earlier: Recommendation | None = None  # the best of the runs that have ended

    def _begin_run(self, strategy: Strategy[Any]) -> None:
        super()._begin_run(strategy)
        self._earlier, self._present = self._recommendation(), None
        self._noise = 0.0
        self._size = float(self._population)
        self._began = self._log.count
        self._means = np.zeros((0, 1 + self._plan.space.size))  # the run's evaluations so far, and then its mean
        self._feasible = np.zeros((0, self._plan.space.size))

    def _load_parts(self, parts: dict[str, Any]) -> None:
        super()._load_parts(parts)
        self._strategy.resize(round(self._size))

    def _recommendation(self) -> Recommendation | None:
        return min(filter(None, [self._present, self._earlier]), key=lambda one: one[:2], default=None)

    def _measure(self, rows: Any) -> np.ndarray:
        size, twice = len(rows), max(1, len(rows) // 10)
        both = self._log.measure(np.concatenate([rows, rows[-twice:]]))
        costs = self._lagrangian.costs(both)
        ranked, pairs = np.sort(costs[:size]), costs[-2 * twice :].reshape(2, twice)
        passed = ranked.searchsorted(pairs.max(0)) - ranked.searchsorted(pairs.min(0), "right")
        level = 3 * passed.clip(min=0).mean() / (size - 1)  # Two draws of pure noise lie a third of the ranks apart.
        self._noise += twice / (twice + _MEMORY) * (level - self._noise)
        self._measures = measures = both[:size]
        self._feasible = np.concatenate([self._feasible, rows[_is_feasible(measures)]])[-_FALLBACKS:]
        return measures

    def _reasons_to_stop(self, costs: np.ndarray) -> list[str]:
        strategy, spent = self._strategy, self._log.count - self._began
        is_whole = self._log.count < self._log.budget
        if is_whole or self._recommendation() is None:
            self._recommend(spent)
        if self._noise > _MUCH_NOISE:
            strategy.sigma *= math.exp((self._noise - _MUCH_NOISE) / math.sqrt(strategy.search_domain.dimension))
        wanted = self._size * math.exp(_GROWTH * (self._noise - _SOME_NOISE))
        self._size = max(min(wanted, spent / _FEWEST_GENERATIONS, _LARGEST_POPULATION), self._population)
        strategy.resize(round(self._size))
        return [reason for reason in strategy.stop() if reason != "stagnation" or self._noise < _SOME_NOISE]

    def _recommend(self, spent: int) -> None:
        """The mean. While there is noise, its real numbers are averaged over the latest generations."""
        row, variables = as_rows(self._strategy.space.flat()), self._plan.variables
        real = slice(None) if variables is None else variables.numeric[~variables.is_integer]
        since = (1 - _AVERAGED) * spent if self._noise >= _SOME_NOISE else math.inf
        self._means = np.concatenate([self._means[self._means[:, 0] >= since], [np.append(spent, row)]])
        means = self._means[:, 1:][:, real]
        row[real] = means.mean(0).clip(means.min(0), means.max(0))  # Rounding must not cross a bound.
        usable = self._measures[np.isfinite(self._measures[:, 0])]
        violation = 0.0 if len(self._feasible) else float(violations(usable).min())
        self._present = violation, float(np.median(usable[:, 0])), row, self._feasible

    def _standing(self, is_read: bool) -> Standing:
        """Until the end, its value is the median of the last generation."""
        standing = super()._standing(is_read)
        if (found := self._recommendation()) is None:
            return standing
        _, cost, row, _ = found
        return dataclasses.replace(standing, row=row, value=self._plan.sign * cost)

    def _final_standing(self) -> Standing:
        """The value is measured afresh, by evaluations that had no say in the choice of the point."""
        log, plan, standing = self._log, self._plan, self._standing(True)
        begun = log.resumed[log.budget :]  # an estimate that the folder already holds, or a part of one
        log.budget = min(log.count + plan.reserved, plan.budget)
        if begun:
            log.spend_pending()
            row = plan.row_of(begun[-1]["x"])
            measures = log.stacked([Outcome.of_line(line).numbers[0] for line in begun if line["x"] == begun[-1]["x"]])
            measures[:, 0] *= plan.sign
        else:
            row = log.agreed(standing.row)
            measures = log.measure(row[None])
        if len(measures) == 1 and not _is_feasible(measures)[0]:
            row, measures = log.agreed(self._fallback()), measures[:0]
        if log.count < log.budget:
            measures = np.concatenate([measures, log.measure(np.tile(row, (log.budget - log.count, 1)))])
        log.spend_pending()
        measures = measures[np.isfinite(measures).all(1)]
        if len(measures) < 2:
            raise NonFiniteError("the function fails at the recommended point so often that its value is not known")
        mean = measures.mean(0)
        return dataclasses.replace(
            standing,
            row=row,
            value=plan.sign * float(mean[0]),
            nfev=log.count,
            feasible=bool(violations(mean) == 0),
            standard_error=statistics.stdev(measures[:, 0].tolist()) / math.sqrt(len(measures)),
        )

    def _fallback(self) -> np.ndarray:
        """For a mean that fails or is infeasible: the nearest member that did not."""
        found = self._recommendation()
        if found is None or not len(found[3]):
            assert self._log.best is not None
            return self._log.best[2]
        _, _, mean, rows = found
        squares = np.square(rows - mean)
        return rows[(squares / (squares.mean(0) + 1e-300)).sum(1).argmin()]


def _is_feasible(measures: np.ndarray) -> np.ndarray:
    return np.isfinite(measures[:, 0]) & (measures[:, 1:] <= 0).all(1)
