"""Weights, learning rates and step-size control of the CMA family.

Equation numbers are those of Hansen 2016, "The CMA Evolution Strategy: A Tutorial" (arXiv:1604.00772).
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from es.strategies.shaping import by_rank


def effective_size(weights: np.ndarray) -> float:
    """The variance-effective selection mass, mu_eff (8)."""
    return float(weights.sum() ** 2 / (weights @ weights))


class Recombination:
    """The defaults of table 1, for dimension `n`. `speed_up` multiplies the covariance's learning rates.

    Two constants follow pycma instead of the 2016 text: the 3 in c_sigma (there 5), and the 1/4 in c_mu, which keeps
    it positive for the smallest populations.
    """

    def __init__(self, n: int, population: int, speed_up: float = 1.0) -> None:
        raw = math.log((population + 1) / 2) - np.log(np.arange(1, population + 1))  # (49)
        good, bad = raw.clip(min=0), raw.clip(max=0)
        self.n, mu_eff = n, effective_size(good)
        self.c_sigma = (mu_eff + 2) / (n + mu_eff + 3)  # (55)
        self.d_sigma = 1 + 2 * max(0.0, math.sqrt((mu_eff - 1) / (n + 1)) - 1) + self.c_sigma
        self.c_c = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)  # (56)
        self.c_1 = speed_up * min(2, population / 3) / ((n + 1.3) ** 2 + mu_eff)  # (57)
        self.c_mu = min(1 - self.c_1, speed_up * 2 * (0.25 + mu_eff + 1 / mu_eff - 2) / ((n + 2) ** 2 + mu_eff))  # (58)
        negative_sum = min(
            1 + self.c_1 / self.c_mu,  # (50)
            1 + 2 * effective_size(bad) / (mu_eff + 2),  # (51)
            (1 - self.c_1 - self.c_mu) / (n * self.c_mu),  # (52)
        )
        self._by_place = np.stack([good / good.sum(), negative_sum * bad / -bad.sum()])  # (53)
        self._expected_norm = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2))

    def weights(self, costs: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Each member's positive and negative weight, and mu_eff, which ties raise."""
        positive, negative = by_rank(self._by_place, costs)
        return positive, negative, 1 / float(positive @ positive)

    def step_size(self, path: Any, updates: int) -> tuple[float, bool]:
        """The factor on sigma (44), and h_sigma: whether the covariance's path may advance."""
        norm = math.sqrt(path @ path)
        unbiased = norm / math.sqrt(1 - (1 - self.c_sigma) ** (2 * updates))
        factor = math.exp(min(1.0, self.c_sigma / self.d_sigma * (norm / self._expected_norm - 1)))
        return factor, unbiased < (1.4 + 2 / (self.n + 1)) * self._expected_norm

    def decay(self, h_sigma: bool, weight_sum: float) -> float:
        """What remains of the old covariance in (47)."""
        return 1 + self.c_1 * (not h_sigma) * self.c_c * (2 - self.c_c) - self.c_1 - self.c_mu * weight_sum


def cumulate(path: Any, rate: float, mu_eff: float, step: Any) -> Any:
    """An evolution path's next value (43, 45). With mu_eff 0 it only fades."""
    return (1 - rate) * path + math.sqrt(rate * (2 - rate) * mu_eff) * step
