"""CMA-ES with the active update. Equation numbers are those of Hansen's tutorial (arXiv:1604.00772)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from functools import cached_property, wraps
from typing import Any, ClassVar

import numpy as np
import torch

from es.core.errors import InputError
from es.core.noise.gaussian import GaussianPopulation, Transform
from es.strategies.arrays import lean, tensor
from es.strategies.gaussian import GaussianStrategy
from es.strategies.recombination import Recombination, cumulate

MAX_DIMENSION = 10_000
_MAX_CONDITION = 1e14
_UNLIKE_UNITS = 1e10  # the ratio of two coordinates' variances
_BAND = 96


class CMAES(GaussianStrategy):
    """Learns a full covariance matrix: the choice for hard problems in up to some hundreds of dimensions.

    Members are drawn with the symmetric root of C. Unlike the eigenvectors, whose signs and order depend on the
    library and its threads, that root is unique, so replicas can differ by rounding only. It also makes
    `C^(-1/2) y` simply z. The arguments are those of `GaussianStrategy`, and the subject may also be a dict of
    `Float`, `Int` and `Choice`.
    """

    _ALWAYS_DOUBLE = True
    _STATE: ClassVar[tuple[str, ...]] = ("covariance", "root", "condition", "sigma_path", "covariance_path", "updates")

    @wraps(GaussianStrategy.__init__, assigned=())  # type: ignore[misc]  # The class shows that signature.
    def __new__(cls, subject: Any = None, /, *arguments: Any, **options: Any) -> CMAES:
        if cls is CMAES and isinstance(subject, Mapping):
            from es.strategies.mixed import MixedCMAES  # a subclass of this file's

            return super().__new__(MixedCMAES)
        return super().__new__(cls)

    def _begin(self) -> None:
        n = self._n
        if n > MAX_DIMENSION:
            raise InputError(
                f"CMAES on {n:,} parameters needs matrices of {8 * n * n / 1e9:,.1f} GB each, and its limit is "
                f"{MAX_DIMENSION:,} parameters: use LMMAES or SepCMAES, whose memory is linear, or OpenES"
            )
        self.resize(self._size)
        self._covariance = torch.eye(n, dtype=torch.float64, device=self.space.device)
        self._root, self._condition = self._covariance.clone(), 1.0
        self._sigma_path = self._covariance_path = torch.zeros_like(self._centre)
        self._updates = 0

    def resize(self, population: int) -> None:
        """Go on with another number of members. Call it between generations."""
        self._size = population
        self._rates = rates = Recombination(self._n, population)
        # C moves by about n (c_1 + c_mu) a generation, so it is decomposed only when that has added up to a half.
        self._lag = max(1, int(0.5 / (self._n * (rates.c_1 + rates.c_mu))))

    @property
    def _xp(self) -> Any:
        """The library of `lean` arrays."""
        return np if self._centre.is_cpu else torch

    def _shape(self) -> Transform:
        root, shaped = self._root, self._last_shaped

        def shape(z: torch.Tensor) -> torch.Tensor:
            y = lean(z) @ lean(root)  # (39)
            shaped[:] = z, root, y
            return tensor(y)

        return shape

    def _normals_and_shaped(self, population: GaussianPopulation) -> tuple[Any, Any]:
        """z and y. The product is dear, so it is taken from the members if they were made."""
        blocks, last = list(population.normals()), self._last_shaped
        if len(blocks) == 1 and last and last[0] is blocks[0] and last[1] is self._root:
            return lean(blocks[0]), last[2]
        z = self._xp.concatenate([lean(block) for block in blocks])
        return z, z @ lean(self._root)

    @cached_property
    def _last_shaped(self) -> list[Any]:
        return []

    @cached_property
    def _bands(self) -> list[slice]:
        """Rows of C that stay in a CPU's cache through its update. The last band takes what is left over."""
        starts = range(0, self._n - _BAND + 1, _BAND) if self._centre.is_cpu and self._n > 4 * _BAND else [0]
        return [slice(*ends) for ends in itertools.pairwise([*starts, self._n])]

    def _unshape(self, y: torch.Tensor) -> torch.Tensor:
        return torch.linalg.solve(self._root, y, left=False)

    def _shape_deviations(self) -> Any:
        return abs(lean(self._covariance).diagonal()) ** 0.5

    def _adapt(self, population: GaussianPopulation, costs: np.ndarray) -> None:
        rates, xp = self._rates, self._xp
        positive, negative, mu_eff = rates.weights(costs)
        if population.given is not None:  # That a point from elsewhere is bad says nothing about the shape.
            negative = np.where(np.arange(len(costs)) < population.given_count, 0.0, negative)
        decay_sum = 1 + float(negative.sum())
        if xp is torch:
            positive, negative = self._tensor(positive), self._tensor(negative)  # type: ignore[assignment]
        z, y = self._normals_and_shaped(population)
        step = positive @ y  # (41)
        self._centre = tensor(lean(self._centre) + self._sigma * lean(self._scale) * step)  # (42)

        self._updates += 1
        sigma_path = cumulate(lean(self._sigma_path), rates.c_sigma, mu_eff, positive @ z)  # (43)
        factor, h_sigma = rates.step_size(sigma_path, self._updates)
        self._sigma *= factor  # (44)

        path = cumulate(lean(self._covariance_path), rates.c_c, mu_eff * h_sigma, step)  # (45)
        self._sigma_path, self._covariance_path = tensor(sigma_path), tensor(path)
        weights = rates.c_mu * (positive + negative * self._n / ((z * z).sum(1) + 1e-300))  # (46)
        # (47), with the rank-one term as one more row. No population reads C, so it may change in place.
        rows, weighted = xp.concatenate([y, path[None]]), xp.concatenate([y * weights[:, None], rates.c_1 * path[None]])
        covariance, decay = lean(self._covariance), rates.decay(h_sigma, decay_sum)
        for band in self._bands:
            part = covariance[band]
            part *= decay
            part += weighted.T[band] @ rows
        if self._updates % self._lag == 0:
            self._decompose()

    def _take_out_units(self) -> None:
        """Move C's diagonal into the scales, so that coordinates with unlike units do not use up its condition."""
        deviations = self._covariance.diagonal().sqrt()
        self._covariance = self._covariance / deviations / deviations[:, None]
        self._covariance_path = self._covariance_path / deviations
        self._set_deviations(self._sigma * self._scale * deviations)

    def _decompose(self) -> None:
        if self._condition > _UNLIKE_UNITS and self.space.module is None:
            variances = lean(self._covariance).diagonal()
            if variances.max() > _UNLIKE_UNITS * variances.min() > 0:
                self._take_out_units()
        values, vectors = self._xp.linalg.eigh(lean(self._covariance))
        smallest, largest = float(values[0]), float(values[-1])
        self._condition = largest / smallest if smallest > 0 else math.inf
        if self._condition > 10 * _MAX_CONDITION or not 1e-20 < largest < 1e20:
            # For a search that runs on past stop(): keep C positive, and move its scale into sigma.
            values = (values / largest).clip(min=0.1 / _MAX_CONDITION)
            self._covariance = tensor((vectors * values) @ vectors.T)
            self._covariance_path = self._covariance_path / math.sqrt(largest)
            self._sigma *= math.sqrt(largest)
        self._root = tensor((vectors * values**0.5) @ vectors.T)

    def stop(self) -> dict[str, float]:
        return super().stop() | ({"condition": self._condition} if self._condition > _MAX_CONDITION else {})
