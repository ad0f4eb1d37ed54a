"""Plain functions as objectives."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from es.core.errors import InputError
from es.core.protocols import Loss, Objective


class Function(Objective):
    """`loss(model, batch)`."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss

    def __call__(self, model: Any, batch: Any) -> Any:
        return self._loss(model, batch)


class PointFunction(Objective):
    """`f(x)`, or if `batched`, `f` of the points [rows, n]. It is trusted to leave nothing behind."""

    def __init__(self, f: Callable[[Any], Any], batched: bool) -> None:
        self.batched = batched
        self.allowed = sys.maxsize  # Members past this are not evaluated, and count as failed.
        self._f = f

    def __call__(self, points: Any, batch: Any = None) -> Any:
        return self._f(points) if self.batched else [self._f(x) for x in points]


def as_objective(loss: Loss) -> Objective:
    if isinstance(loss, Objective):
        return loss
    if not callable(loss):
        raise InputError(f"loss must be a function of (model, batch), not {type(loss).__name__}")
    return Function(loss)
