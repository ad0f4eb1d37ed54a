"""A search that evaluates every member, through a ledger."""

from __future__ import annotations

import dataclasses
import logging
import math
from typing import Any

import numpy as np

from es.core.errors import NonFiniteError
from es.core.noise.philox import MAX_SEED
from es.core.population import Population
from es.search.lagrangian import Lagrangian
from es.search.ledger import Ledger
from es.search.logbook import Logbook
from es.search.loop import Course
from es.search.outcome import Evaluator
from es.search.plan import Callback, Plan, Result, as_rows
from es.search.trained import start_of
from es.search.warm import around
from es.strategies.gaussian import GaussianStrategy

_log = logging.getLogger("seedwise")


class Direct(Course):
    def __init__(self, plan: Plan, evaluate: Evaluator, logbook: Logbook | None, callback: Callback | None) -> None:
        super().__init__(plan)
        self._generations_before = self._restarts_before = 0
        if logbook is not None and logbook.inherited:
            self._go_on_from(logbook)
        remembers = not plan.noisy and (plan.variables is not None or plan.method == "lq")
        self.ledger = Ledger(plan, evaluate, logbook, remembers)
        self._logbook, self._callback = logbook, callback
        self._lowest = math.inf  # of the costs in all runs. The start has no say in when they end.
        self._begin_run()

    def _go_on_from(self, logbook: Logbook) -> None:
        """The first run is a warm start. A new seed keeps the restarts from repeating those that were logged."""
        self.plan = plan = dataclasses.replace(self.plan, seed=(self.plan.seed + logbook.inherited) % MAX_SEED)
        self.strategy = around(plan, logbook.inherited_points()).strategy()
        if before := logbook.inherited_generations:
            self._generations_before, self._restarts_before = len(before), before[-1]["restarts"]

    def _begin_run(self) -> None:
        self.lagrangian = Lagrangian(self.plan.space.size)
        self._lowest_of_run = math.inf

    def restart(self, population: int, shrink: float, seed: int) -> None:
        super().restart(population, shrink, seed)
        self._begin_run()

    def begin(self) -> Result | None:
        if self.ledger.inherited is not None:
            return self.result(0, 0)
        if self.plan.variables is not None:  # In the first generation, the start leaves no worker idle.
            self.strategy.inject(self.strategy.mean)
            return None
        self.ledger.measure(as_rows(start_of(self.strategy))[None])
        return self.result(0, 0) if self.ledger.best is not None or self.plan.budget == 1 else None

    def measure(self, rows: np.ndarray) -> np.ndarray:
        """The measures by which a generation is ranked."""
        return self.ledger.measure(rows)

    def step(self) -> list[str]:
        population: Population = self.strategy.ask()
        measures = self.measure(as_rows(population.members(0, range(len(population)))))
        costs = self.lagrangian.costs(measures)
        try:
            self.strategy.tell(population, self.plan.sign * costs)
        except NonFiniteError:
            return ["nonfinite"] * (self.ledger.count < self.ledger.budget)
        self.lagrangian.adapt(measures)
        return self.reasons(costs)

    def reasons(self, costs: np.ndarray) -> list[str]:
        if (reasons := list(self.strategy.stop())) or self.plan.is_constrained:
            return reasons  # Under constraints, the costs of two runs cannot be compared.
        self._lowest_of_run = min(self._lowest_of_run, float(costs.min()))
        self._lowest = min(self._lowest, self._lowest_of_run)
        return ["hopeless"] * self.is_hopeless(self._lowest_of_run - self._lowest)

    def result(self, generations: int, restarts: int) -> Result:
        if self.ledger.best is None:
            raise NonFiniteError(self._why_all_failed())
        standing, self.row = self.ledger.best
        value = self.plan.sign * standing.cost
        point = self.plan.points_of(self.row)
        generations, restarts = self._generations_before + generations, self._restarts_before + restarts
        return Result(point, value, self.ledger.count, generations, restarts, "running", standing.violation == 0)

    def _why_all_failed(self) -> str:
        failure, count = self.ledger.first_failure, self.ledger.count
        assert failure is not None
        which = "the first evaluation" if count == 1 else f"all of the first {count} evaluations"
        if failure.error is None:
            return f"{which} gave NaN or infinity: check the function, and the start"
        return f"{which} failed. The first {failure.error}" + f", and wrote:\n{failure.stderr}" * bool(failure.stderr)

    def report(self, result: Result, reasons: list[str]) -> tuple[bool, str | None]:
        if self._logbook is not None:
            progress = {"evaluations": result.nfev, "restarts": result.restarts, "step_sizes": self._step_sizes()}
            self._logbook.record_generation(progress | {"population": self.strategy.settings()["population"]})
        return self._callback is not None and bool(self._callback(result)), ", ".join(reasons) or None

    def _step_sizes(self) -> dict[str, float]:
        """By variable, as a share of its range. For a vector, its smallest and largest."""
        if not isinstance(self.strategy, GaussianStrategy):
            return {}
        sizes, variables = self.strategy.coordinate_deviations(), self.plan.variables
        if variables is None:
            return {"smallest": float(sizes.min()), "largest": float(sizes.max())}
        names = list(variables.by_name)
        return {names[column]: float(size) for column, size in zip(variables.numeric, sizes, strict=False)}

    def ending(self, result: Result) -> str | None:
        if self.ledger.count >= self.ledger.budget:
            return "max_evaluations"
        return "exhausted" if self.ledger.is_exhausted else None

    def finish(self, result: Result) -> Result:
        if not result.feasible:
            _log.warning(
                "seedwise: no feasible point was found: the result is the one that breaks the constraints least"
            )
            result = dataclasses.replace(result, message="infeasible")
        if self._logbook is not None:
            summary: dict[str, Any] = {"best": self.plan.labels_of(self.row), "value": result.fun}
            summary |= {"standard_error": result.standard_error, "feasible": result.feasible}
            summary |= {"evaluations": result.nfev, "failures": self.ledger.failures, "generations": result.nit}
            self._logbook.record_summary(summary | {"restarts": result.restarts, "stop_reason": result.message})
        return result
