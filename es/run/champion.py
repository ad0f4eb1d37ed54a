"""Following which validation of a run has been the best."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

from es.core.protocols import Transport
from es.data.task import LoadedTask
from es.run import best
from es.run.best import Best
from es.run.places import BEST


class Champion:
    """Every worker has one, and shows it the same metrics."""

    def __init__(self, task: LoadedTask, first_step: int) -> None:
        self.best: Best | None = None
        self.has_a_file = True
        self._task = task
        self._first_step = first_step  # A run that is older than its best model's file has none yet.

    def recall(self, folder: Path, group: Transport) -> None:
        """Go on from what the folder holds. A collective."""
        stored, is_taken = group.value_from_first(lambda: [best.read(folder), best.is_taken(folder)])
        self.best = stored and Best(*stored)
        self.has_a_file = not is_taken
        if is_taken:
            group.notify(f"{folder / BEST} is not a run's, so it stays, and the best model is not saved: move it")

    def is_beaten(self, step: int, validation: dict[str, float]) -> bool:
        """If so, these are now the best."""
        merit = self._merit(validation)
        so_far = self.best and self._merit(self.best.validation)
        if merit is None or (so_far is not None and merit <= so_far):
            return False
        self.best = Best(step, validation)
        return True

    def steps_since(self, step: int) -> int:
        return step - (self._first_step if self.best is None else self.best.step)

    def _merit(self, validation: Mapping[str, float]) -> tuple[float, ...] | None:
        """Higher is better. A hard limit comes first. An accuracy often ties, and then the loss decides."""
        if (main := self._task.main_metric(validation)) is None or math.isnan(validation[main[0]]):
            return None
        name, sign = main
        loss = validation.get("loss", 0.0)
        is_reward = self._task.task.maximize and "loss" in self._task.main_metrics
        return -self._task.breach(validation), sign * validation[name], loss if is_reward else -loss
