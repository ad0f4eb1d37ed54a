"""The best checkpoint: which validation of a run has been the best, and the file of its weights."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from es.core.files import replacing
from es.data.task import LoadedTask
from es.run.changes import undone
from es.run.kinds import Kind
from es.run.manifest import AUDIT, BEST
from es.run.weights import Best, load_weights, read_best, result_of, write_weights

if TYPE_CHECKING:
    from es.run.loop import Run


def merit(kind: Kind, validation: Mapping[str, float], maximize: bool) -> tuple[float, ...] | None:
    """Higher is better. A hard limit comes first. An accuracy often ties, and then the loss decides."""
    if (main := kind.main_metric(validation, maximize)) is None or math.isnan(validation[main[0]]):
        return None
    name, sign = main
    loss = validation.get("loss", 0.0)
    is_reward = maximize and "loss" in kind.main_metrics
    return -kind.breach(validation), sign * validation[name], loss if is_reward else -loss


class BestCheckpoint:
    """Every worker has one, and makes the same calls with the same metrics."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._first_step = run.totals.steps  # A run that is older than its best model's file has none yet.
        path = run.writer.path
        stored, is_taken = run.writer.on_first(lambda: [read_best(path), os.path.lexists(path / BEST)])
        self.best: Best | None = stored and Best(*stored)
        self._has_a_file = self.best is not None or not is_taken
        if not self._has_a_file:
            run.transport.notify(f"{path / BEST} is not a run's, so it stays, and the best model is not saved: move it")

    def steps_since(self) -> int:
        return self._run.totals.steps - (self._first_step if self.best is None else self.best.step)

    def offer(self, validation: dict[str, float]) -> None:
        """Keep the present model if these are the best metrics so far."""
        if self._is_beaten(self._run.totals.steps, validation):
            self._write()

    def _is_beaten(self, step: int, validation: dict[str, float]) -> bool:
        """If so, these are now the best."""
        kind, maximize = self._run.kind, self._run.task.task.maximize
        offered = merit(kind, validation, maximize)
        so_far = self.best and merit(kind, self.best.validation, maximize)
        if offered is None or (so_far is not None and offered <= so_far):
            return False
        self.best = Best(step, validation)
        return True

    def _write(self) -> None:
        if self._has_a_file:
            self._run.with_model(self._write_file)

    def _write_file(self, task: LoadedTask) -> None:
        assert self.best is not None
        state = result_of(task.task.model, task.pretrained)
        write_weights(self._run.writer.claim(BEST), state, best=self.best._asdict(), recipe=task.recipe)

    def validate_again(self) -> None:
        """The user may have edited `evaluate`, and later figures must be compared with their like."""
        if (best := self.best) is None:
            return

        def validate(task: LoadedTask) -> dict[str, float]:
            model = task.task.model
            with undone(model, list(model.parameters())):
                load_weights(self._run.writer.path, model, best=True)
                if (validation := task.metrics("validation")) != best.validation:
                    self.best = Best(best.step, validation)
                    self._write_file(task)
            return validation

        self.best = Best(best.step, self._run.with_model(validate))

    def find_again(self, rows: list[dict[str, Any]]) -> None:
        """Among the `rows` of metrics that still stand, after the host of a swarm has gone back."""
        run, path = self._run, self._run.writer.path
        if self._has_a_file and (path / AUDIT / BEST).is_file():  # the best model when the host's log began
            with run.writer.writing(), replacing(path / BEST) as partial:
                shutil.copyfile(path / AUDIT / BEST, partial)
        elif self._has_a_file:
            run.writer.remove(BEST)
        self.best = restored = read_best(path)
        for row in rows:
            stored = row.get("validation", {}).items()
            self._is_beaten(row["step"], {name: math.nan if value is None else value for name, value in stored})
        if self._has_a_file and self.best is not None and self.best is not restored:
            run.learner.revisit(self.best.step)
            self._write()

    def figures(self, summary: dict[str, Any]) -> dict[str, Any]:
        """For the summary, once the last model has been saved and tested."""
        if self.best is None or not self._has_a_file:
            return {}

        def test(task: LoadedTask) -> dict[str, float]:
            load_weights(self._run.writer.path, task.task.model, task.pretrained, best=True)
            try:
                return task.metrics("test")
            finally:
                load_weights(self._run.writer.path, task.task.model, task.pretrained)

        is_the_last = self.best == (summary["steps"], summary["validation"])
        return {"best": self.best._asdict() | {"test": summary["test"] if is_the_last else self._run.with_model(test)}}
