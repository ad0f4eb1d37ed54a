"""The loop of every search: generations, restarts and the reasons to end."""

from __future__ import annotations

import dataclasses
import logging
import math
import struct
import sys
from abc import ABC, abstractmethod
from contextlib import closing
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from es.core.errors import NonFiniteError, check_choice
from es.core.noise.philox import MAX_SEED, Key, Stream
from es.core.objectives import PointFunction
from es.core.population import Population, as_losses
from es.core.protocols import Transport
from es.search.folder import Evaluator, Logbook
from es.search.log import Ledger
from es.search.plan import Callback, Plan, Result, around, as_rows
from es.strategies.base import Best, Strategy
from es.strategies.compact_ga import CompactGA
from es.strategies.gaussian import GaussianStrategy
from es.trainer import Trainer

_MOST_DOUBLINGS = 9
_LARGEST_POPULATION = 2**14  # unless the first run's is larger


class Restarts:
    """IPOP doubles the population each time. BIPOP spends as much again on small runs with a small sigma."""

    def __init__(self, kind: str | None, population: int, seed: int) -> None:
        self.count = 0
        self._bipop = kind is not None and check_choice("restarts", kind, ("ipop", "bipop")) == "bipop"
        self._first = self._large = population
        self._seed = seed
        self._small = False  # the regime of the run under way
        self._began = self._last_large_run = self._large_lead = 0  # in evaluations

    def is_overdue(self, evaluations: int) -> bool:
        """A small run may use half of what the last large one did."""
        return self._small and evaluations - self._began >= self._last_large_run / 2

    def next(self, evaluations: int) -> tuple[int, float, int]:
        """The next run's population, the factor on its sigma, and its seed, given the evaluations so far."""
        used, self._began = evaluations - self._began, evaluations
        if self._small:
            self._large_lead -= used
        elif self.count:  # the very first run belongs to neither regime
            self._large_lead += used
            self._last_large_run = used
        self.count += 1
        seed, *words = map(int, Key(self._seed, Stream.RESTARTS, self.count).words(0, 3))
        self._small = self._bipop and self._large_lead > 0
        if self._small:
            u, v = (word / 2**64 for word in words)
            population = int(self._first * (self._large / (2 * self._first)) ** (u * u))
            return max(self._first, population + population % 2), 10 ** (-2 * v), seed
        if 2 * self._large <= min(self._first << _MOST_DOUBLINGS, _LARGEST_POPULATION):
            self._large *= 2
        return self._large, 1.0, seed


_HOPELESS = 1e-3  # a restart ends when its losses vary by less than this share of its distance from the best


class Course(ABC):
    """How a search evaluates its generations."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.strategy: Strategy[Any] = plan.strategy()

    @abstractmethod
    def begin(self) -> Result | None:
        """The result for the start, if that is evaluated on its own."""

    @abstractmethod
    def step(self) -> list[str]:
        """One generation. Returns the reasons to end this run."""

    @abstractmethod
    def result(self, generations: int, restarts: int) -> Result:
        """So far."""

    @abstractmethod
    def report(self, result: Result, reasons: list[str]) -> tuple[bool, str | None]:
        """Whether the callback asks to stop, and why the run ends if it does. All workers get the same answer."""

    def ending(self, result: Result) -> str | None:
        """Why nothing more can be evaluated."""
        return "max_evaluations" if result.nfev == self.plan.budget else None

    def restart(self, population: int, shrink: float, seed: int) -> None:
        self.strategy = strategy = self.plan.strategy(population=population, seed=seed)
        if shrink != 1 and hasattr(strategy, "sigma"):
            strategy.sigma *= shrink

    def finish(self, result: Result) -> Result:
        return result

    def is_hopeless(self, behind: float) -> bool:
        """Whether this run has settled in a basin that is worse than an earlier run's, so that polishing is wasted."""
        if not (behind and isinstance(self.strategy, GaussianStrategy)):
            return False
        return self.strategy.history.spread() < _HOPELESS * behind


def search(course: Course, progress: bool) -> Result:
    plan = course.plan
    schedule = Restarts(plan.restarts, course.strategy.settings()["population"], plan.seed)
    result, message = course.begin(), None
    if result is not None:
        message = "target" if plan.is_reached(result) else course.ending(result)
    generations = 0
    total = plan.budget if plan.budget < sys.maxsize else None
    with closing(tqdm(total=total, unit=" evaluations", disable=not progress)) as bar:
        while message is None:
            reasons = course.step()
            generations += 1
            result = course.result(generations, schedule.count)
            if progress:
                bar.set_postfix_str(f"best {result.fun:.6g}" + ", infeasible" * (not result.feasible), refresh=False)
                bar.update(result.nfev - bar.n)

            wish, stopped = course.report(result, reasons)
            if plan.is_reached(result):
                message = "target"
            elif wish:
                message = "callback"
            elif stopped and plan.restarts is None:
                message = stopped
            else:
                message = course.ending(result)
            searched = result.nfev - 1
            if message is None and (stopped or schedule.is_overdue(searched)):
                course.restart(*schedule.next(searched))
        assert result is not None
        result = course.finish(dataclasses.replace(result, message=message))
        bar.update(result.nfev - bar.n)
    return result


