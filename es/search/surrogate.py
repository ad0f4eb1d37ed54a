"""lq-CMA-ES, from Hansen 2019, "A Global Surrogate Assisted CMA-ES", with a local search before each run."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.linalg import lapack

from es.core.errors import InputError
from es.core.population import as_rows
from es.search.loop import SearchLoop
from es.strategies.base import Strategy
from es.strategies.cmaes import CMAES

Costs = Callable[[np.ndarray], np.ndarray]  # one for each row

_TRUSTED = 0.85  # Kendall's tau between the model and the latest evaluations
_LATEST = 15  # evaluations, at the least
_MOST_VARIABLES = 1000


class SurrogateSearch(SearchLoop):
    """A model ranks each generation, once a few evaluations have confirmed it.

    Where all variables are real and there are no constraints, each run begins with a local search.
    """

    _STATE = (*SearchLoop._STATE, "model", "descent", "workers")
    _strategy: CMAES
    _workers = 0  # that the search began with. It evaluates at least so many points at a time.

    def _begin_run(self, strategy: Strategy[Any]) -> None:
        super()._begin_run(strategy)
        variables, domain = self._plan.variables, self._strategy.search_domain
        numeric, counts = (domain.dimension, []) if variables is None else (len(variables.numeric), variables.counts)
        indicators = sum(counts) - len(counts)
        if numeric + indicators > _MOST_VARIABLES:
            raise InputError(f'the method "lq" takes at most {_MOST_VARIABLES:,} variables and options: use "cma"')
        self._workers = self._workers or self._plan.workers
        self._model = QuadraticModel(numeric, indicators, self._population)
        self._descent = Descent(torch.finfo(self._plan.space.tensors[0].dtype).eps)
        is_real = variables is None or not (counts or variables.is_integer.any() or numeric == 0)
        self._follows_slopes = is_real and not self._plan.is_constrained

    def _generation(self) -> list[str]:
        if self._follows_slopes and not self._descent.is_over and self._descend():
            self._lowest = min(self._lowest, self._descent.costs[-1])
            return []
        reasons = super()._generation()
        if self._follows_slopes and len(self._model.inputs) > 2:
            row = self._row_of(self._model.lowest())
            if abs(row).max() < torch.finfo(self._plan.space.tensors[0].dtype).max:
                self._strategy.inject(self._plan.points_of(row))
        self._model.renew_basis()
        return reasons

    def _descend(self) -> bool:
        """Try a step of the local search. It begins at the start, or after a restart at a random member.

        CMA-ES is not told where it ends, which would draw the whole search into that basin.
        """
        strategy, log, like = self._strategy, self._log, self._plan.space.tensors[0]
        domain, units = strategy.search_domain, as_rows(torch.as_tensor(strategy.coordinate_deviations()))

        def costs_at(x: np.ndarray) -> np.ndarray:
            points = domain.to_points(torch.tensor(x * units, device=like.device))
            return log.measure(as_rows(points.to(like.dtype)))[:, 0]

        if not self._descent.costs:
            start = strategy.space.flat() if log.count <= 1 else strategy.ask().members(0, range(1))[0]
            log.measure(as_rows(start)[None])
            origin = as_rows(domain.off_the_folds(domain.to_coordinates(start.double())))
            self._descent.begin(costs_at, log.agreed(origin / units))
        return self._descent.step(costs_at, log.agreed)

    def _inputs_of(self, rows: np.ndarray) -> np.ndarray:
        variables = self._plan.variables
        if variables is None:
            free = self._strategy.search_domain.free
            return rows[:, free if isinstance(free, slice) else free.tolist()]
        chosen = zip(variables.choices, variables.counts, strict=True)
        indicators = [rows[:, column, None] == np.arange(1, count) for column, count in chosen]
        return np.concatenate([variables.to_unit(rows[:, variables.numeric]), *indicators], 1)

    def _row_of(self, inputs: np.ndarray) -> np.ndarray:
        """The nearest point within the bounds."""
        variables, domain = self._plan.variables, self._strategy.search_domain
        if domain.widest is None and len(inputs) == self._plan.space.size:  # There are none.
            return inputs
        row = self._plan.space.flat().double()
        row[domain.free] = torch.tensor(inputs if variables is None else variables.from_unit(inputs)).to(row)
        return as_rows(domain.nearest(row))

    def _measure(self, rows: Any) -> np.ndarray:
        """Evaluate the members that the model finds best, and then more, until it ranks the latest points well."""
        log, model, costs_of, inputs = self._log, self._model, self._lagrangian.costs, self._inputs_of(rows)
        measured: dict[int, np.ndarray] = {}
        wanted = max(self._workers, int(1 + max(0.02 * len(rows), 4 - len(model.inputs))))
        costs = costs_of(model.predict(inputs)) if len(model.inputs) > 2 else np.zeros(len(rows))
        has_failed = False
        while True:
            order = costs[: len(rows)].argsort(kind="stable").tolist()
            chosen = log.agreed([place for place in order if place not in measured][: wanted - len(measured)])
            measures = log.measure(rows[chosen])
            measured.update(zip(chosen, measures, strict=True))
            usable = [at for at, cost in enumerate(measures[:, 0].tolist()) if cost < math.inf][::-1]
            has_failed = has_failed or len(usable) < len(chosen)
            model.add(inputs[[chosen[at] for at in usable]], measures[usable])
            has_model = len(model.inputs) > 2
            if has_model:
                model.fit(costs_of)
            if len(measured) == len(rows):
                return log.stacked([measured[place] for place in range(len(rows))])
            # The model knows nothing of where the function fails, so after a failure it is not trusted.
            if has_model and not has_failed:
                latest = max(_LATEST, int(min(1.2 * len(measured), 0.75 * len(rows))))
                predicted = model.predict(np.concatenate([inputs, model.inputs[-latest:]]))
                costs = costs_of(predicted)
                if log.agreed(_rank_agreement(costs[len(rows) :], costs_of(model.measures[-latest:]))) >= _TRUSTED:
                    predicted = predicted[: len(rows)]
                    if not self._plan.is_constrained:  # The reasons to stop read these, so the lowest must be real.
                        predicted += min(one[0] for one in measured.values()) - predicted.min()
                    return predicted
            wanted += max(self._workers, math.ceil(wanted / 2))


def _rank_agreement(a: np.ndarray, b: np.ndarray) -> float:
    """Kendall's tau-b. SciPy's spends a hundred times as long on so few numbers, for a p-value."""
    first, second = np.sign(a[:, None] - a).ravel(), np.sign(b[:, None] - b).ravel()
    return float(first @ second / max(np.sqrt((first @ first) * (second @ second)), 1))


_MOST_TERMS = 2000  # A full quadratic has more from 62 variables on. Those get squares, and no products.
_SPARE = 1.1  # points for each term of a model, at the least
_HEAVIEST = 20  # the weight of the best point, beside 1 for the worst
_KEPT = 0.75  # the best share of the points, to which a model is fitted
_REACH = 10  # deviations of the points, beyond which a model's optimum is not followed
_RIDGE = 1e-13


class QuadraticModel:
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
        """Have the next fit choose a new basis. It only conditions the equations, so one serves for a generation."""
        self._known_terms = None

    def add(self, inputs: np.ndarray, measures: np.ndarray) -> None:
        """The last that is added is the last to be forgotten."""
        earlier = self.measures.reshape(-1, measures.shape[1])
        self.inputs = np.concatenate([self.inputs, inputs])[-self._capacity :]
        self.measures = np.concatenate([earlier, measures])[-self._capacity :]
        if self._known_terms is not None:
            self._known_terms = np.concatenate([self._known_terms, self._terms(inputs)])[-self._capacity :]

    def fit(self, costs_of: Costs) -> None:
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


_WIDTH = 0.05  # of a difference, in roots of the precision
_LONGEST_STEP = 3
_OF_THE_WAY = 0.01  # A step may also be this share of the way so far, since the unit may be far too small.
_LEAST_GAIN = 1e-9  # of the latest steps, as a share of all steps'
_OPTIMISM = 1e6  # BFGS soon mends a curvature that it took for too low, and is slow to mend one that is too high.
_TRIES = 10  # of a line search


class Descent:
    """A local search: BFGS, with slopes from finite differences.

    A coordinate's unit is the expected distance to the optimum. `precision` is the epsilon of the points' type.
    Differences are one-sided until their error stalls the search, and central from then on.
    """

    def __init__(self, precision: float) -> None:
        self.costs: list[float] = []  # at the start, and after each step
        self.is_over = self._is_central = False
        self._precision = precision
        self._inverse: np.ndarray | None = None  # of the Hessian
        self._before: tuple[np.ndarray, np.ndarray] | None = None  # the last point, and its slope

    def begin(self, costs_at: Costs, x: np.ndarray) -> None:
        self._start = self._x = x
        self.costs.append(float(costs_at(x[None])[0]))

    def step(self, costs_at: Costs, agreed: Callable[[Any], Any]) -> bool:
        """Returns whether a step could be taken. `agreed` gives every worker the same result of a matrix product."""
        x, n, costs = self._x, len(self._x), self.costs
        widths = _WIDTH * math.sqrt(self._precision) * np.maximum(1, abs(x))
        if (slope := self._slope(costs_at, widths)) is None:
            self.is_over = True
            return False
        if self._before is not None:
            self._inverse = _updated(self._inverse, x - self._before[0], slope - self._before[1])
        direction = -slope * math.sqrt(n / (slope @ slope)) if self._inverse is None else -self._inverse @ slope
        longest = max(_LONGEST_STEP, _OF_THE_WAY * abs(x - self._start).max())
        direction = agreed(direction / max(1, math.sqrt(direction @ direction / n) / longest))
        length, cost = _line_search(costs_at, x, costs[-1], direction, agreed(float(slope @ direction)))
        self._before, self._x = (x, slope), x + length * direction
        costs.append(cost)
        if abs(length * direction).max() < 10 * widths.max():
            self.is_over = self._is_central or len(costs) == 2
            self._is_central, self._before = True, None
        latest = 5 + n // 2
        if len(costs) > 2 * latest and costs[-latest - 1] - cost < _LEAST_GAIN * (costs[0] - cost):
            self.is_over = True
        return True

    def _slope(self, costs_at: Costs, widths: np.ndarray) -> np.ndarray | None:
        """None where the function fails or is flat."""
        x, cost, probes = self._x, self.costs[-1], np.diag(widths)
        if not math.isfinite(cost):
            return None
        if self._is_central:
            ahead, behind = costs_at(np.concatenate([x + probes, x - probes])).reshape(2, len(x))
        else:
            ahead, behind = costs_at(x + probes), np.full(len(x), cost)
        if not np.isfinite([ahead, behind]).all():
            return None
        slope = (ahead - behind) / (widths * (1 + self._is_central))
        return slope if 0 < slope @ slope < math.inf else None


def _updated(inverse: np.ndarray | None, step: np.ndarray, change: np.ndarray) -> np.ndarray | None:
    curvature = float(step @ change)
    if not curvature > 1e-10 * math.sqrt((step @ step) * (change @ change)):
        return inverse
    if inverse is None:
        inverse = np.eye(len(step)) * _OPTIMISM * (step @ step) / curvature
    mapped = inverse @ change
    across = np.outer(step, mapped)
    return inverse + ((1 + change @ mapped / curvature) * np.outer(step, step) - across - across.T) / curvature


def _line_search(
    costs_at: Costs, x: np.ndarray, cost: float, direction: np.ndarray, slope: float
) -> tuple[float, float]:
    """The best length that parabolas through the start lead to, and its cost. It is 0 if none is better."""
    best, length = (0.0, cost), 1.0
    for _ in range(_TRIES):
        tried = float(costs_at((x + length * direction)[None])[0])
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
