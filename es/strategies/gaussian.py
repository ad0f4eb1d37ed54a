"""What the strategies with Gaussian members share: the mean, sigma, bounds, stopping and saving."""

from __future__ import annotations

import math
from abc import abstractmethod
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch

from es.core.batches import fingerprint
from es.core.errors import InputError, NonFiniteError, check_integer, check_number
from es.core.noise.signs import upload
from es.core.population import GaussianPopulation, Transform
from es.core.space.domains import Domain, make_domain
from es.core.space.parameters import Space, working_dtype
from es.strategies.base import MAX_POPULATION, Control, Strategy, check_pairs

FLAT_GENERATIONS = 10
_LONGEST_WINDOW = 1000
_KEPT = 20_000
_ROUNDING = 2e-15  # of a cost, as a share of it
_SETTLED = 1e-12  # of the first range
_GROWTH_LIMIT = 1e20
_NARROW = 1e-6  # of the search's extent
_NARROWEST = 1e-30  # No units differ so much, so the coordinates that are still wide have no effect.
_MOST_STARTS = 100  # the default sigma, in sizes of the start
_WIDENING = 4  # of sigma, in a generation that shows nothing


class GaussianStrategy(Strategy[GaussianPopulation]):
    """A member is `centre + sigma * scale * shape(z)` for standard normal z, folded into the bounds.

    Args:
        subject: a module, whose parameters with `requires_grad` are searched in place, or a start vector.
        population: members per generation.
        sigma: the standard deviation at the start: one number, or one a coordinate. By default 0.02 for a module
            and 0.5 for a vector of ordinary size. With bounds, at most a third of their distance is used.
        lower, upper: bounds: one number or one a coordinate, and may be infinite or equal.
        tolfun: stop when recent losses differ by less than this. By default, a rule that holds in any units.
        tolx: stop when every standard deviation is this share of the first, and of the way that the mean has gone.
        maximize: whether higher losses are better.
        seed: fixes all the noise, from 0 to 2^64 - 1.

    A subclass implements `_adapt`, and names what it learns in `_STATE`: docs/extending.md has an example.
    State tensors are replaced, never written to, because populations keep references to them.
    """

    _MIRRORED: ClassVar[bool] = False
    _ALWAYS_DOUBLE: ClassVar[bool] = False
    _STATE: ClassVar[tuple[str, ...]] = (
        "centre",
        "seen",
        "sigma",
        "scale",
        "start_deviations",
        "history",
        "box",
        "origin",
        "waiting_points",
    )
    sigma = Control()
    """The overall step size. It starts as the largest coordinate's sigma, and setting it scales them all."""

    def __init__(
        self,
        subject: Any,
        /,
        *,
        population: int | None = None,
        sigma: Any = None,
        lower: Any = None,
        upper: Any = None,
        tolfun: float | None = None,
        tolx: float = 1e-11,
        maximize: bool = False,
        seed: int = 0,
    ) -> None:
        super().__init__(subject, seed=seed, maximize=maximize)
        space = self.space
        sigmas = space.each("sigma", default_sigma(space) if sigma is None else sigma)
        if not (sigmas.isfinite() & (sigmas > 0)).all():
            raise InputError("sigma must be finite and above 0 in every coordinate; equal bounds hold one fixed")
        self._seen = space.flat()  # the weights as we last left them
        dtype = torch.float64 if self._ALWAYS_DOUBLE else working_dtype(self._seen.dtype)
        self._box = make_domain(space, lower, upper, sigmas, dtype)
        self._bounds = fingerprint([space.each("a bound", b) for b in (lower, upper) if b is not None])
        self._n = self._box.dimension
        default = self._default_population()
        self._size = check_integer("population", default if population is None else population, 2, MAX_POPULATION)
        if self._MIRRORED:
            check_pairs(self._size)
        self._centre = self._centre_for(self._seen.to(dtype))
        self._origin = self._centre if space.module is None else None
        sigmas = sigmas.to(space.device, dtype)[self._box.free]
        self._start_deviations = sigmas if self._box.widest is None else sigmas.minimum(self._box.widest)
        self._set_deviations(self._start_deviations)
        self._tolx = check_number("tolx", tolx, zero=True)
        tolfun = None if tolfun is None else check_number("tolfun", tolfun, zero=True)
        self._history = History(self._n, self._size, tolfun)
        self._begin()

    def _default_population(self) -> int:
        return 4 + int(3 * math.log(self._n))

    def _begin(self) -> None:
        """Make the subclass's constants and first state."""

    def _shape(self) -> Transform | None:
        """A linear map of rows z, bound to the present state. None leaves them as they are."""
        return None

    def _unshape(self, y: torch.Tensor) -> torch.Tensor:
        """The inverse of `_shape`. A class with a shape of its own needs this to take injected points."""
        return y

    def _shape_deviations(self) -> Any:
        """The standard deviation of each coordinate of `shape(z)`: one number, or a `lean` array."""
        return 1.0

    @abstractmethod
    def _adapt(self, population: GaussianPopulation, costs: np.ndarray) -> None:
        """Replace the centre and the rest of the state. The costs are not all equal."""

    @property
    def history(self) -> History:
        return self._history

    @property
    def search_domain(self) -> Domain:
        return self._box

    def coordinate_deviations(self) -> Any:
        """The standard deviation of each coordinate of the domain, as a `lean` array."""
        return self._sigma * self._shape_deviations() * lean(self._scale)

    def inject(self, x: Any) -> None:
        """Make `x` a member of the next population that is asked for. Points beyond its size wait for later ones."""
        kind, base = type(self), GaussianStrategy
        if self._MIRRORED or (kind._shape is not base._shape and kind._unshape is base._unshape):
            super().inject(x)
        if self.space.module is not None:
            raise InputError("inject is for a search of a vector or of variables, not of a module")
        self._keep_waiting(x, self._box)

    def _normals_of(self, points: torch.Tensor) -> torch.Tensor:
        """A far point is evaluated as it is, and learnt from as if it were near (Hansen 2011, arXiv:1110.4181)."""
        steps = lean(self._box.to_coordinates(points.to(self._centre.dtype))) - lean(self._centre)
        z = self._unshape(tensor((steps / (self._sigma * lean(self._scale))).clip(-1e15, 1e15)))
        longest = math.sqrt(self._n) + 2 * self._n / (self._n + 2)
        return z * (longest / z.norm(dim=1, keepdim=True)).clamp_(max=1)

    def _set_deviations(self, deviations: torch.Tensor) -> None:
        deviations = deviations.clamp(*_limits(deviations.dtype))
        self._sigma: float = float(deviations.max())
        self._scale = deviations / self._sigma

    def _centre_for(self, mean: torch.Tensor) -> torch.Tensor:
        centre = self._box.to_coordinates(mean)
        return self._box.off_the_folds(centre) if self._MIRRORED else centre

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return upload(values, self._centre.device).to(self._centre.dtype)

    def _sample(self) -> GaussianPopulation:
        # Someone else may have written to a module. A vector is ours alone, once a Trainer has aligned it.
        shared = self.space.module is not None or self.generation == 0
        if shared and not torch.equal(live := self.space.flat(), self._seen):
            changed = (live != self._seen)[self._box.free]
            self._centre = torch.where(changed, self._centre_for(live.to(self._centre.dtype)), self._centre)
            self._seen = live
        distribution = self._box, self._centre, self._sigma, self._scale, self._shape()
        population = GaussianPopulation(
            self.space, self._size, self.seed, self.generation, *distribution, self._MIRRORED
        )
        if self._waiting_points:
            points = torch.stack(self._waiting_points[: self._size])
            population.given = points, self._normals_of(points)
        return population

    def _update(self, population: GaussianPopulation, costs: np.ndarray) -> None:
        before = self._centre
        if shows_a_way := np.count_nonzero(costs != costs[0]):
            self._adapt_or_undo(population, costs)
        self._waiting_points = self._waiting_points[population.given_count :]
        self._history.add(costs)
        least, most = _limits(before.dtype)
        self._sigma = min(max(self._sigma, least), most)
        # Until a function of a vector has shown any difference, sigma may be far too small for its units.
        is_blind = self.generation < FLAT_GENERATIONS and not self._history.has_varied()
        if is_blind and self.space.module is None and "sigma" not in self._CONTROLS:
            self._sigma *= _WIDENING
        if self._box.widest is not None:
            self._scale = self._scale.minimum(tensor(lean(self._box.widest) / (self._sigma * self._shape_deviations())))
        # If the centre has not moved, the round trip through the box would still move the last bits.
        if shows_a_way and (self._box.widest is None or not torch.equal(before, self._centre)):
            self.space.assign_flat(self._box.to_points(self._centre))
            if self.space.module is not None:
                self._seen = self.space.flat()

    def _adapt_or_undo(self, population: GaussianPopulation, costs: np.ndarray) -> None:
        attributes = dict(vars(self))
        try:
            self._adapt(population, costs)
            if not math.isfinite(abs(lean(self._centre)).max() + self._sigma):
                raise NonFiniteError(
                    f"the update of generation {self.generation} is NaN or infinite, so nothing was changed: check "
                    "that it allows for a failed member's cost, which is infinite"
                )
        except BaseException:
            vars(self).update(attributes)
            raise

    def _travelled(self) -> float:
        """How far the mean has gone, in first deviations, up to 1. Less means that they were too large."""
        if self._origin is None:
            return 1.0
        way = abs(lean(self._centre) - lean(self._origin)) / lean(self._start_deviations)
        return min(max(float(way.max()), 1 / _GROWTH_LIMIT), 1.0)

    def stop(self) -> dict[str, float]:
        centre, deviations = lean(self._centre), self.coordinate_deviations()
        growths = deviations / lean(self._start_deviations)
        least, growth = float(growths.min()), float(growths.max())
        travelled = self._travelled() if least < max(_NARROW, self._tolx) else 1.0  # Before that it decides nothing.
        width = growth / travelled
        reasons = self._history.reasons(is_narrow=width < _NARROW or least / travelled < _NARROWEST)
        if width < self._tolx:
            reasons["tolx"] = width
        if growth > _GROWTH_LIMIT:
            reasons["diverged"] = growth
        if centre[0] + 0.2 * deviations[0] == centre[0] and (centre + 0.2 * deviations == centre).all():
            reasons["noeffect"] = self._sigma
        return reasons

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"population": self._size, "checksum of the bounds": self._bounds}


