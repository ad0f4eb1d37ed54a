"""CMA-ES on named variables: with a margin for integers, and as CatCMA for choices."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from es.core.errors import InputError
from es.core.noise.gaussian import GaussianPopulation, centred_uniforms
from es.core.noise.philox import Key, Stream
from es.core.protocols import Domain
from es.core.space.mixed import MixedDomain, MixedSpace
from es.core.space.variables import Variables
from es.strategies.categories import Categories
from es.strategies.cmaes import CMAES
from es.strategies.margin import with_margin

DEFAULT_SIGMA = 0.25


class MixedCMAES(CMAES):
    """What `CMAES` gives for a dict of variables. `sigma` is a share of each variable's range."""

    _STATE = ("categories",)

    def __init__(self, subject: Mapping[str, Any], /, *, sigma: Any = None, **options: Any) -> None:
        if options.get("lower") is not None or options.get("upper") is not None:
            raise InputError("lower and upper are for a vector: each variable of a space has its own low and high")
        self.variables = variables = Variables(subject)
        self._categories = Categories(variables.counts, variables.favoured) if variables.counts else None
        super().__init__(MixedSpace(variables), sigma=DEFAULT_SIGMA if sigma is None else sigma, **options)
        self._keep_margin()

    def _make_domain(self, lower: Any, upper: Any, sigmas: torch.Tensor, dtype: torch.dtype) -> Domain:
        return MixedDomain(self.variables, sigmas)

    def _default_population(self) -> int:
        return 4 + int(3 * math.log(max(len(self.variables.numeric) + len(self.variables.choices), 2)))

    def _sample(self) -> GaussianPopulation:
        population = super()._sample()
        if self._categories is not None:
            key, columns = Key(self.seed, Stream.CHOICES, self.generation), self.variables.choices
            uniforms = centred_uniforms(key, range(self._size), len(columns), self.space.device).numpy()
            population.choices = torch.from_numpy(columns), torch.tensor(self._categories.draw((uniforms + 1) / 2))
        return population

    def _update(self, population: GaussianPopulation, costs: np.ndarray) -> None:
        super()._update(population, costs)
        if self._categories is not None and costs.min() < costs.max():
            drawn = population.members(0, range(len(population))).numpy()[:, self.variables.choices]
            self._categories.update(drawn.astype(int), self._rates.weights(costs)[0])
        self._keep_margin()
        mean = self._box.to_points(self._centre)
        if self._categories is not None:
            mean.numpy()[self.variables.choices] = self._categories.likeliest()
        self.space.assign_flat(mean)

    def _keep_margin(self) -> None:
        if self.variables.is_integer.any():
            margin = min(1 / (self._n * self._size), 0.2)
            deviations = self.coordinate_deviations()
            centre, widened = with_margin(self.variables, self._centre.numpy(), deviations, margin)
            self._centre, self._scale = torch.from_numpy(centre), self._scale * torch.from_numpy(widened / deviations)

    def settings(self) -> dict[str, Any]:
        tables = {name: table | {"start": None} for name, table in self.variables.describe().items()}
        return super().settings() | {"checksum of the variables": zlib.crc32(json.dumps(tables).encode())}
