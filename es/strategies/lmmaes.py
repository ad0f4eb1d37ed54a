"""Limited-memory matrix adaptation (Loshchilov, Glasmachers and Beyer 2017, arXiv:1705.06693)."""

from __future__ import annotations

import math

import numpy as np
import torch

from es.core.population import GaussianPopulation, Transform
from es.strategies.cmaes import Recombination, cumulate
from es.strategies.gaussian import GaussianStrategy


class LMMAES(GaussianStrategy):
    """Learns the `4 + 3 ln n` most useful directions, in time and memory of order n log n a member.

    The paper's rates, `2 lambda / n` for sigma and `lambda / n` for the first direction, pass 1 when the dimension is
    small or the population large. We use them with n raised to at least 4 lambda; above that nothing is changed.
    It takes the arguments of `GaussianStrategy`, of which the first is a module or a start vector.
    """

    _STATE = ("sigma_path", "directions", "updates")

    def _begin(self) -> None:
        memory, n = 4 + int(3 * math.log(self._n)), max(self._n, 4 * self._size)
        self._recombination = Recombination(self._n, self._size)
        self._c_sigma = 2 * self._size / n
        self._c_d = 1 / (1.5 ** np.arange(memory) * n)
        self._c_c = self._size / (4.0 ** np.arange(memory) * n)
        self._sigma_path = torch.zeros_like(self._centre)
        self._directions = self._centre.new_zeros(memory, self._n)
        self._updates = 0
        self._composed: tuple[torch.Tensor, float, torch.Tensor] | None = None  # M, and the keep and T made from it

    def _shape(self) -> Transform:
        """The paper's chain `d <- (1 - c_j) d + c_j (m_j . d) m_j`, composed into `keep * z + z M^T T M`.

        That is two matrix products, where the chain would be a pass over all members for each direction.
        """
        directions = self._directions[: self._updates]
        if self._composed is None or self._composed[0] is not self._directions:
            gram = (directions @ directions.T).double().cpu().numpy()
            keep, mixing = 1.0, np.zeros_like(gram)
            for j, rate in enumerate(self._c_d[: len(gram)]):
                along = mixing @ gram[:, j]
                along[j] += keep
                mixing *= 1 - rate
                mixing[:, j] += rate * along
                keep *= 1 - float(rate)
            self._composed = self._directions, keep, self._tensor(mixing)
        _, keep, mix = self._composed
        return lambda z: torch.addmm(z, z @ directions.T @ mix, directions, beta=keep)

    def _adapt(self, population: GaussianPopulation, costs: np.ndarray) -> None:
        positive, _, mu_eff = self._recombination.weights(costs)
        step, _ = population.moments(self._tensor(positive))
        self._centre = torch.addcmul(self._centre, self._scale, self._shape()(step[None])[0], value=self._sigma)

        self._updates += 1
        self._sigma_path = cumulate(self._sigma_path, self._c_sigma, mu_eff, step)
        gains = self._tensor(np.sqrt(mu_eff * self._c_c * (2 - self._c_c)))
        self._directions = (self._directions * self._tensor(1 - self._c_c)[:, None]).addr_(gains, step)
        self._sigma *= math.exp(min(1.0, self._c_sigma / 2 * (float(self._sigma_path.square().mean()) - 1)))
