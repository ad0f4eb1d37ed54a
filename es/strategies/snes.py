"""Separable natural evolution strategy (Schaul, Glasmachers and Schmidhuber 2011)."""

from __future__ import annotations

import math

import numpy as np
import torch

from es.core.population import GaussianPopulation
from es.strategies.gaussian import GaussianStrategy
from es.strategies.shaping import by_rank


class SNES(GaussianStrategy):
    """Follows the natural gradient of the mean and of each coordinate's sigma, with the paper's rates.

    It takes the arguments of `GaussianStrategy`, of which the first is a module or a start vector.
    """

    def _begin(self) -> None:
        places = (math.log(self._size / 2 + 1) - np.log(np.arange(1, self._size + 1))).clip(min=0)
        self._utilities = places / places.sum() - 1 / self._size
        self._sigma_rate = (3 + math.log(self._n)) / (5 * math.sqrt(self._n))

    def _adapt(self, population: GaussianPopulation, costs: np.ndarray) -> None:
        utilities = self._tensor(by_rank(self._utilities, costs))
        step, squares = population.moments(utilities, utilities)  # The utilities sum to 0, so z^2 stands for z^2 - 1.
        deviations = self._sigma * self._scale
        self._centre = torch.addcmul(self._centre, deviations, step)
        self._set_deviations(deviations * squares.mul_(self._sigma_rate / 2).exp_())
