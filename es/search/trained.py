"""A plain search of a vector, whose generations a `Trainer` shares out."""

from __future__ import annotations

import dataclasses
import math
import struct
from typing import Any

import torch

from es.core.errors import NonFiniteError
from es.core.objectives import PointFunction
from es.core.population import as_losses
from es.core.protocols import Transport
from es.search.loop import Course
from es.search.plan import Callback, Plan, Result
from es.strategies.base import Best, Strategy
from es.strategies.compact_ga import CompactGA
from es.trainer import Trainer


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
