"""From the unbounded coordinates that a Gaussian strategy searches to the points that a user sees."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from es.core.errors import InputError
from es.core.space.parameters import Space
from es.core.space.variables import Variables


class Domain:
    """Maps coordinates [..., dimension] to points [..., space.size]. This class has no bounds, so they are the same."""

    free: torch.Tensor | slice = slice(None)  # the numbers of a point that are searched
    widest: torch.Tensor | None = None  # the largest deviation that makes sense in each coordinate
    _STATE: tuple[str, ...] = ()  # what a checkpoint holds, as for a strategy

    def __init__(self, dimension: int) -> None:
        self.dimension = dimension

    def to_points(self, coordinates: torch.Tensor) -> torch.Tensor:
        return coordinates

    def to_coordinates(self, points: torch.Tensor) -> torch.Tensor:
        return points

    def nearest(self, point: torch.Tensor) -> torch.Tensor:
        """The point itself if it is within the bounds, and else the nearest one that is."""
        return point

    def off_the_folds(self, coordinates: torch.Tensor) -> torch.Tensor:
        """The nearest coordinates at which the two members of a mirrored pair are different points."""
        return coordinates


class Box(Domain):
    """Bounds, by searching an unbounded space that folds onto the box. A coordinate whose ends are equal is left out.

    The map is the identity inside the box, a parabola near each end, and mirrored beyond it, as in Hansen's
    "BoxConstraintsLinQuadTransformation". An optimum on a bound thus becomes a smooth minimum. Our margins follow from
    the box and from sigma, so they do not depend on the problem's units.
    """

    _STATE = ("margin",)  # It depends on the first sigma, which a resumed search need not be given again.

    def __init__(
        self, space: Space, low: torch.Tensor, high: torch.Tensor, sigma: torch.Tensor, dtype: torch.dtype
    ) -> None:
        if len(wrong := ((low > high) | (low == math.inf) | (high == -math.inf)).nonzero()):
            at = int(wrong[0])
            raise InputError(f"coordinate {at} has no room: lower is {low[at]:g} and upper is {high[at]:g}")
        super().__init__(space.size)
        start, rounded = space.flat().cpu(), space.tensors[0].dtype
        if len(wrong := ((start < low.to(rounded)) | (start > high.to(rounded))).nonzero()):
            at = int(wrong[0])
            raise InputError(
                f"the start is outside the bounds: coordinate {at} is {start[at]:g}, not in [{low[at]:g}, {high[at]:g}]"
            )
        low, high = _inward(space, low, high)
        self._fixed = low.to(space.device, dtype)
        if (low == high).any():
            free = (low < high).nonzero()[:, 0] if (low < high).any() else torch.zeros(1, dtype=torch.long)
            low, high, sigma = low[free], high[free], sigma[free]
            self.free, self.dimension = free.to(space.device), len(free)
        margin = torch.minimum((high - low) / 20, sigma).clamp_min(torch.finfo(dtype).tiny)
        self._low, self._high, self._margin = (part.to(space.device, dtype) for part in (low, high, margin))
        # Wider than this, samples would wrap around the box and their order would say nothing.
        self.widest = torch.where(self._high > self._low, (self._high - self._low) / 3, math.inf)

    def to_points(self, coordinates: torch.Tensor) -> torch.Tensor:
        if coordinates.is_cpu:  # Most coordinates are far from the ends, and NumPy's calls are cheaper than torch's.
            low, high, margin = self._low.numpy(), self._high.numpy(), self._margin.numpy()
            values = coordinates.numpy().copy()
            near = np.nonzero((values < low + margin) | (values > high - margin))
            if len(columns := near[-1]):
                with np.errstate(all="ignore"):  # An infinite end gives NaN in the branch that is not taken.
                    values[near] = _folded(np, values[near], low[columns], high[columns], margin[columns])
            x = torch.from_numpy(values)
        else:
            x = _folded(torch, coordinates, self._low, self._high, self._margin)
        if isinstance(self.free, slice):
            return x
        return self._fixed.expand(*x.shape[:-1], -1).index_copy(-1, self.free, x)

    def to_coordinates(self, points: torch.Tensor) -> torch.Tensor:
        low, high, margin = self._low, self._high, self._margin
        x = points[..., self.free].clamp(low, high)
        near_low = low - margin + 2 * (margin * (x - low)).sqrt()
        near_high = high + margin - 2 * (margin * (high - x)).sqrt()
        return torch.where(x < low + margin, near_low, torch.where(x > high - margin, near_high, x))

    def nearest(self, point: torch.Tensor) -> torch.Tensor:
        inside = self._fixed.clone()
        inside[self.free] = point[self.free].to(inside).clamp(self._low, self._high)
        return inside.to(point)

    def off_the_folds(self, coordinates: torch.Tensor) -> torch.Tensor:
        """On a bound, the two members of a mirrored pair fold onto one point, and so show no slope."""
        return coordinates.clamp(self._low - self._margin / 2, self._high + self._margin / 2)


def _folded(xp: Any, x: Any, low: Any, high: Any, margin: Any) -> Any:
    """The map of `Box`, on arrays of the library `xp`."""
    floor, ceiling = low - margin, high + margin
    period = 2 * (ceiling - floor)
    wraps = xp.isfinite(period) & (period > 0)  # It is 0 if every coordinate is fixed.
    x = xp.where(wraps & ((x < floor) | (x > ceiling)), floor + (x - floor) % period, x)
    x = xp.where(x > ceiling, 2 * ceiling - x, xp.where(x < floor, 2 * floor - x, x))
    near_low, near_high = low + (x - floor) ** 2 / (4 * margin), high - (ceiling - x) ** 2 / (4 * margin)
    return xp.where(x < low + margin, near_low, xp.where(x > high - margin, near_high, x)).clip(low, high)


def _inward(space: Space, low: torch.Tensor, high: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The bounds in each tensor's own precision, rounded inward, so that rounding a member cannot cross them."""
    lows, highs = [], []
    for tensor, place in zip(space.tensors, space.places, strict=True):
        a, b = low[place].to(tensor.dtype), high[place].to(tensor.dtype)
        room = a < b
        lows.append(torch.where(room & (a < low[place]), a.nextafter(b), a).double())
        highs.append(torch.where(room & (b > high[place]), b.nextafter(a), b).double())
    return torch.cat(lows), torch.maximum(torch.cat(highs), torch.cat(lows))


