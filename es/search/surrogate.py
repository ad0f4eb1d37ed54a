"""The linear-quadratic model of Hansen 2019, "A Global Surrogate Assisted CMA-ES"."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy.linalg import lapack

from es.core.errors import InputError
from es.core.space.domains import Unbounded
from es.search.loop import Direct
from es.search.plan import as_rows
from es.strategies.cmaes import CMAES

_MOST_TERMS = 2000  # A full quadratic has more from 62 variables on. Those get squares, and no products.
_SPARE = 1.1  # points for each term of a model, at the least
_HEAVIEST = 20  # the weight of the best point, beside 1 for the worst
_KEPT = 0.75  # the best share of the points, to which a model is fitted
_REACH = 10  # deviations of the points, beyond which a model's optimum is not followed
_RIDGE = 1e-13


class Surrogate:
    """Least squares on the latest points: linear, then with squares, then with all products, as they allow.

    An input has `numeric` numbers, and then indicators, which enter linearly. Every measure gets a model.
    """

    def __init__(self, numeric: int, indicators: int, population: int) -> None:
        self._numeric = numeric
        self._pairs = np.triu_indices(numeric)
        linear = 1 + numeric + indicators
        self._sizes = [linear, linear + numeric, linear + len(self._pairs[0])]
        if self._sizes[-1] > _MOST_TERMS:
            self._sizes.pop()
        self._capacity = max(population, 2 * self._sizes[-1])
        self.inputs = np.zeros((0, numeric + indicators))
        self.measures = np.zeros((0, 1))
        self._known_terms: np.ndarray | None = None  # of the inputs, while the basis stays

    def renew_basis(self) -> None:
        """At the next fit. The basis only conditions the equations, so one serves for a whole generation."""
        self._known_terms = None

    def add(self, inputs: np.ndarray, measures: np.ndarray) -> None:
        """The last that is added is the last to be forgotten."""
        earlier = self.measures.reshape(-1, measures.shape[1])
        self.inputs = np.concatenate([self.inputs, inputs])[-self._capacity :]
        self.measures = np.concatenate([earlier, measures])[-self._capacity :]
        if self._known_terms is not None:
            self._known_terms = np.concatenate([self._known_terms, self._terms(inputs)])[-self._capacity :]

    def fit(self, costs_of: Callable[[np.ndarray], np.ndarray]) -> None:
        count = len(self.inputs)
        degree = sum(count >= _SPARE * size for size in self._sizes[1:])
        kept = min(count, max(int(_KEPT * count), int(_SPARE * self._sizes[degree]) + 1))
        best = costs_of(self.measures).argsort(kind="stable")[:kept]
        if self._known_terms is None or degree != self._degree:
            numbers = self.inputs[best, : self._numeric]
            self._degree: int = degree
            self._origin, self._whitening = numbers[0], self._whitening_of(numbers)
            self._known_terms = self._terms(self.inputs)
        measures = self.measures[best]
        self._best, self._offset = self.inputs[best[0], : self._numeric], measures[0]

        weights = np.arange(kept)[:, None] * ((1 - _HEAVIEST) / (kept - 1)) + _HEAVIEST
        terms = self._known_terms[best] * weights
        gram = terms.T @ terms
        gram.flat[:: len(gram) + 1] += _RIDGE * gram.trace()
        _, self._coefficients, trouble = lapack.dposv(gram, terms.T @ ((measures - self._offset) * weights))
        if trouble or not np.isfinite(self._coefficients).all():
            self._coefficients = np.zeros_like(self._coefficients)

    def _whitening_of(self, numbers: np.ndarray) -> np.ndarray:
        """It keeps the equations well conditioned. Only a full model is the same after a rotation."""
        centred = numbers - numbers.mean(0)
        deviations = np.sqrt(np.einsum("ij,ij->j", centred, centred) / len(centred))
        scales = 1 / np.where(deviations > 0, deviations, 1)
        if self._degree < 2:
            return np.diag(scales)
        centred *= scales
        variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
        return scales[:, None] * axes / np.sqrt(variances.clip(min=1e-14))

    def _terms(self, inputs: np.ndarray) -> np.ndarray:
        z = (inputs[:, : self._numeric] - self._origin) @ self._whitening
        parts = [np.ones((len(z), 1)), z, inputs[:, self._numeric :]]
        if self._degree:
            parts.append(z * z if self._degree == 1 else z[:, self._pairs[0]] * z[:, self._pairs[1]])
        return np.concatenate(parts, 1)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self._terms(inputs) @ self._coefficients + self._offset

    def lowest(self) -> np.ndarray:
        """The numeric inputs at which the model's cost is lowest, or a point downhill if it has no minimum."""
        n, coefficients = self._numeric, self._coefficients[:, 0]
        slope, hessian = coefficients[1 : n + 1], np.zeros((n, n))
        if self._degree:
            hessian[np.diag_indices(n) if self._degree == 1 else self._pairs] = coefficients[self._sizes[0] :]
        hessian = hessian + hessian.T
        curvatures, axes = np.linalg.eigh(hessian)
        slope = (slope + (self._best - self._origin) @ self._whitening @ hessian) @ axes  # at the best point
        curvatures = np.maximum(curvatures, np.sqrt(slope @ slope) / (_REACH * n**0.5) + 1e-300)
        return self._best + np.linalg.solve(self._whitening.T, axes @ (-slope / curvatures))


