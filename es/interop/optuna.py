"""`optuna.create_study(sampler=es.interop.optuna.Sampler(seed=1))`."""

from __future__ import annotations

import contextlib
import secrets
import threading
from typing import Any

import numpy as np

from es.core.errors import InputError, NonFiniteError, check_integer
from es.core.front import MOST_OBJECTIVES, signs_of
from es.core.noise.philox import MAX_SEED, Key, Stream
from es.core.space.variables import Choice, Float, Int, Variables
from es.search.lagrangian import Lagrangian
from es.strategies.cmaes import CMAES
from es.strategies.mocmaes import MOCMAES

try:
    import optuna
except ImportError:
    raise ImportError("es.interop.optuna needs Optuna: install the extra seedwise[optuna]") from None
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

__all__ = ["Sampler"]
Distributions = dict[str, BaseDistribution]
_LOCK = threading.Lock()  # for `n_jobs`. A sampler that held one could not be pickled.


class Sampler(optuna.samplers.BaseSampler):
    """`CMAES` on the parameters that all completed trials share. Other parameters, and the first trial, are random.

    For two to four objectives it is `MOCMAES`.

    It learns from the finished trials alone, in the order that they ended, whoever proposed them. So it works with
    several jobs, enqueued trials and a study that is loaded again. Failed and pruned trials rank worst.
    What trials give to `set_constraint` is treated as the constraints of `es.minimize` are.

    Args:
        seed: decides which points are drawn. By default it is random.
    """

    def __init__(self, *, seed: int | None = None) -> None:
        self._seed = secrets.randbits(64) if seed is None else check_integer("seed", seed, 0, MAX_SEED)
        self._learner: _Learner | None = None

    def _seed_of(self, trial: FrozenTrial, parameter: int) -> int:
        return int(Key(self._seed, Stream.TRIALS, trial.number, parameter).words(0, 1)[0])

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> Distributions:
        if (count := len(study.directions)) > MOST_OBJECTIVES:
            raise InputError(f"this sampler takes at most {MOST_OBJECTIVES} objectives, and the study has {count}")
        shared = optuna.search_space.intersection_search_space(study.get_trials(deepcopy=False))
        return {name: distribution for name, distribution in shared.items() if not distribution.single()}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        random = optuna.samplers.RandomSampler(self._seed_of(trial, 1 + len(trial.params)) % 2**32)
        return random.sample_independent(study, trial, param_name, param_distribution)

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        if not search_space:
            return {}
        with _LOCK:
            ended = study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL))
            usable = [one for one in ended if _fits(one, search_space)]
            usable.sort(key=lambda one: (one.datetime_complete, one.number))
            maximize = [direction == optuna.study.StudyDirection.MAXIMIZE for direction in study.directions]
            constraints = sorted({name for one in usable for name in _constraints(one)})
            identity = study.study_name, maximize, search_space, constraints
            if self._learner is None or not self._learner.follows(identity, usable):
                kind = _Learner if len(maximize) == 1 else _FrontLearner
                self._learner = kind(identity, search_space, constraints, maximize)
            self._learner.learn(usable)
            self._learner.strategy.seed = self._seed_of(trial, 0)
            point = self._learner.strategy.ask()[0]
        return {name: _parameter(search_space[name], value) for name, value in point.items()}


