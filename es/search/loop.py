"""The loop of every search: generations, restarts and the reasons to end."""

from __future__ import annotations

import dataclasses
import sys
from abc import ABC, abstractmethod
from contextlib import closing
from typing import Any

from tqdm import tqdm

from es.search.plan import Plan, Result
from es.strategies.base import Strategy
from es.strategies.gaussian import GaussianStrategy
from es.strategies.restarts import Restarts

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
