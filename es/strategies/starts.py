"""Several short starts from the same weights, of which the best goes on. Which gait a search finds is settled early."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from es.core.batches import copy_of
from es.core.space.parameters import Space
from es.strategies.shaping import raw


class Starts:
    """A start is judged by its members' mean cost in the last third of its steps.

    The module's buffers, such as the statistics of its observations, go with its weights.
    """

    def __init__(self, space: Space, count: int, steps: int) -> None:
        self._space = space
        self.count = count
        self.steps = steps
        self._origin: list[torch.Tensor] = []
        self._leader: list[torch.Tensor] = []
        self._leading_cost = math.inf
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
        if cost < self._leading_cost or not self._leader:
            self._leading_cost = cost
            self._leader = copy_of(self._tensors())
        self._costs = []
        is_last = start == self.count - 1
        for tensor, values in zip(self._tensors(), self._leader if is_last else self._origin, strict=True):
            tensor.copy_(values)
        if is_last:
            self._origin = self._leader = []

    def state_dict(self) -> dict[str, Any]:
        return {"origin": self._origin, "leader": self._leader, "cost": self._leading_cost, "costs": self._costs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = copy_of(state)
        self._origin = own["origin"]
        self._leader = own["leader"]
        self._leading_cost = own["cost"]
        self._costs = own["costs"]
