"""The members that `auto` evaluates on the first batch. The weights end as they began."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from es.core import stages
from es.core.batches import copy_of
from es.core.errors import TrainingError
from es.core.space.parameters import weight_scale
from es.strategies.auto.response import Response
from es.strategies.openes import OpenES
from es.strategies.stepping import SteppingStrategy

Evaluating = Callable[[OpenES], Callable[[], np.ndarray]]  # A call gives the losses of that strategy's population.

_DESCENT_MEMBERS = 32
_DESCENT_STEPS = 24
_LONGER, _SHORTER = 1.25, 0.6  # what a step is multiplied by after one that lowered the loss, and after any other


class Trials:
    """Losses are given as costs, of which lower is better. With `is_slow`, each measurement is announced."""

    def __init__(self, strategy: SteppingStrategy[Any], evaluating: Evaluating, is_slow: bool) -> None:
        assert strategy.space.module is not None
        self.scale = weight_scale(strategy.space.module)
        self._strategy = strategy
        self._evaluating = evaluating
        self._is_slow = is_slow
        self._twins: dict[int, tuple[OpenES, Callable[[], np.ndarray]]] = {}
        self._responses: dict[tuple[float, int], Response] = {}

    def costs(self, sigma: float, members: int) -> np.ndarray:
        """Of so many members, in mirrored pairs."""
        if self._is_slow:
            stages.announce(f"auto: trying {members} members" + (f" at sigma {sigma:g}" if members > 2 else ""))
        if members not in self._twins:
            self._twins[members] = self._twin(members)
        twin, losses = self._twins[members]
        twin.sigma = sigma
        return -losses() if twin.maximize else losses()

    def response(self, sigma: float, members: int) -> Response:
        if (sigma, members) not in self._responses:
            start = self._start_cost
            self._responses[sigma, members] = Response.of(sigma, self.costs(sigma, members), start)
        return self._responses[sigma, members]

    def fall(self, step: float) -> float:
        """How far a short descent lowers the cost. Its first step moves a weight by about `step`."""
        twin, losses = self._twin(_DESCENT_MEMBERS)
        path = [self._start_cost]
        weights = copy_of(twin.space.named())
        try:
            for _ in range(_DESCENT_STEPS):
                twin.sigma = step / 2
                twin.lr = step * twin.sigma * math.sqrt(_DESCENT_MEMBERS / 2)
                if not np.isfinite(found := losses()).any():
                    break
                twin.tell(twin.ask(), found)
                if not math.isfinite(cost := self._unperturbed_cost()):
                    break
                step *= _LONGER if cost <= path[-1] else _SHORTER
                path.append(cost)
        finally:
            twin.space.assign(weights)
        return path[0] - min(path)

    @cached_property
    def _start_cost(self) -> float:
        if not math.isfinite(cost := self._unperturbed_cost()):
            raise TrainingError("the loss of the first batch is not finite, so auto has nothing to measure")
        return cost

    def _unperturbed_cost(self) -> float:
        return float(self.costs(self.scale * 1e-20, 2).mean())

    def _twin(self, members: int) -> tuple[OpenES, Callable[[], np.ndarray]]:
        """A strategy with the same noise, on the same weights."""
        strategy = self._strategy
        alike = {name: value for name, value in strategy.settings().items() if name in ("noise", "rank", "masters")}
        alike |= {"seed": strategy.seed, "maximize": strategy.maximize}
        twin = OpenES(strategy.space, population=members, shaping="zscore", optimizer="sgd", **alike)
        twin.scales = strategy.scales
        return twin, self._evaluating(twin)