def rank_agreement(a: np.ndarray, b: np.ndarray) -> float:
    """Kendall's tau-b. SciPy's spends a hundred times as long on so few numbers, for a p-value."""
    first, second = np.sign(a[:, None] - a).ravel(), np.sign(b[:, None] - b).ravel()
    return float(first @ second / max(np.sqrt((first @ first) * (second @ second)), 1))


Costs = Callable[[np.ndarray], np.ndarray]  # of rows of coordinates

_WIDTH = 0.05  # of a difference, in roots of the precision
_LONGEST_STEP = 3
_OF_THE_WAY = 0.01  # A step may also be this share of the way so far, since the unit may be far too small.
_LEAST_GAIN = 1e-9  # of the latest steps, as a share of all steps'
_OPTIMISM = 1e6  # BFGS soon mends a curvature that it took for too low, and is slow to mend one that is too high.
_TRIES = 10  # of a line search


def descend(costs: Costs, x: np.ndarray, precision: float) -> Iterator[float]:
    """Yields the cost after each step, until the steps gain nothing.

    A coordinate's unit is the expected distance to the optimum. `precision` is the epsilon of the points' type.
    Differences are one-sided until their error stalls the search, and central from then on.
    """
    n, cost = len(x), float(costs(x[None])[0])
    start, history = x, [cost]
    inverse: np.ndarray | None = None  # of the Hessian
    before: tuple[np.ndarray, np.ndarray] | None = None  # the last point, and its slope
    is_central = False
    while math.isfinite(cost):
        widths = _WIDTH * math.sqrt(precision) * np.maximum(1, abs(x))
        probes = np.diag(widths)
        if is_central:
            ahead, behind = costs(np.concatenate([x + probes, x - probes])).reshape(2, n)
        else:
            ahead, behind = costs(x + probes), np.full(n, cost)
        if not np.isfinite([ahead, behind]).all():
            return
        slope = (ahead - behind) / (widths * (1 + is_central))
        if not 0 < slope @ slope < math.inf:
            return
        if before is not None:
            inverse = _updated(inverse, x - before[0], slope - before[1])
        direction = -slope * math.sqrt(n / (slope @ slope)) if inverse is None else -inverse @ slope
        longest = max(_LONGEST_STEP, _OF_THE_WAY * abs(x - start).max())
        direction /= max(1, math.sqrt(direction @ direction / n) / longest)
        length, cost = _line_search(costs, x, cost, direction, float(slope @ direction))
        before, x = (x, slope), x + length * direction
        history.append(cost)
        yield cost
        if abs(length * direction).max() < 10 * widths.max():
            if is_central or len(history) == 2:
                return
            is_central, before = True, None
        latest = 5 + n // 2
        if len(history) > 2 * latest and history[-latest - 1] - cost < _LEAST_GAIN * (history[0] - cost):
            return


def _updated(inverse: np.ndarray | None, step: np.ndarray, change: np.ndarray) -> np.ndarray | None:
    curvature = float(step @ change)
    if not curvature > 1e-10 * math.sqrt((step @ step) * (change @ change)):
        return inverse
    if inverse is None:
        inverse = np.eye(len(step)) * _OPTIMISM * (step @ step) / curvature
    mapped = inverse @ change
    across = np.outer(step, mapped)
    return inverse + ((1 + change @ mapped / curvature) * np.outer(step, step) - across - across.T) / curvature


def _line_search(costs: Costs, x: np.ndarray, cost: float, direction: np.ndarray, slope: float) -> tuple[float, float]:
    """The best length that parabolas through the start lead to, and its cost. The length is 0 if none is better."""
    best, length = (0.0, cost), 1.0
    for _ in range(_TRIES):
        tried = float(costs((x + length * direction)[None])[0])
        if tried < best[1]:
            best = length, tried
        elif best[0]:
            break
        bend = tried - cost - slope * length
        factor = -slope * length / (2 * bend) if bend > 0 else math.inf
        if best[0] and abs(factor - 1) < 0.5:
            break
        length *= min(max(factor, 0.03), 4)
    return best


_TRUSTED = 0.85  # Kendall's tau between the model and the latest evaluations
_LATEST = 15  # evaluations, at the least
_MOST_VARIABLES = 1000