def default_sigma(space: Space) -> Any:
    """For a vector 0.5, unless the start is so small that this would dwarf it, or so large that it is rounded away."""
    if space.module is not None:
        return 0.02
    start = space.flat()
    sizes = start.double().abs()
    usual = min(0.5, _MOST_STARTS * float(sizes.max()) or 0.5)
    return (sizes * torch.finfo(working_dtype(start.dtype)).eps ** 0.5).clamp(min=usual)


@cache
def _limits(dtype: torch.dtype) -> tuple[float, float]:
    """The range of sigma in which nothing overflows, however long a search runs."""
    info = torch.finfo(dtype)
    return info.tiny**0.75, info.max**0.75


class History:
    """Each generation's best and median cost, and the reasons to stop that follow (Hansen 2016, appendix B.3).

    Without a `tolfun`, no reason depends on the costs' units.
    """

    _STATE = ("best", "median", "range", "flat", "first_range")

    def __init__(self, dimension: int, population: int, tolfun: float | None) -> None:
        self._tolfun = tolfun
        self._window = min(10 + math.ceil(30 * dimension / population), _LONGEST_WINDOW)
        self._patience = 120 + math.ceil(100 * dimension**1.5 / population)
        self._best: list[float] = []
        self._median: list[float] = []
        self._range, self._flat = math.inf, 0
        self._first_range = 0.0  # of finite costs, in the first generation where it was more than rounding

    def add(self, costs: np.ndarray) -> None:
        ordered = sorted(costs.tolist())
        self._best.append(ordered[0])
        self._median.append(ordered[len(ordered) // 2])
        del self._best[:-_KEPT], self._median[:-_KEPT]
        self._range = ordered[-1] - ordered[0]
        if not self._first_range:
            finite_range = float(np.ptp(costs[np.isfinite(costs)]))
            self._first_range = finite_range if finite_range > self._rounding() else 0.0
        self._flat = self._flat + 1 if self._range == 0 else 0

    def has_varied(self) -> bool:
        return self._first_range > 0

    def spread(self) -> float:
        """How far the costs of this generation and the best of the last ten lie apart."""
        recent = self._best[-10:]
        return max(self._range, max(recent) - min(recent)) if len(recent) == 10 else math.inf

    def _rounding(self) -> float:
        return _ROUNDING * abs(self._best[-1]) if self._best else 0.0

    def _has_settled(self, spread: float, is_narrow: bool) -> bool:
        """The first range may be huge, as on an exponential, so it is a measure only once the search is narrow."""
        if self._tolfun is not None:
            return spread < self._tolfun
        return spread <= self._rounding() or (is_narrow and spread < _SETTLED * self._first_range)

    def reasons(self, is_narrow: bool) -> dict[str, float]:
        reasons: dict[str, float] = {}
        window = self._best[-self._window :]
        spread = min(self.spread(), max(window) - min(window) if len(window) == self._window else math.inf)
        if self._has_settled(spread, is_narrow):
            reasons["tolfun"] = spread
        if self._flat >= FLAT_GENERATIONS:
            reasons["flat"] = self._flat
        length = max(self._patience, len(self._best) // 5)
        if len(self._best) >= length and len(self._best) % 5 == 0:
            part = length * 3 // 10
            if all(np.median(h[-part:]) >= np.median(h[-length : part - length]) for h in (self._best, self._median)):
                reasons["stagnation"] = length
        return reasons


def lean(values: torch.Tensor) -> Any:
    """A NumPy view of a tensor on the host, as an operation on ten numbers takes NumPy a fifth of torch's time.

    A tensor on any other device stays as it is.
    """
    return values.numpy() if values.is_cpu else values


def tensor(values: Any) -> torch.Tensor:
    """The inverse of `lean`."""
    return values if isinstance(values, torch.Tensor) else torch.from_numpy(values)