_DAMPING = 5  # of the multipliers
_FAR = 0.6  # deviations of a constraint, between the best member and its boundary
_WEAK = 5


def _are_all_lost(limits: np.ndarray) -> bool:
    """Whether all break the constraints alike. Their costs would only draw the search to an infeasible optimum."""
    return bool((limits == limits[0]).all() and (limits[0] > 0).any())


class Lagrangian:
    """Turns measures into costs. Without constraints, the costs stay as they are."""

    def __init__(self, dimension: int) -> None:
        self._dimension = dimension
        self._multipliers = self._penalties = np.zeros(0)

    def costs(self, measures: np.ndarray) -> np.ndarray:
        costs = measures[:, 0].copy()
        if measures.shape[1] > 1 and (usable := np.isfinite(costs)).any():
            if not len(self._penalties):
                if _are_all_lost(measures[usable, 1:]):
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


def start_of(strategy: Strategy[Any]) -> torch.Tensor:
    """A search among a CompactGA's levels must not return a point between them."""
    point = strategy.space.flat()
    if not isinstance(strategy, CompactGA):
        return point
    settings = strategy.settings()
    limit = settings["limit"] or float(point.abs().max()) or 1.0
    top = 2 ** settings["bits"] - 1
    level = ((point / limit + 1) / 2 * top).round().clamp(0, top)
    return (2 * level - top) / top * limit


class Trained(Course):
    def __init__(
        self, plan: Plan, function: PointFunction, group: Transport, chunk_size: int | None, callback: Callback | None
    ) -> None:
        super().__init__(plan)
        self._function, self._group, self._chunk_size, self._callback = function, group, chunk_size, callback
        self._trainer = Trainer(self.strategy, function, comm=group, chunk_size=chunk_size)
        self.plan = dataclasses.replace(plan, subject=self.strategy.mean)  # rank 0's, if the ranks' starts differed
        self._found: Best | None = None  # The search's own best. The start has no say in when it restarts.
        self._evaluations = 1

    def begin(self) -> Result:
        """Rank 0 measures the start for all."""
        point, export = start_of(self.strategy), self.strategy.space.export
        measured = self._group.from_first(lambda: as_losses(self._function(export(point[None].clone())), 1).tobytes())
        self._first = Best(export(point), struct.unpack("d", measured)[0])
        if self.plan.budget == 1 and not math.isfinite(self._first.value):
            raise NonFiniteError("the value at the start is NaN or infinite, and max_evaluations allows no other")
        return self.result(0, 0)

    def step(self) -> list[str]:
        strategy, sign = self.strategy, self.plan.sign
        self._function.allowed = min(strategy.settings()["population"], self.plan.budget - self._evaluations)
        self._evaluations += self._function.allowed
        try:
            self._trainer.step()
        except NonFiniteError:
            if self._found is None and not math.isfinite(self._first.value):
                raise
            return ["nonfinite"]
        best = strategy.best
        if self._found is None or sign * best.value < sign * self._found.value:
            self._found = best
        behind = abs(best.value - self._found.value)
        return list(strategy.stop()) or ["hopeless"] * self.is_hopeless(behind)

    def result(self, generations: int, restarts: int) -> Result:
        best, sign = self._found or self._first, self.plan.sign
        if math.isfinite(self._first.value) and sign * self._first.value < sign * best.value:
            best = self._first
        return Result(best.x, best.value, self._evaluations, generations, restarts, "running")

    def report(self, result: Result, reasons: list[str]) -> tuple[bool, str | None]:
        wish = self._callback is not None and bool(self._callback(result))
        # On unlike hardware a stop reason could hold on one rank only. Rank 0 speaks for the strategy.
        words = self._group.gather(bytes([wish, bool(reasons)]))
        return any(words[0::2]), ", ".join(reasons or ["stopped"]) if words[1] else None

    def restart(self, population: int, shrink: float, seed: int) -> None:
        super().restart(population, shrink, seed)
        self._trainer = Trainer(self.strategy, self._function, comm=self._group, chunk_size=self._chunk_size)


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