class _Learner:
    """A strategy that is told trials as injected points, and restarts with twice the population when it stops."""

    def __init__(
        self, identity: Any, distributions: Distributions, constraints: list[str], maximize: list[bool]
    ) -> None:
        self._identity, self._distributions, self._constraints = identity, distributions, constraints
        self._signs = signs_of(len(maximize), maximize)
        self._space = {name: _variable(distribution) for name, distribution in distributions.items()}
        self.strategy: Any = self._new_strategy()
        self._lagrangian = Lagrangian(len(self._space))
        self._told: list[tuple[int, Any]] = []

    def _new_strategy(self) -> Any:
        return CMAES(self._space)

    def follows(self, identity: Any, trials: list[FrozenTrial]) -> bool:
        """Whether what it was told is the beginning of `trials`."""
        first = trials[: len(self._told)]
        return identity == self._identity and self._told == [(one.number, one.datetime_complete) for one in first]

    def learn(self, trials: list[FrozenTrial]) -> None:
        while len(trials) - len(self._told) >= (size := self.strategy.settings()["population"]):
            generation, kinds = trials[len(self._told) :][:size], self._distributions.items()
            self._told += [(one.number, one.datetime_complete) for one in generation]
            points = [{name: _value(kind, one.params[name]) for name, kind in kinds} for one in generation]
            self._tell(points, self._measures(generation))

    def _tell(self, points: list[dict[str, Any]], measures: np.ndarray) -> None:
        if not np.isfinite(measures).any():
            return
        for point in points:
            self.strategy.inject(point)
        self.strategy.tell(self.strategy.ask(), self._lagrangian.costs(measures))
        self._lagrangian.adapt(measures)
        if self.strategy.stop():
            self.strategy = CMAES(self._space, population=2 * len(points))
            self._lagrangian = Lagrangian(len(self._space))

    def _measures(self, trials: list[FrozenTrial]) -> np.ndarray:
        """Each one's costs and constraints. As in Optuna, a constraint that a trial has not set holds."""
        failed = [None] * len(self._signs)
        values = np.array([one.values if one.state == TrialState.COMPLETE else failed for one in trials], float)
        limits = [[_constraints(one).get(name, 0.0) for name in self._constraints] for one in trials]
        measures = np.column_stack([self._signs * values, np.nan_to_num(limits, posinf=np.inf, neginf=0.0)])
        measures[~np.isfinite(measures).all(1)] = np.inf
        return measures


class _FrontLearner(_Learner):
    """For several objectives. It is told each trial as it ends, and knows those that it has drawn by their points."""

    def _new_strategy(self) -> Any:
        self._variables = Variables(self._space)
        return MOCMAES(self._space, objectives=len(self._signs), population=1)

    def _tell(self, points: list[dict[str, Any]], measures: np.ndarray) -> None:
        with contextlib.suppress(NonFiniteError):  # No trial has succeeded yet.
            rows = np.array([self._variables.to_row(point) for point in points])
            self.strategy.tell_late(rows, *np.hsplit(measures, [len(self._signs)]))


def _constraints(trial: FrozenTrial) -> dict[str, float]:
    return getattr(trial, "constraints", {})  # Optuna 4 has none.


def _fits(trial: FrozenTrial, distributions: Distributions) -> bool:
    """An enqueued trial may lie outside a range."""
    return all(
        trial.distributions.get(name) == kind
        and (isinstance(kind, CategoricalDistribution) or kind.low <= trial.params[name] <= kind.high)  # type: ignore[attr-defined]
        for name, kind in distributions.items()
    )


def _variable(distribution: Any) -> Float | Choice:
    """A choice is searched by its place, and a number on a grid by its count of steps."""
    if isinstance(distribution, CategoricalDistribution):
        return Choice(range(len(distribution.choices)))
    if _has_grid(distribution):
        return Int(0, _value(distribution, distribution.high))
    kind = Float if isinstance(distribution, FloatDistribution) else Int
    return kind(distribution.low, distribution.high, log=distribution.log)


def _has_grid(distribution: Any) -> bool:
    return distribution.step is not None and not distribution.log


def _value(distribution: Any, parameter: Any) -> Any:
    """Of the variable."""
    if isinstance(distribution, CategoricalDistribution):
        return int(distribution.to_internal_repr(parameter))
    return round((parameter - distribution.low) / distribution.step) if _has_grid(distribution) else parameter


def _parameter(distribution: Any, value: Any) -> Any:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices[value]
    return min(distribution.low + value * distribution.step, distribution.high) if _has_grid(distribution) else value
