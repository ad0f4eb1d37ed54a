"""What a search is asked to do, where it starts, and what it gives back."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import es
from es.core.errors import InputError, check_choice, check_flag, check_integer
from es.core.front import FrontPoint, signs_of
from es.core.population import Population, as_rows
from es.core.space.domains import MixedSpace
from es.core.space.parameters import Space
from es.core.space.variables import Choice, Variables, lasting_repr
from es.search.folder import read_search
from es.strategies.base import Strategy
from es.strategies.cmaes import DEFAULT_SIGMA
from es.strategies.methods import SEARCH_METHODS, check_options

_CALLS_TO_SHARE = 8  # of a batched function in a generation. Up to so many workers then get the same bits.
_BEST_SHARE = 0.1  # of an earlier search's points, whose spread gives a warm start its sigma
_FEWEST_REPEATS, _MOST_REPEATS = 5, 100  # for the estimate at the end of a noisy search
_MOST_STARTS = 24  # of an earlier front
_NARROWEST = 0.2  # of the default sigma, in a warm start


@dataclass(frozen=True)
class Result:
    """What `minimize` has found.

    Attributes:
        x: the best point that was evaluated, or the recommended one if the function is noisy.
        fun: its value.
        nfev: the evaluations by all workers together, including that of the start.
        nit: the generations.
        restarts: how often the strategy was started again.
        message: why the search ended: "target", "max_evaluations", "callback", or the strategy's own reasons.
        feasible: whether `x` meets the constraints. If not, it is the point that broke them least.
        standard_error: that of `fun`, if the function is noisy.
        front: with several objectives, each point that no other dominates, as `(x, values)`, by its first value.
            `x` and `fun` are then the most balanced of them.
    """

    x: Any
    fun: Any
    nfev: int
    nit: int
    restarts: int
    message: str
    feasible: bool = True
    standard_error: float | None = None
    front: list[FrontPoint] = dataclasses.field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Standing:
    """A `Result` whose points are rows, so that it can be sent and stored."""

    row: Any
    value: Any
    nfev: int
    nit: int
    restarts: int
    feasible: bool
    message: str = "running"
    standard_error: float | None = None
    front: Sequence[Any] = ()  # rows with their values, as lists

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"row": np.asarray(self.row).tolist()}


Callback = Callable[[Result], Any]
Points = np.ndarray | Population  # rows [points, n] of float64, or members that are made as they are read


@dataclass
class SearchPlan:
    """The arguments of `minimize` that decide which points are evaluated. `options` are the strategy's."""

    subject: Any
    method: str
    options: dict[str, Any]
    budget: int
    target: float | None = None
    restarts: str | None = "ipop"
    maximize: Any = False
    objectives: int = 1
    asynchronous: bool | None = None  # None until it is seen whether run times vary
    seed: int = 0
    is_constrained: bool = False
    noisy: bool = False
    batched: bool = False
    chunk_size: int | None = None
    out: Path | None = None
    command: list[str] | None = None  # of an outside program, which a resumed search must share
    workers: int = 1
    least_population: int = 0  # The default population is raised to this.
    starts: Sequence[Any] = ()  # the first members, in place of the subject's own start

    def __post_init__(self) -> None:
        if isinstance(self.subject, torch.nn.Module):
            raise InputError("minimize searches a vector: for a module, use es.Trainer with a strategy")
        if self.target is not None and (isinstance(self.target, str) or math.isnan(self.target)):
            raise InputError(f"target must be a number, not {self.target!r}")
        whole = isinstance(self.budget, float) and self.budget % 1 == 0  # people write 1e5
        self.budget = check_integer("max_evaluations", int(self.budget) if whole else self.budget, 1)
        if self.chunk_size is not None:
            self.chunk_size = check_integer("chunk_size", self.chunk_size, 1)
        self.signs = signs_of(self.objectives, self.maximize)  # They turn values into costs.
        self.objectives, self.sign, flags = len(self.signs), int(self.signs[0]), (self.signs < 0).tolist()
        self.maximize = flags if self.objectives > 1 else flags[0]
        self._kind = getattr(es, SEARCH_METHODS[check_choice("method", self.method, SEARCH_METHODS)])
        if self.objectives > 1:
            self._kind = es.MOCMAES
            self._check_several_objectives()
        check_options(
            self._kind, self.options, str, "several objectives" if self.objectives > 1 else f"method {self.method!r}"
        )
        if self.options.get("confidence") is not None:
            raise InputError("racing needs a batch of examples, and minimize has none: pass confidence=None")
        self.noisy = check_flag("noisy", self.noisy)
        if self.noisy and self.method != "cma":
            raise InputError(f'a noisy function needs the method "cma", not {self.method!r}')
        if self.noisy and self.target is not None:
            raise InputError("a noisy function has no target, as one lucky draw would reach it: set max_evaluations")
        if self.noisy and self.budget < 2 * _FEWEST_REPEATS:
            raise InputError(f"a noisy function needs at least {2 * _FEWEST_REPEATS} evaluations, not {self.budget}")
        self.reserved = min(max(self.budget // 20, _FEWEST_REPEATS), _MOST_REPEATS) if self.noisy else 0
        if self.variables is None:  # Restarts begin at this copy, whatever becomes of the caller's array.
            self.subject = self.space.export(self.space.flat())
        self._settle_asynchronous()
        # A plain search reads only the values of its members. So it need not hold them all, or send them to workers.
        reads_points = self.variables is not None or self.method == "lq" or self.is_constrained or self.noisy
        self.is_plain = not reads_points and self.out is None and self.objectives == 1

    def _check_several_objectives(self) -> None:
        unsupported = {
            f"the method {self.method!r}": self.method != "cma",
            "noisy": self.noisy,
            "a target": self.target is not None,
            f"the restarts {self.restarts!r}": self.restarts not in ("ipop", None),
        }
        for what, is_given in unsupported.items():
            if is_given:
                raise InputError(f"{what} is for a search of one objective, and this one has {self.objectives}")

    def _settle_asynchronous(self) -> None:
        """The other searches decide on a whole generation, or on each point in the light of the one before."""
        is_possible = self.method == "cma" and not (self.noisy or self.batched) and self.space.tensors[0].is_cpu
        if self.asynchronous is not None and check_flag("asynchronous", self.asynchronous) and not is_possible:
            raise InputError(
                'asynchronous needs the method "cma", on a CPU, and a function that is neither noisy nor batched'
            )
        self.asynchronous = self.asynchronous if is_possible else False

    def strategy(self, **changes: Any) -> Strategy[Any]:
        """A new strategy at the start."""
        options = {"maximize": self.maximize, "seed": self.seed} | self.options | changes
        options |= {"objectives": self.objectives} if self.objectives > 1 else {}
        strategy = self._kind(self.subject, **options)
        if "population" not in options and strategy.settings()["population"] < self.least_population:
            return self.strategy(**changes, population=self.least_population)
        return strategy

    @cached_property
    def variables(self) -> Variables | None:
        return Variables(self.subject) if isinstance(self.subject, Mapping) else None

    @cached_property
    def space(self) -> Space:
        """It holds the start."""
        return Space(self.subject) if self.variables is None else MixedSpace(self.variables)

    def points_a_call(self, count: int) -> int:
        """How many of `count` points the function takes at once."""
        if not self.batched:
            return 1
        return self.chunk_size or math.ceil(count / max(self.workers, _CALLS_TO_SHARE if self.is_plain else 1))

    def points_of(self, rows: np.ndarray) -> Any:
        """One row, or several, in the form that the user's function takes, and in new memory."""
        if self.space.gives_numpy and self.variables is None:
            return rows.copy()
        return self.space.export(torch.tensor(rows).to(self.space.tensors[0]))

    def result_of(self, standing: Standing) -> Result:
        x, value = self.points_of(np.asarray(standing.row)), standing.value
        points = self.points_of(np.array([row for row, _ in standing.front])) if standing.front else []
        front = [FrontPoint(x, tuple(values)) for x, (_, values) in zip(points, standing.front, strict=True)]
        counts = standing.nfev, standing.nit, standing.restarts
        facts = standing.message, standing.feasible, standing.standard_error
        return Result(x, tuple(value) if front else value, *counts, *facts, front)

    def labels_of(self, row: np.ndarray) -> Any:
        """A point as a file holds it."""
        return row.tolist() if self.variables is None else self.variables.to_labels(row)

    def row_of(self, labels: Any) -> np.ndarray:
        return np.array(labels, float) if self.variables is None else self.variables.to_row(labels)

    def describe(self) -> dict[str, Any]:
        """What must be the same for a search to be resumed, as JSON holds it."""
        options = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in self.options.items()}
        return {
            **({"x0": self.space.flat().tolist()} if self.variables is None else {"space": self.variables.describe()}),
            **{name: lasting_repr(value) for name, value in options.items()},
            "method": self.method,
            "restarts": self.restarts,
            **({"objectives": self.objectives} if self.objectives > 1 else {}),
            "maximize": self.maximize,
            "seed": int(self.seed),
            "constraints": self.is_constrained,
            "noisy": self.noisy,
            **({"max_evaluations": self.budget} if self.noisy else {}),  # Its last evaluations go to the estimate.
            **({} if self.command is None else {"command": self.command}),
        }


def warm_started(plan: SearchPlan, folder: Path) -> SearchPlan:
    """The plan, started at the result of the search in `folder`."""
    stored = read_search(folder)
    if not (points := [line["x"] for line in stored.ranked()]):
        raise InputError(f"no evaluation in {folder} has succeeded, so it gives no warm start")
    if stored.summary is not None:
        points[0] = stored.summary["best"]
    if isinstance(points[0], dict) != (plan.variables is not None):
        raise InputError(f"the warm start in {folder} cannot be used: only one of the two searches has named variables")
    if plan.objectives == 1:
        return around(plan, points)
    front = [line["x"] for line in stored.front()]
    spread = (around(plan, [x]).space for x in front[:: math.ceil(len(front) / _MOST_STARTS)])
    return dataclasses.replace(around(plan, points), starts=[space.export(space.flat()) for space in spread])


def around(plan: SearchPlan, ranked: list[Any]) -> SearchPlan:
    """The plan, started at the best point, and as wide as the best points lie apart (after Nomura et al. 2021).

    `ranked` are points as labels, from the best to the worst. A `sigma` that the plan has is kept.
    """
    points = ranked[: max(2, int(_BEST_SHARE * len(ranked)))]
    subject, sigma = _of_vectors(plan, points) if plan.variables is None else _of_variables(plan.variables, points)
    return dataclasses.replace(
        plan, subject=subject, options=({} if sigma is None else {"sigma": sigma}) | plan.options
    )


def _narrowed(default: Any, coordinates: np.ndarray) -> np.ndarray:
    return np.minimum(np.hypot(coordinates.std(0), _NARROWEST * default), default)


def _of_vectors(plan: SearchPlan, points: list[list[float]]) -> tuple[Any, np.ndarray | None]:
    rows = np.array(points, float)
    strategy: Any = plan.strategy()
    if rows.shape[1] != plan.space.size:
        raise InputError(f"the warm start has {rows.shape[1]} coordinates, and this search has {plan.space.size}")
    if not hasattr(strategy, "search_domain"):
        return plan.points_of(rows[0]), None
    start = as_rows(strategy.search_domain.nearest(strategy.space.as_point(rows[0]).double()))
    return plan.points_of(start), _narrowed(strategy.sigma, rows)


def _of_variables(variables: Variables, points: list[dict[str, Any]]) -> tuple[dict[str, Any], np.ndarray]:
    """A variable that is new, or whose best value is no longer allowed, starts as it would have."""
    if not points[0].keys() & variables.by_name.keys():
        raise InputError(f"the warm start has none of these variables: its own are {', '.join(points[0])}")
    space, sigma = dict(variables.by_name), np.full(len(variables.by_name), DEFAULT_SIGMA)
    for column, (name, kind) in enumerate(variables.by_name.items()):
        with contextlib.suppress(InputError, KeyError):
            start = kind.value_of(kind.number_of(points[0][name], name))
            if isinstance(kind, Choice):
                space[name] = Choice(kind.options, start=start)
                continue
            space[name] = dataclasses.replace(kind, start=start)
            if kind.low < kind.high:
                # It may have been a choice, with options such as None.
                numbers = [[point[name]] for point in points if isinstance(point[name], int | float)]
                values = np.array(numbers, float).clip(kind.low, kind.high)
                sigma[column] = _narrowed(DEFAULT_SIGMA, Variables({name: kind}).to_unit(values))[0]
    return space, sigma
