"""Named variables as what a strategy searches."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from es.core.space.box import Box
from es.core.space.parameters import Space
from es.core.space.variables import Variables


class MixedSpace(Space):
    """Its vector is a row of the variables, and users see dicts."""

    def __init__(self, variables: Variables) -> None:
        super().__init__(variables.start)
        self.variables = variables

    def export(self, vector: torch.Tensor) -> Any:
        rows = vector.numpy()
        return self.variables.to_dict(rows) if rows.ndim == 1 else [self.variables.to_dict(row) for row in rows]

    def as_point(self, point: Any) -> torch.Tensor:
        return torch.from_numpy(self.variables.to_row(point))


class MixedDomain:
    """The coordinates are the numeric variables on their unit scales. Choices are left as they are at the start.

    Real numbers fold at their ends. Integers do not: all that lies beyond an end stands for that end.
    A space with no numeric variable gets one coordinate that has no effect, as a Gaussian needs one.
    """

    def __init__(self, variables: Variables, sigma: torch.Tensor) -> None:
        self._variables = variables
        self._count = len(variables.numeric)
        self.free: torch.Tensor | slice = torch.from_numpy(variables.numeric) if self._count else slice(0, 1)
        self.dimension = max(self._count, 1)
        is_real = torch.from_numpy(~variables.is_integer) if self._count else torch.tensor([False])
        low, high = torch.where(is_real, 0.0, -math.inf).double(), torch.where(is_real, 1.0, math.inf).double()
        self._unit = Box(Space(np.zeros(self.dimension)), low, high, sigma[self.free], torch.float64)
        self.widest: torch.Tensor | None = torch.full_like(low, 1 / 3)

    def to_points(self, coordinates: torch.Tensor) -> torch.Tensor:
        units = self._unit.to_points(coordinates).numpy()[..., : self._count]
        rows = np.tile(self._variables.start, (*units.shape[:-1], 1))
        rows[..., self._variables.numeric] = self._variables.from_unit(units)
        return torch.from_numpy(rows)

    def to_coordinates(self, points: torch.Tensor) -> torch.Tensor:
        if not self._count:
            return torch.zeros_like(points[..., :1])
        units = self._variables.to_unit(points.numpy()[..., self._variables.numeric])
        return self._unit.to_coordinates(torch.from_numpy(units))

    def nearest(self, point: torch.Tensor) -> torch.Tensor:
        return point  # A row is checked as it is made.

    def off_the_folds(self, coordinates: torch.Tensor) -> torch.Tensor:
        return self._unit.off_the_folds(coordinates)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return self._unit.state_dict()

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._unit.load_state_dict(state)
