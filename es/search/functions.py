"""The user's Python functions as an evaluator."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from es.core.errors import InputError, first_line
from es.core.population import as_losses, spans
from es.search.outcome import Outcome, Outcomes
from es.search.plan import Plan


class Functions:
    """The user's `f` and constraints. Each gets its own copy of a point."""

    def __init__(
        self, plan: Plan, f: Callable[[Any], Any], g: Callable[[Any], Any] | None, batched: bool, chunk_size: int | None
    ) -> None:
        self._plan, self._f, self._g, self._batched, self._chunk_size = plan, f, g, batched, chunk_size

    def __call__(self, rows: np.ndarray) -> Outcomes:
        for span in spans(range(len(rows)), (self._chunk_size or len(rows)) if self._batched else 1):
            began = time.perf_counter()
            part = rows[span.start : span.stop] if self._batched else rows[span.start]
            returned = self._f(self._plan.points_of(part))
            values = [returned] if type(returned) is float and not self._batched else self._values(returned, len(span))
            limits = (
                [[]] * len(span) if self._g is None else self._limits(self._g(self._plan.points_of(part)), len(span))
            )
            seconds = (time.perf_counter() - began) / len(span)
            for place, value, constraints in zip(span, values, limits, strict=True):
                yield place, Outcome(value, constraints, seconds)

    def _values(self, returned: Any, count: int) -> list[float]:
        return as_losses(returned if self._batched else [returned], count).tolist()

    def _limits(self, returned: Any, count: int) -> list[list[float]]:
        try:
            limits = np.asarray(returned.detach().cpu() if isinstance(returned, torch.Tensor) else returned)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"constraints must return a number or a list of numbers: {first_line(error)}") from None
        if limits.dtype.kind not in "fiu" or limits.size == 0:
            raise InputError(f"constraints must return numbers, at most 0 where a point is feasible, not {returned!r}")
        if self._batched and limits.shape[:1] != (count,):
            raise InputError(f"batched constraints must return a row for each of {count} points, not {limits.shape}")
        return limits.astype(float).reshape(count, -1).tolist()