def make_domain(space: Space, lower: Any, upper: Any, sigma: torch.Tensor, dtype: torch.dtype) -> Domain:
    """`sigma` is float64 on the host, and `dtype` is that of the search."""
    if isinstance(space, MixedSpace):
        if lower is not None or upper is not None:
            raise InputError("lower and upper are for a vector: each variable of a space has its own low and high")
        return MixedDomain(space.variables, sigma)
    low = space.each("lower", -math.inf if lower is None else lower)
    high = space.each("upper", math.inf if upper is None else upper)
    is_unbounded = ((low == -math.inf) & (high == math.inf)).all()
    return Domain(space.size) if is_unbounded else Box(space, low, high, sigma, dtype)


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


class MixedDomain(Domain):
    """The coordinates are the numeric variables on their unit scales. Choices are left as they are at the start.

    Real numbers fold at their ends. Integers do not: all that lies beyond an end stands for that end.
    A space with no numeric variable gets one coordinate that has no effect, as a Gaussian needs one.
    """

    _STATE = ("unit",)

    def __init__(self, variables: Variables, sigma: torch.Tensor) -> None:
        self._variables = variables
        self._count = len(variables.numeric)
        self.free = torch.from_numpy(variables.numeric) if self._count else slice(0, 1)
        super().__init__(max(self._count, 1))
        is_real = torch.from_numpy(~variables.is_integer) if self._count else torch.tensor([False])
        low, high = torch.where(is_real, 0.0, -math.inf).double(), torch.where(is_real, 1.0, math.inf).double()
        self._unit = Box(Space(np.zeros(self.dimension)), low, high, sigma[self.free], torch.float64)
        self.widest = torch.full_like(low, 1 / 3)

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
