"""Separable CMA-ES (Ros and Hansen 2008). Equation numbers are those of Hansen's tutorial (arXiv:1604.00772)."""

from __future__ import annotations

import numpy as np
import torch

from es.core.population import GaussianPopulation
from es.strategies.cmaes import Recombination, cumulate
from es.strategies.gaussian import GaussianStrategy


class SepCMAES(GaussianStrategy):
    """CMA-ES with a diagonal covariance, which it learns (n + 2) / 3 times as fast. Time and memory are linear.

    The diagonal lives in the coordinates' scales, and the path in units of them, so C is 1 before each update.
    It takes the arguments of `GaussianStrategy`, of which the first is a module or a start vector.
    """

    _STATE = ("sigma_path", "covariance_path", "updates")

    def _begin(self) -> None:
        self._rates = Recombination(self._n, self._size, speed_up=(self._n + 2) / 3)
        self._sigma_path = self._covariance_path = torch.zeros_like(self._centre)
        self._updates = 0

    def _adapt(self, population: GaussianPopulation, costs: np.ndarray) -> None:
        rates = self._rates
        positive, _, mu_eff = rates.weights(costs)
        weights = self._tensor(positive)
        step, squares = population.moments(weights, weights)  # (41)
        deviations = self._sigma * self._scale
        self._centre = torch.addcmul(self._centre, deviations, step)  # (42)

        self._updates += 1
        self._sigma_path = cumulate(self._sigma_path, rates.c_sigma, mu_eff, step)  # (43)
        factor, h_sigma = rates.step_size(self._sigma_path, self._updates)  # (44)
        path = cumulate(self._covariance_path, rates.c_c, mu_eff * h_sigma, step)  # (45)
        variances = rates.decay(h_sigma, 1.0) + rates.c_1 * path.square() + rates.c_mu * squares  # (47)
        change = variances.sqrt_()
        self._covariance_path = path / change
        self._set_deviations(deviations * change * factor)