class Modelled(Direct):
    """Where all variables are real and there are no constraints, each run begins with a local search."""

    strategy: CMAES

    def _begin_run(self) -> None:
        super()._begin_run()
        variables, domain = self.plan.variables, self.strategy.search_domain
        numeric, counts = (domain.dimension, []) if variables is None else (len(variables.numeric), variables.counts)
        indicators = sum(counts) - len(counts)
        if numeric + indicators > _MOST_VARIABLES:
            raise InputError(f'the method "lq" takes at most {_MOST_VARIABLES:,} variables and options: use "cma"')
        self._model = Surrogate(numeric, indicators, self.strategy.settings()["population"])
        is_real = variables is None or not (counts or variables.is_integer.any() or numeric == 0)
        self._follows_slopes = is_real and not self.plan.is_constrained
        self._descent = self._descend() if self._follows_slopes else iter(())

    def _descend(self) -> Iterator[float]:
        """From the start at first, and after a restart from a random member.

        CMA-ES is not told where it ends, which would draw the whole search into that basin.
        """
        strategy, domain, like = self.strategy, self.strategy.search_domain, self.plan.space.tensors[0]
        start = strategy.space.flat() if self.ledger.count <= 1 else strategy.ask().members(0, range(1))[0]
        self.ledger.measure(as_rows(start)[None])
        origin = as_rows(domain.off_the_folds(domain.to_coordinates(start.double())))
        units = as_rows(torch.as_tensor(strategy.coordinate_deviations()))

        def costs(x: np.ndarray) -> np.ndarray:
            points = domain.to_points(torch.tensor(x * units, device=like.device))
            return self.ledger.measure(as_rows(points.to(like.dtype)))[:, 0]

        yield from descend(costs, origin / units, torch.finfo(like.dtype).eps)

    def step(self) -> list[str]:
        if (cost := next(self._descent, None)) is not None:
            self._lowest = min(self._lowest, cost)
            return []
        reasons = super().step()
        if self._follows_slopes and len(self._model.inputs) > 2:
            row = self._row_of(self._model.lowest())
            if abs(row).max() < torch.finfo(self.plan.space.tensors[0].dtype).max:
                self.strategy.inject(self.plan.points_of(row))
        return reasons

    def _inputs_of(self, rows: np.ndarray) -> np.ndarray:
        variables = self.plan.variables
        if variables is None:
            free = self.strategy.search_domain.free
            return rows[:, free if isinstance(free, slice) else free.tolist()]
        chosen = zip(variables.choices, variables.counts, strict=True)
        indicators = [rows[:, column, None] == np.arange(1, count) for column, count in chosen]
        return np.concatenate([variables.to_unit(rows[:, variables.numeric]), *indicators], 1)

    def _row_of(self, inputs: np.ndarray) -> np.ndarray:
        """The nearest point within the bounds."""
        variables, domain = self.plan.variables, self.strategy.search_domain
        if variables is None and isinstance(domain, Unbounded):
            return inputs
        row = self.plan.space.flat().double()
        row[domain.free] = torch.tensor(inputs if variables is None else variables.from_unit(inputs)).to(row)
        return as_rows(domain.nearest(row))

    def measure(self, rows: np.ndarray) -> np.ndarray:
        model, costs_of, inputs = self._model, self.lagrangian.costs, self._inputs_of(rows)
        measured: dict[int, np.ndarray] = {}
        wanted = max(self.plan.workers, int(1 + max(0.02 * len(rows), 4 - len(model.inputs))))
        order = (
            costs_of(model.predict(inputs)).argsort(kind="stable").tolist()
            if len(model.inputs) > 2
            else range(len(rows))
        )
        has_failed = False
        model.renew_basis()
        while True:
            chosen = [place for place in order if place not in measured][: wanted - len(measured)]
            measures = self.ledger.measure(rows[chosen])
            measured.update(zip(chosen, measures, strict=True))
            usable = [at for at, cost in enumerate(measures[:, 0].tolist()) if cost < math.inf][::-1]
            has_failed = has_failed or len(usable) < len(chosen)
            model.add(inputs[[chosen[at] for at in usable]], measures[usable])
            has_model = len(model.inputs) > 2
            if has_model:
                model.fit(costs_of)
            if len(measured) == len(rows):
                return np.array([measured[place] for place in range(len(rows))])
            # The model knows nothing of where the function fails, so after a failure it is not trusted.
            if has_model and not has_failed:
                latest = max(_LATEST, int(min(1.2 * len(measured), 0.75 * len(rows))))
                predicted = model.predict(np.concatenate([inputs, model.inputs[-latest:]]))
                costs = costs_of(predicted)
                if rank_agreement(costs[len(rows) :], costs_of(model.measures[-latest:])) >= _TRUSTED:
                    return self._anchored(predicted[: len(rows)], measured)
                order = costs[: len(rows)].argsort(kind="stable").tolist()
            wanted += max(self.plan.workers, math.ceil(wanted / 2))

    def _anchored(self, predicted: np.ndarray, measured: dict[int, np.ndarray]) -> np.ndarray:
        """The reasons to stop read these costs, so the lowest is made one that was measured."""
        if not self.plan.is_constrained:
            predicted += min(one[0] for one in measured.values()) - predicted.min()
        return predicted
