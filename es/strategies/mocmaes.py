"""An elitist strategy for two to four objectives, after MO-CMA-ES (Igel, Hansen and Roth 2007).

As there, parents are kept by their share of the hypervolume, and each has a step size that follows its successes. As
in Krause, Glasmachers, Hansen and Igel 2016, their number grows. It departs from both in three ways. All parents share
one covariance, which is learnt far sooner. A parent is chosen by the hypervolume that its line has lately gained. And
besides Gaussian steps there are two other moves, each made as often as it pays. The constants were chosen on the
instances 1 to 5 of bbob-biobj.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import moocore
import numpy as np
import torch

from es.core.errors import InputError, NonFiniteError, check_integer
from es.core.front import Front, FrontPoint, on_unit_scales, signs_of, undominated, violations
from es.core.population import Candidates, as_rows, as_table
from es.core.scopes import Uninterrupted
from es.core.space.domains import Domain, MixedSpace, make_domain
from es.core.space.variables import Variables
from es.strategies.base import MAX_POPULATION, Strategy
from es.strategies.cmaes import DEFAULT_SIGMA
from es.strategies.gaussian import default_sigma

MAX_DIMENSION = 2000
_GAUSSIAN, _LINE, _COORDINATE, _GIVEN = range(4)  # the moves that make a member
_REMEMBERED = 2**14  # members that were drawn, and may yet be told
_PARENTS, _MOST_PARENTS, _TOLD_A_PARENT = 4, 200, 12  # It gains one with so many evaluations a dimension.
_MOST_MEMBERS, _TOLD_A_MEMBER = 100, 20  # the same for the default population
_REFERENCE = 1.5  # of hypervolumes, on the front's unit scales
_OF_ITS_SHARE = 0.03  # of the hypervolume, which counts towards a parent's chance as its gains do
_OF_THE_ENDS = 0.1  # the share of the members whose parent is the best in one objective
_FADING, _INHERITED = 0.7, 0.5  # of a parent's gain, with its children
_EVERY_MOVE, _FORGETTING = 0.08, 0.02  # added to each move's share of the gains, and their decay with a member
_SUCCESSES = 0.25  # the share of the Gaussian steps that should survive
_LEARNING, _UNLEARNING = 4, 0.3  # the covariance's rate times about n^2, and the share of it for bad steps
_LONGEST_JUMP, _JUMP_DECADES = 2.8, 1.5  # of one coordinate, in first sigmas


class _Origin(NamedTuple):
    """How a member was made."""

    move: int
    parent: int  # its name
    sigma: float
    z: np.ndarray


class _Parents(NamedTuple):
    """Each field has a row for each parent."""

    rows: np.ndarray
    coordinates: np.ndarray  # in units of the first sigma
    measures: np.ndarray  # costs, and then constraints
    sigmas: np.ndarray
    gains: np.ndarray  # of hypervolume, lately, by it and its ancestors
    names: np.ndarray  # the members that were told before it

    def take(self, places: np.ndarray) -> _Parents:
        return _Parents(*(field[places] for field in self))


class MOCMAES(Strategy[Candidates]):
    """Searches for the Pareto front of two to four objectives, by `ask` and `tell`.

    Args:
        subject: a start vector, or a dict of `Float`, `Int` and `Choice`.
        objectives: how many values a point has.
        population: members per generation. By default there are few at first, and more as the front fills.
        sigma: the standard deviation at the start: one number, or one a coordinate. By default a quarter of each
            range, or 0.5 where there is none.
        lower: the lower bound of a vector, as one number or one a coordinate.
        upper: its upper bound.
        maximize: whether higher values are better: one flag, or one for each objective.
        seed: fixes all the random numbers.
    """

    _STATE = ("arrays", "told", "size", "grows", "box", "waiting_points")

    def __init__(
        self,
        subject: Any,
        /,
        *,
        objectives: int = 2,
        population: int | None = None,
        sigma: Any = None,
        lower: Any = None,
        upper: Any = None,
        maximize: Any = False,
        seed: int = 0,
    ) -> None:
        if isinstance(subject, torch.nn.Module):
            raise InputError("MOCMAES searches a vector: give it evaluator.vector(), and score with an es.Evaluator")
        self._variables = Variables(subject) if isinstance(subject, Mapping) else None
        super().__init__(subject if self._variables is None else MixedSpace(self._variables), seed=seed, maximize=False)
        self.objectives = check_integer("objectives", objectives, 2)
        self._signs, space = signs_of(objectives, maximize), self.space
        if space.size > MAX_DIMENSION:
            raise InputError(f"MOCMAES takes at most {MAX_DIMENSION:,} numbers, not {space.size:,}: see es.Evaluator")
        sigmas = space.each("sigma", self._default_sigma(lower, upper) if sigma is None else sigma)
        if not (sigmas.isfinite() & (sigmas > 0)).all():
            raise InputError("sigma must be finite and above 0 in every coordinate; equal bounds hold one fixed")
        self._box = box = make_domain(space, lower, upper, sigmas, torch.float64)
        widest = math.inf if box.widest is None else box.widest.cpu().numpy()
        self._units = np.minimum(sigmas.to(space.device)[box.free].cpu().numpy(), widest)
        self._widest = min(float(np.max(widest / self._units)), 1e100)
        self._n = n = box.dimension
        default = 4 + int(3 * math.log(space.size))
        self._size = check_integer("population", default if population is None else population, 1, MAX_POPULATION)
        self._first_size, self._grows = self._size, population is None
        self._covariance, self._root = np.eye(n), np.eye(n)
        self._paid, self._tried = np.ones(_GIVEN), np.ones(_GIVEN)  # by move: the hypervolume gained, and the members
        self._parents: _Parents | None = None
        self._front, self._told = Front(objectives), 0
        self._origins: dict[bytes, _Origin] = {}

    def _default_sigma(self, lower: Any, upper: Any) -> Any:
        if self._variables is not None:
            return DEFAULT_SIGMA
        usual = self.space.each("sigma", default_sigma(self.space))
        if lower is None or upper is None:
            return usual
        ranges = self.space.each("upper", upper) - self.space.each("lower", lower)
        return torch.where(ranges.isfinite() & (ranges > 0), DEFAULT_SIGMA * ranges, usual)

    @property
    def front(self) -> list[FrontPoint]:
        """The undominated points of all that were told, by their first value. Only feasible ones, if there are any."""
        if self._parents is None:
            return []
        rows, measures = self._front.arrays()
        points = self.space.export(torch.tensor(rows).to(self.space.tensors[0]))
        values = (measures[:, : self.objectives] * self._signs).tolist()
        return [FrontPoint(x, tuple(own)) for x, own in zip(points, values, strict=True)]

    @property
    def best(self) -> Any:
        """With several objectives no point is best."""
        raise AttributeError("with several objectives no point is best: read front")

    @property
    def search_domain(self) -> Domain:
        return self._box

    @property
    def sigma(self) -> float:
        """The largest of the `coordinate_deviations`."""
        return float(self.coordinate_deviations().max())

    def coordinate_deviations(self) -> np.ndarray:
        """The standard deviation of each coordinate, around a typical parent."""
        sigma = 1.0 if self._parents is None else np.median(self._parents.sigmas)
        return sigma * self._units * np.sqrt(self._covariance.diagonal())

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"population": self._first_size, "maximize": (self._signs < 0).tolist()}

    def inject(self, x: Any) -> None:
        """Make `x` a member of the next population that is asked for. Points beyond its size wait for later ones."""
        self._keep_waiting(x, self._box)

    def _sample(self) -> Candidates:
        return Candidates(self.space, self._members(0), self.seed, self.generation)

    def draw(self) -> Iterator[np.ndarray]:
        """Ever more members of this generation, as rows, for `tell_late`."""
        yield from self._take_waiting()
        for turn in itertools.count():
            yield from as_rows(self._members(turn))

    def _members(self, turn: int) -> torch.Tensor:
        random, count, like = np.random.default_rng([self.seed, self.generation, turn]), self._size, self.space.flat()
        if (parents := self._parents) is None:
            start, one = as_rows(like)[None], np.ones(1)
            parents = _Parents(start, self._coordinates(start), one, sigmas=one, gains=one, names=-one)
            chosen, moves, mates = np.zeros((3, count), int)
        else:
            chosen, moves, mates = self._choices(parents, random)
        own, mate = parents.take(chosen), parents.take(mates)
        z = random.standard_normal((count, self._n))
        rows = self._moved(own, mate, moves, z, random).to(like.dtype)
        if given := self._waiting_points[:count]:
            rows[: len(given)], moves[: len(given)] = torch.stack(given), _GIVEN

        sigmas = np.where(moves == _LINE, np.sqrt(own.sigmas * mate.sigmas), own.sigmas)
        origins = map(_Origin, moves.tolist(), own.names.tolist(), sigmas.tolist(), z)
        if len(self._origins) > _REMEMBERED:
            self._origins = dict(list(self._origins.items())[-_REMEMBERED // 2 :])
        self._origins.update(zip(map(np.ndarray.tobytes, as_rows(rows)), origins, strict=True))
        return rows

    def _moved(self, own: _Parents, mate: _Parents, moves: np.ndarray, z: np.ndarray, random: Any) -> torch.Tensor:
        """The members' rows. A move is one of these:

        - a Gaussian step;
        - along the line to a neighbour on the front: to a place between the two, or away from the neighbour;
        - in one variable, by a jump of any size. Or by a Gaussian step, while half of the others become a mate's.
        """
        n, variables, count = self._n, self._variables, len(moves)
        reach, side, mixing = random.random((3, count, 1))
        gaussian, towards = own.sigmas[:, None] * (z @ self._root), mate.coordinates - own.coordinates
        line = towards * np.where(side < 0.6, 0.25 + 0.5 * reach, -0.25 - 0.75 * reach)

        columns = n + (0 if variables is None else len(variables.choices))
        is_coordinate, is_mixed = (moves == _COORDINATE)[:, None], (mixing < 0.5) & (own.names != mate.names)[:, None]
        is_picked = is_coordinate & (np.arange(columns) == random.integers(columns, size=(count, 1)))
        is_mates = is_coordinate & is_mixed & (random.random((count, columns)) < 0.5)
        jump = np.sign(z) * _LONGEST_JUMP * np.maximum(own.sigmas[:, None], 1) * 0.1 ** (_JUMP_DECADES * reach)
        coordinate = is_picked[:, :n] * np.where(is_mixed, gaussian, jump) + is_mates[:, :n] * towards

        coordinates = own.coordinates + np.choose(moves[:, None], [gaussian, line, coordinate])
        rows = self._box.to_points(torch.from_numpy(coordinates * self._units).to(self.space.device))
        if variables is not None:
            is_moved = is_picked | (self._parents is None)
            _move_discrete(variables, rows.numpy(), own.rows, mate.rows, is_moved, is_mates, random)
        return rows

    def _choices(self, parents: _Parents, random: np.random.Generator) -> tuple[np.ndarray, ...]:
        """For each member: its parent's place, its move, and the place of a mate."""
        costs, count = parents.measures[:, : self.objectives], len(parents.names)
        units = on_unit_scales(costs, costs)
        weights = (parents.gains + _OF_ITS_SHARE * self._shares(units) + 1e-100) ** 2
        weights *= (1 - _OF_THE_ENDS) / weights.sum()
        np.add.at(weights, units.argmin(0), _OF_THE_ENDS / self.objectives)
        rates = self._paid / self._tried + 1e-300
        rates = rates / rates.sum() + _EVERY_MOVE
        rates[_LINE] *= count > 1
        draws = random.random((2, self._size))
        chosen, moves = (
            sums.searchsorted(draw * sums[-1])
            for sums, draw in zip(map(np.cumsum, (weights, rates)), draws, strict=True)
        )
        nearest = np.square(units - units[chosen, None]).sum(2).argsort(1, kind="stable")
        neighbours = nearest[np.arange(self._size), random.geometric(0.3, self._size).clip(max=count - 1)]
        return chosen, moves, np.where(moves == _LINE, neighbours, random.integers(count, size=self._size))

    def _shares(self, units: np.ndarray) -> np.ndarray:
        """The hypervolume that each point of a front adds to the others'."""
        return moocore.hv_contributions(units, ref=np.full(self.objectives, _REFERENCE))

    def _coordinates(self, rows: np.ndarray) -> np.ndarray:
        return self._box.to_coordinates(torch.from_numpy(rows).to(self.space.device)).cpu().numpy() / self._units

    def tell(self, population: Candidates, losses: Any, constraints: Any = None) -> None:
        """Update from each member's values [members, objectives]. One that has a NaN or an infinity has failed.

        With `constraints` [members] or [members, count], a member is feasible if all of its are at most 0.
        """
        self.check_current(population)
        rows = as_rows(population.members(0, range(len(population))))
        self.tell_late(rows, losses, constraints)

    def tell_late(self, rows: np.ndarray, losses: Any, constraints: Any = None) -> None:
        """The same for any rows: members of this generation or of earlier ones, or points from elsewhere."""
        measures = as_table("the values", losses, len(rows), self.objectives) * self._signs
        if constraints is not None:
            measures = np.column_stack([measures, as_table("the constraints", constraints, len(rows))])
        if self._parents is not None and (width := self._parents.measures.shape[1]) != measures.shape[1]:
            raise InputError(
                f"each tell needs as many constraints as the first had, which is {width - self.objectives}"
            )
        measures[~np.isfinite(measures).all(1)] = math.inf
        if self._parents is None and not np.isfinite(measures).any():
            raise NonFiniteError(f"all {len(rows)} members have a value that is NaN or infinite: check the function")
        with Uninterrupted():
            told = set(map(np.ndarray.tobytes, rows))
            waiting = self._waiting_points
            self._waiting_points = tuple(x for x in waiting if as_rows(x).tobytes() not in told)
            self._update(rows, measures)
            self._front.add(rows, measures)
            self.generation, self._told, self._asked = self.generation + 1, self._told + len(rows), []
            if self._grows:
                self._size = max(self._size, min(self._told // (self._n * _TOLD_A_MEMBER), _MOST_MEMBERS))

    def _update(self, rows: Any, measures: np.ndarray) -> None:
        count, n = len(rows), self._n
        unknown = _Origin(_GIVEN, -1, math.nan, np.zeros(n))
        origins = (self._origins.get(row.tobytes(), unknown) for row in rows)
        moves, names, sigmas, z = map(np.array, zip(*origins, strict=True))
        new = _Parents(rows, self._coordinates(rows), measures, sigmas, np.zeros(count), self._told + np.arange(count))
        old = new.take(np.arange(0)) if self._parents is None else self._parents
        if (is_given := moves == _GIVEN).any():  # Such a point's steps reach about as far as the nearest parent.
            gaps = np.square(old.coordinates - new.coordinates[is_given, None]).mean(2)
            sigmas[is_given] = np.sqrt(gaps.min(1, initial=1.0)).clip(min=1e-6)
        both, first = _Parents(*map(np.concatenate, zip(old, new, strict=True))), len(old.names)
        kept, gains = self._survivors(both.measures)
        has_succeeded, gains = np.bincount(kept, minlength=first + count)[first:] > 0, gains[first:]

        is_gaussian, children = moves == _GAUSSIAN, old.names[:, None] == names  # [parents, members]
        factors = np.exp(is_gaussian * (has_succeeded - _SUCCESSES) / (1 - _SUCCESSES) / math.sqrt(1 + n / 2))
        both.sigmas[:] *= np.append(np.where(children, factors, 1).prod(1), factors)
        both.sigmas.clip(1e-15, self._widest, out=both.sigmas)
        both.gains[first:] = np.maximum(gains, _INHERITED * (old.gains @ children))
        both.gains[:first] *= _FADING ** (children.sum(1) / n**0.25)
        memory = (1 - _FORGETTING / math.sqrt(n)) ** count
        self._paid = memory * self._paid + np.bincount(moves, gains, _GIVEN + 1)[:_GIVEN]
        self._tried = memory * self._tried + np.bincount(moves, minlength=_GIVEN + 1)[:_GIVEN] + 1e-100

        broken = violations(both.measures, self.objectives)
        is_worse = (old.measures[:, None, : self.objectives] <= measures[:, : self.objectives]).all(2)
        is_worse = (children & (is_worse | (broken[:first, None] < broken[first:]))).any(0)
        self._adapt(z[is_gaussian], has_succeeded[is_gaussian], is_worse[is_gaussian])
        self._parents = both.take(kept)

    def _survivors(self, measures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The places of the next parents, and the hypervolume that each point adds to all the others'."""
        usable = np.flatnonzero(measures[:, 0] < math.inf)
        costs, broken = measures[usable, : self.objectives], violations(measures[usable], self.objectives)
        kept = undominated(costs, broken)
        units, gains = on_unit_scales(costs, costs[kept]), np.zeros(len(measures))
        gains[usable[kept]] = self._shares(units[kept])
        sides = self.objectives - 1  # A front of more dimensions needs more parents, but their shares take longer.
        while len(kept) > min(sides * (_PARENTS + self._told / self._n / _TOLD_A_PARENT), _MOST_PARENTS // sides):
            shares = self._shares(units[kept])
            shares[units[kept].argmin(0)] = math.inf
            kept = np.delete(kept, shares.argmin())
        return usable[kept], gains

    def _adapt(self, z: np.ndarray, has_succeeded: np.ndarray, is_worse: np.ndarray) -> None:
        """The covariance grows along steps that succeeded, and shrinks along those that were worse in everything."""
        n, squares = self._n, np.square(z).sum(1) + 1e-300
        rate, shrinks = _LEARNING / (n * n + 6), is_worse & ~has_succeeded
        shrinking = min(_UNLEARNING * rate * n, 0.5 / max(shrinks.sum(), 1))  # It stays positive.
        y = z @ self._root
        covariance = self._covariance + (y.T * (rate * has_succeeded - shrinking * shrinks / squares)) @ y
        self._covariance = covariance * (n / covariance.trace()) + 1e-12 * np.eye(n)
        self._root = np.linalg.cholesky(self._covariance).T

    @property
    def _arrays(self) -> list[torch.Tensor]:
        """What it has learnt, as a checkpoint holds it."""
        arrays = [self._units, self._covariance, self._root, self._paid, self._tried]
        arrays += [] if self._parents is None else [*self._front.arrays(), *self._parents]
        return [torch.tensor(array) for array in arrays]

    @_arrays.setter
    def _arrays(self, tensors: list[torch.Tensor]) -> None:
        self._units, self._covariance, self._root, self._paid, self._tried, *rest = (t.cpu().numpy() for t in tensors)
        self._parents, self._front, self._origins = _Parents(*rest[2:]) if rest else None, Front(self.objectives), {}
        if rest:
            self._front.add(*rest[:2])


def _move_discrete(
    variables: Variables,
    rows: np.ndarray,
    own: np.ndarray,
    mates: np.ndarray,
    is_moved: np.ndarray,
    takes_mates: np.ndarray,
    random: np.random.Generator,
) -> None:
    """Give `rows` their choices, and move an integer that should have moved by at least 1.

    The masks have the numeric variables first and the choices last.
    """
    numeric, choices = variables.numeric, variables.choices
    if variables.is_integer.any():
        is_stuck = is_moved[:, : len(numeric)] & variables.is_integer & (rows[:, numeric] == own[:, numeric])
        nudged = rows[:, numeric] + is_stuck * random.choice([-1, 1], is_stuck.shape)
        rows[:, numeric] = nudged.clip(variables.low, variables.high)
    if len(choices):
        inherited = np.where(takes_mates[:, -len(choices) :], mates[:, choices], own[:, choices])
        drawn = random.integers(variables.counts, size=inherited.shape)
        rows[:, choices] = np.where(is_moved[:, -len(choices) :], drawn, inherited)
