"""A search of a noisy function.

A few members of each generation are evaluated twice, as in Hansen et al. 2009, to see how much of the ranking is
noise. With some noise the population grows, and with much, sigma is kept from shrinking.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections import deque
from typing import NamedTuple

import numpy as np

from es.core.errors import InputError, NonFiniteError
from es.search.log import Standing, standing_of
from es.search.loop import Direct
from es.search.plan import Result, as_rows
from es.strategies.cmaes import CMAES

_FEWEST_REPEATS, _MOST_REPEATS = 5, 100  # for the estimate at the end
_SOME_NOISE, _MUCH_NOISE = 0.3, 0.6  # where 1 is a random ranking
_MEMORY = 5  # repeated members, over which the level of noise is averaged
_GROWTH = 0.3
_FEWEST_GENERATIONS = 40  # The population stays under a run's evaluations so far, divided by this.
_LARGEST_POPULATION = 2**12
_AVERAGED = 0.3  # the last share of a run, whose means are averaged
_FALLBACKS = 200


class Recommendation(NamedTuple):
    standing: Standing  # of a typical member around it, which no lucky draw can flatter
    row: np.ndarray
    fallbacks: deque[np.ndarray]  # the run's latest feasible members


class Noisy(Direct):
    strategy: CMAES
    _earlier: Recommendation | None = None  # the best of the runs that have ended
    _present: Recommendation | None = None

    def begin(self) -> Result | None:
        budget = self.plan.budget
        if budget < 2 * _FEWEST_REPEATS:
            raise InputError(f"a noisy function needs at least {2 * _FEWEST_REPEATS} evaluations, not {budget}")
        self._reserved = min(max(budget // 20, _FEWEST_REPEATS), _MOST_REPEATS)
        self.ledger.budget -= self._reserved
        if self.ledger.inherited is None:
            self.strategy.inject(self.strategy.mean)
            return None
        result = self.result(0, 0)
        self.row = self.ledger.inherited[0][-1]  # It stays if the budget is spent: the estimate was of this point.
        return result

    def _begin_run(self) -> None:
        super()._begin_run()
        self._earlier, self._present = self._recommendation(), None
        self._noise = 0.0
        self._size = self._first_size = float(self.strategy.settings()["population"])
        self._began = self.ledger.count
        self._means: deque[tuple[int, np.ndarray]] = deque()
        self._feasible: deque[np.ndarray] = deque(maxlen=_FALLBACKS)

    def _recommendation(self) -> Recommendation | None:
        return min(filter(None, [self._present, self._earlier]), key=lambda one: one.standing, default=None)

    def measure(self, rows: np.ndarray) -> np.ndarray:
        size, twice = len(rows), max(1, len(rows) // 10)
        both = self.ledger.measure(np.concatenate([rows, rows[-twice:]]))
        costs = self.lagrangian.costs(both)
        ranked, pairs = np.sort(costs[:size]), costs[-2 * twice :].reshape(2, twice)
        passed = ranked.searchsorted(pairs.max(0)) - ranked.searchsorted(pairs.min(0), "right")
        level = 3 * passed.clip(min=0).mean() / (size - 1)  # Two draws of pure noise lie a third of the ranks apart.
        self._noise += twice / (twice + _MEMORY) * (level - self._noise)
        self._measures = measures = both[:size]
        self._feasible.extend(rows[_is_feasible(measures)])
        return measures

    def reasons(self, costs: np.ndarray) -> list[str]:
        strategy, spent = self.strategy, self.ledger.count - self._began
        is_whole = self.ledger.count < self.ledger.budget
        if is_whole or self._recommendation() is None:
            self._recommend(spent)
        if self._noise > _MUCH_NOISE:
            strategy.sigma *= math.exp((self._noise - _MUCH_NOISE) / math.sqrt(strategy.search_domain.dimension))
        wanted = self._size * math.exp(_GROWTH * (self._noise - _SOME_NOISE))
        self._size = max(min(wanted, spent / _FEWEST_GENERATIONS, _LARGEST_POPULATION), self._first_size)
        strategy.resize(round(self._size))
        return [reason for reason in strategy.stop() if reason != "stagnation" or self._noise < _SOME_NOISE]

    def _recommend(self, spent: int) -> None:
        """The mean. While there is noise, its real numbers are averaged over the latest generations."""
        row, variables = as_rows(self.strategy.space.flat()), self.plan.variables
        real = slice(None) if variables is None else variables.numeric[~variables.is_integer]
        if self._noise < _SOME_NOISE:
            self._means.clear()
        self._means.append((spent, row[real].copy()))
        while self._means[0][0] < (1 - _AVERAGED) * spent:
            self._means.popleft()
        means = np.array([mean for _, mean in self._means])
        row[real] = means.mean(0).clip(means.min(0), means.max(0))  # Rounding must not cross a bound.
        usable = self._measures[np.isfinite(self._measures[:, 0])]
        violation = 0.0 if self._feasible else min(standing_of(one).violation for one in usable)
        self._present = Recommendation(Standing(violation, float(np.median(usable[:, 0]))), row, self._feasible)

    def result(self, generations: int, restarts: int) -> Result:
        """Until the end, its value is the median of the last generation."""
        result = super().result(generations, restarts)
        if (found := self._recommendation()) is None:
            return result
        self.row = found.row
        return dataclasses.replace(result, x=self.plan.points_of(found.row), fun=self.plan.sign * found.standing.cost)

    def finish(self, result: Result) -> Result:
        """The value is measured afresh, by evaluations that had no say in the choice of the point."""
        ledger = self.ledger
        measures = self._inherited_estimate()
        ledger.budget = min(ledger.count + self._reserved, self.plan.budget)
        if not len(measures):
            measures = ledger.measure(self.row[None])
            if not _is_feasible(measures)[0]:
                self.row, measures = self._fallback(), measures[:0]
        measures = np.concatenate([measures, ledger.measure(np.tile(self.row, (ledger.budget - ledger.count, 1)))])
        measures = measures[np.isfinite(measures[:, 0])]
        if len(measures) < 2:
            raise NonFiniteError("the function fails at the recommended point so often that its value is not known")
        mean = standing_of(measures.mean(0))
        estimated = dataclasses.replace(
            result,
            x=self.plan.points_of(self.row),
            fun=self.plan.sign * mean.cost,
            nfev=ledger.count,
            feasible=mean.violation == 0,
            standard_error=statistics.stdev(measures[:, 0].tolist()) / math.sqrt(len(measures)),
        )
        return super().finish(estimated)

    def _inherited_estimate(self) -> np.ndarray:
        """The measures of the recommended point, if the search that was inherited had come so far."""
        ledger = self.ledger
        if ledger.inherited is None or ledger.count <= ledger.budget:
            return np.zeros(0)
        rows, measures = (part[ledger.budget - ledger.count :] for part in ledger.inherited)
        return measures[(rows == self.row).all(1)]

    def _fallback(self) -> np.ndarray:
        """For a mean that fails or is infeasible: the nearest member that did not."""
        found = self._recommendation()
        if found is None or not found.fallbacks:
            assert self.ledger.best is not None
            return self.ledger.best[1]
        rows = np.array(found.fallbacks)
        squares = np.square(rows - found.row)
        return rows[(squares / (squares.mean(0) + 1e-300)).sum(1).argmin()]


def _is_feasible(measures: np.ndarray) -> np.ndarray:
    return np.isfinite(measures[:, 0]) & (measures[:, 1:] <= 0).all(1)
