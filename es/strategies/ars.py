"""Augmented random search (Mania, Guy and Recht 2018, algorithm 2)."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from es.errors import check_integer, check_number
from es.noise.gaussian import GaussianPopulation
from es.strategies.gaussian import GaussianStrategy
from es.strategies.parts.shaping import by_rank, raw


class ARS(GaussianStrategy):
    """Steps along the best directions, by their differences in loss over the deviation of those losses.

    This is V1, or V1-t with `top`. It is V2 on a policy that starts with an `es.ObservationNorm`.

    Args:
        population: members a generation: twice the paper's number of directions.
        top: how many directions to use, those whose better member is best. By default all.
        sigma: the paper's exploration noise. It is not adapted.
        lr: the paper's step size.
        options: those of `GaussianStrategy`.
    """

    _MIRRORED = True
    _STATE = ("lr",)

    def __init__(
        self, subject: Any, /, *, top: int | None = None, sigma: Any = 0.03, lr: float = 0.02, **options: Any
    ) -> None:
        super().__init__(subject, sigma=sigma, **options)
        directions = self._size // 2
        self._top = check_integer("top", directions if top is None else top, 1, directions)
        self.lr = lr

    def _default_population(self) -> int:
        return 32

    @property
    def lr(self) -> float:
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = check_number("lr", value, zero=True)

    def _adapt(self, population: GaussianPopulation, costs: np.ndarray) -> None:
        pairs = raw(costs).reshape(-1, 2)
        pairs = pairs / np.abs(pairs).max()  # The step does not depend on the scale, and no square can overflow.
        # Directions that tie for the last place share it.
        used = by_rank((np.arange(len(pairs)) < self._top) / self._top, pairs.min(1))
        deviation = np.sqrt(used @ np.square(pairs - used @ pairs.mean(1)).mean(1))
        if deviation > 0:
            step, _ = population.moments(self._tensor(used * (pairs[:, 1] - pairs[:, 0]) / deviation))
            self._centre = torch.addcmul(self._centre, self._scale, step, value=self._lr)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"top": self._top}

    def controls(self) -> dict[str, float]:
        return {"lr": self._lr, "sigma": self._sigma}
