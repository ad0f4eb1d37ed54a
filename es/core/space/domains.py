"""The domains that a strategy can search, and the one that leaves every vector as it is."""

from __future__ import annotations

import math
from typing import Any

import torch

from es.core.protocols import Domain
from es.core.space.box import Box
from es.core.space.parameters import Space


class Unbounded:
    free: torch.Tensor | slice = slice(None)
    widest: torch.Tensor | None = None

    def __init__(self, space: Space, *bounds_and_scales: Any) -> None:
        self.dimension = space.size

    @staticmethod
    def suits(low: torch.Tensor, high: torch.Tensor) -> bool:
        return bool(((low == -math.inf) & (high == math.inf)).all())

    def to_points(self, coordinates: torch.Tensor) -> torch.Tensor:
        return coordinates

    def to_coordinates(self, points: torch.Tensor) -> torch.Tensor:
        return points

    def nearest(self, point: torch.Tensor) -> torch.Tensor:
        return point

    def off_the_folds(self, coordinates: torch.Tensor) -> torch.Tensor:
        return coordinates

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        pass


DOMAINS: list[Any] = [Unbounded, Box]  # The first that suits the bounds is taken.


def make_domain(space: Space, lower: Any, upper: Any, sigma: torch.Tensor, dtype: torch.dtype) -> Domain:
    """`sigma` is float64 on the host, and `dtype` is that of the search."""
    low = space.each("lower", -math.inf if lower is None else lower)
    high = space.each("upper", math.inf if upper is None else upper)
    kind = next(kind for kind in DOMAINS if kind.suits(low, high))
    return kind(space, low, high, sigma, dtype)
