"""Augmented random search (Mania, Guy and Recht 2018, algorithm 2)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from es.core.batches import copy_of
from es.core.errors import InputError, check_integer
from es.core.population import GaussianPopulation
from es.core.space.parameters import Space
from es.strategies.base import Control
from es.strategies.gaussian import GaussianStrategy
from es.strategies.shaping import by_rank, raw

_START_STEPS = 25


class ARS(GaussianStrategy):
    """Steps along the best directions, by their differences in loss over the deviation of those losses.

    This is V1, or V1-t with `top`. It is V2 on a policy that starts with an `es.ObservationNorm`.

    Args:
        subject: a module, whose parameters with `requires_grad` are searched in place, or a start vector.
        population: members per generation: twice the paper's number of directions.
        top: how many directions to use, those whose better member is best. By default all.
        sigma: the paper's exploration noise. It is not adapted.
        lr: the paper's step size.
        starts, start_steps: for a module: make so many starts of so many generations, and go on with the best.
        options: those of `GaussianStrategy`.
    """

    _MIRRORED = True
    _STATE = ("lr", "starts")
    _CONTROLS = ("lr", "sigma")
    lr = Control(zero=True)
    _starts: Starts | None = None

    def __init__(
        self,
        subject: Any,
        /,
        *,
        top: int | None = None,
        sigma: Any = 0.03,
        lr: float = 0.02,
        starts: int = 1,
        start_steps: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(subject, sigma=sigma, **options)
        directions = self._size // 2
        self._top = check_integer("top", directions if top is None else top, 1, directions)
        self.lr = lr
        if check_integer("starts", starts, 1) > 1:
            if self.space.module is None:
                raise InputError("starts is for a module: for a vector, use the restarts of minimize")
            steps = check_integer("start_steps", _START_STEPS if start_steps is None else start_steps, 1)
            self._starts = Starts(self.space, int(starts), steps)
        elif start_steps is not None:
            raise InputError("start_steps does nothing with one start: give starts too")

    def _update(self, population: GaussianPopulation, costs: np.ndarray) -> None:
        if self._starts is not None:
            self._starts.before_update(self.generation)
        super()._update(population, costs)
        if self._starts is not None:
            self._starts.after_update(self.generation, costs)

    def _default_population(self) -> int:
        return 32

    def _adapt(self, population: GaussianPopulation, costs: np.ndarray) -> None:
        pairs = raw(costs).reshape(-1, 2)
        pairs = pairs / np.abs(pairs).max()  # The step does not depend on the scale, and no square can overflow.
        # Directions that tie for the last place share it.
        used = by_rank((np.arange(len(pairs)) < self._top) / self._top, pairs.min(1))
        deviation = np.sqrt(used @ np.square(pairs - used @ pairs.mean(1)).mean(1))
        if deviation > 0:
            step, _ = population.moments(self._tensor(used * (pairs[:, 1] - pairs[:, 0]) / deviation))
            self._centre = torch.addcmul(self._centre, self._scale, step, value=self.lr)

    def settings(self) -> dict[str, Any]:
        settings = super().settings() | {"top": self._top}
        if self._starts is not None:
            settings |= {"starts": self._starts.count, "start_steps": self._starts.steps}
        return settings


class Starts:
    """Several short starts from the same weights, of which the best goes on. A search settles its gait early.

    A start is judged by its members' mean cost in the last third of its steps. The module's buffers, such as the
    statistics of its observations, go with its weights.
    """

    _STATE = ("origin", "leader", "cost", "costs")

    def __init__(self, space: Space, count: int, steps: int) -> None:
        self._space = space
        self.count = count
        self.steps = steps
        self._origin: list[torch.Tensor] = []
        self._leader: list[torch.Tensor] = []
        self._cost = math.inf  # the leader's
        self._costs: list[float] = []  # of the present start

    def _tensors(self) -> list[torch.Tensor]:
        assert self._space.module is not None
        return [tensor.detach() for tensor in (*self._space.tensors, *self._space.module.buffers())]

    def before_update(self, generation: int) -> None:
        if generation == 0:
            self._origin = copy_of(self._tensors())

    def after_update(self, generation: int, costs: np.ndarray) -> None:
        """At the end of a start, this writes the next one's weights into the module."""
        start, step = divmod(generation, self.steps)
        if start >= self.count:
            return
        self._costs.append(math.fsum(raw(costs) / len(costs)))
        if step < self.steps - 1:
            return
        cost = math.fsum(self._costs[-math.ceil(self.steps / 3) :])
        if cost < self._cost or not self._leader:
            self._cost = cost
            self._leader = copy_of(self._tensors())
        self._costs = []
        is_last = start == self.count - 1
        for tensor, values in zip(self._tensors(), self._leader if is_last else self._origin, strict=True):
            tensor.copy_(values)
        if is_last:
            self._origin = self._leader = []
