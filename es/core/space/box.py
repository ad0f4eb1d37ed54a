"""Box bounds, by searching an unbounded space that folds onto the box.

The map is the identity inside the box, a parabola near each end, and mirrored beyond it, as in Hansen's
"BoxConstraintsLinQuadTransformation". An optimum on a bound thus becomes a smooth minimum. Our margins follow from the
box and from sigma, so they do not depend on the problem's units.
"""

from __future__ import annotations

import math

import torch

from es.core.errors import InputError
from es.core.space.parameters import Space


class Box:
    """Maps between points [..., space.size] and the unbounded coordinates [..., dimension] that a strategy searches.

    A coordinate whose ends are equal is not searched.
    """

    def __init__(
        self, space: Space, low: torch.Tensor, high: torch.Tensor, sigma: torch.Tensor, dtype: torch.dtype
    ) -> None:
        if len(wrong := ((low > high) | (low == math.inf) | (high == -math.inf)).nonzero()):
            at = int(wrong[0])
            raise InputError(f"coordinate {at} has no room: lower is {low[at]:g} and upper is {high[at]:g}")
        self.free: torch.Tensor | slice = slice(None)
        self.dimension = space.size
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
        self.widest: torch.Tensor | None = torch.where(self._high > self._low, (self._high - self._low) / 3, math.inf)

    @staticmethod
    def suits(low: torch.Tensor, high: torch.Tensor) -> bool:
        return True

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The margins depend on the first sigma, which a resumed search need not be given again."""
        return {"margin": self._margin}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self._margin = state["margin"].to(self._margin, copy=True)

    def to_points(self, coordinates: torch.Tensor) -> torch.Tensor:
        low, high, margin = self._low, self._high, self._margin
        floor, ceiling = low - margin, high + margin
        x, period = coordinates, 2 * (ceiling - floor)
        wraps = period.isfinite() & (period > 0)  # It is 0 if every coordinate is fixed.
        x = torch.where(wraps & ((x < floor) | (x > ceiling)), floor + (x - floor) % period, x)
        x = torch.where(x > ceiling, 2 * ceiling - x, torch.where(x < floor, 2 * floor - x, x))
        near_low, near_high = low + (x - floor).square() / (4 * margin), high - (ceiling - x).square() / (4 * margin)
        x = torch.where(x < low + margin, near_low, torch.where(x > high - margin, near_high, x)).clamp_(low, high)
        if isinstance(self.free, slice):
            return x
        return self._fixed.expand(*x.shape[:-1], -1).index_copy(-1, self.free, x)

    def to_coordinates(self, points: torch.Tensor) -> torch.Tensor:
        low, high, margin = self._low, self._high, self._margin
        x = points[..., self.free].clamp(low, high)
        near_low, near_high = (
            low - margin + 2 * (margin * (x - low)).sqrt(),
            high + margin - 2 * (margin * (high - x)).sqrt(),
        )
        return torch.where(x < low + margin, near_low, torch.where(x > high - margin, near_high, x))

    def nearest(self, point: torch.Tensor) -> torch.Tensor:
        inside = self._fixed.clone()
        inside[self.free] = point[self.free].to(inside).clamp(self._low, self._high)
        return inside.to(point)

    def off_the_folds(self, coordinates: torch.Tensor) -> torch.Tensor:
        """On a bound, the two members of a mirrored pair fold onto one point, and so show no slope."""
        return coordinates.clamp(self._low - self._margin / 2, self._high + self._margin / 2)


def _inward(space: Space, low: torch.Tensor, high: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The bounds in each tensor's own precision, rounded inward, so that rounding a member cannot cross them."""
    lows, highs = [], []
    for tensor, place in zip(space.tensors, space.places, strict=True):
        a, b = low[place].to(tensor.dtype), high[place].to(tensor.dtype)
        room = a < b
        lows.append(torch.where(room & (a < low[place]), a.nextafter(b), a).double())
        highs.append(torch.where(room & (b > high[place]), b.nextafter(a), b).double())
    return torch.cat(lows), torch.maximum(torch.cat(highs), torch.cat(lows))
