"""What a search is asked to do, and what it gives back."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import es
from es.core.errors import InputError, check_choice, check_integer
from es.core.space.domains import MixedSpace
from es.core.space.parameters import Space
from es.core.space.variables import Choice, Variables
from es.run.places import SUMMARY
from es.search import folder as records
from es.strategies.base import Strategy
from es.strategies.cmaes import DEFAULT_SIGMA
from es.strategies.gaussian import GaussianStrategy
from es.strategies.methods import SEARCH_METHODS, check_options


@dataclass(frozen=True)
class Result:
    x: Any  # the best point that was evaluated, or the recommended one if the function is noisy
    fun: float
    nfev: int  # evaluations, by all workers together, the start's included
    nit: int  # generations
    restarts: int
    message: str  # why the search ended: "target", "max_evaluations", "callback", or the strategy's own reasons
    feasible: bool = True  # If not, `x` is the point that broke the constraints least.
    standard_error: float | None = None  # of `fun`, if the function is noisy


Callback = Callable[[Result], Any]


@dataclass
class Plan:
    """The arguments of `minimize` that decide the course of a search. `options` are the strategy's."""

    subject: Any
    method: str
    options: dict[str, Any]
    budget: int
    target: float | None
    restarts: str | None
    maximize: bool
    seed: int
    is_constrained: bool = False
    noisy: bool = False
    workers: int = 1  # A search with a surrogate evaluates at least so many points at a time.
    members_a_worker: int = 0  # The default population is raised to give each of the workers so many.

    def __post_init__(self) -> None:
        if isinstance(self.subject, torch.nn.Module):
            raise InputError("minimize searches a vector: for a module, use es.Trainer with a strategy")
        if self.target is not None and (isinstance(self.target, str) or math.isnan(self.target)):
            raise InputError(f"target must be a number, not {self.target!r}")
        whole = isinstance(self.budget, float) and self.budget % 1 == 0  # people write 1e5
        self.budget = check_integer("max_evaluations", int(self.budget) if whole else self.budget, 1)
        check_choice("method", self.method, SEARCH_METHODS)
        check_options(self._kind, self.options, lambda name: name, f"method {self.method!r}")
        if not isinstance(self.noisy, bool | np.bool_):
            raise InputError(f"noisy must be True or False, not {self.noisy!r}")
        if self.noisy and self.method != "cma":
            raise InputError(f'a noisy function needs the method "cma", not {self.method!r}')
        if self.noisy and self.target is not None:
            raise InputError("a noisy function has no target, as one lucky draw would reach it: set max_evaluations")

    @property
    def _kind(self) -> Any:
        return getattr(es, SEARCH_METHODS[self.method])

    @property
    def sign(self) -> int:
        return -1 if self.maximize else 1

    def strategy(self, **changes: Any) -> Strategy[Any]:
        """A new one."""
        options = {"maximize": self.maximize, "seed": self.seed} | self.options | changes
        strategy = self._kind(self.subject, **options)
        fewest = self.workers * self.members_a_worker
        if "population" not in options and strategy.settings()["population"] < fewest:
            return self.strategy(**changes, population=fewest)
        return strategy

    @cached_property
    def space(self) -> Space:
        """It holds the start."""
        return self.strategy().space

    @property
    def variables(self) -> Variables | None:
        return self.space.variables if isinstance(self.space, MixedSpace) else None

    def points_of(self, rows: np.ndarray) -> Any:
        """One row of float64, or several, as the user's function takes them, in new memory."""
        if self.space.gives_numpy and self.variables is None:
            return rows.copy()
        return self.space.export(torch.tensor(rows).to(self.space.tensors[0]))

    def labels_of(self, row: np.ndarray) -> Any:
        """As a file holds it."""
        return row.tolist() if self.variables is None else self.variables.to_labels(row)

    def row_of(self, labels: Any) -> np.ndarray:
        return np.array(labels, float) if self.variables is None else self.variables.to_row(labels)

    def is_reached(self, result: Result) -> bool:
        counts = self.target is not None and result.feasible and math.isfinite(result.fun)
        return counts and self.sign * result.fun <= self.sign * (self.target or 0)

    def describe(self) -> dict[str, Any]:
        """What must be the same for a search to be resumed, as JSON holds it."""
        options = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in self.options.items()}
        return {
            **({"x0": self.space.flat().tolist()} if self.variables is None else {"space": self.variables.describe()}),
            **{name: repr(value) for name, value in options.items()},
            "method": self.method,
            "restarts": self.restarts,
            "maximize": bool(self.maximize),
            "seed": int(self.seed),
            "constraints": self.is_constrained,
            "noisy": bool(self.noisy),
            **({"max_evaluations": self.budget} if self.noisy else {}),  # Its last evaluations go to the estimate.
        }


def as_rows(points: torch.Tensor) -> np.ndarray:
    return points.to("cpu", torch.float64).numpy()


_BEST_SHARE = 0.1
_NARROWEST = 0.2  # of the default sigma


def warmed(plan: Plan, folder: Path) -> Plan:
    if (search := records.read_object(folder / records.SEARCH)) is None:
        raise InputError(f"{folder} is not the folder of a search, so it gives no warm start")
    ranked = records.ranked(records.read_lines(folder / records.EVALUATIONS), search["settings"].get("maximize"))
    if not ranked:
        raise InputError(f"no evaluation in {folder} has succeeded, so it gives no warm start")
    points = [one["x"] for one in ranked]
    if (summary := records.read_object(folder / SUMMARY)) is not None:
        points[0] = summary["best"]
    if isinstance(points[0], dict) != (plan.variables is not None):
        raise InputError(f"the warm start in {folder} cannot be used: only one of the two searches has named variables")
    return around(plan, points)


def around(plan: Plan, ranked: list[Any]) -> Plan:
    """`ranked` are points as labels, from the best to the worst. A `sigma` that the plan has is kept."""
    points = ranked[: max(2, int(_BEST_SHARE * len(ranked)))]
    subject, sigma = _of_vectors(plan, points) if plan.variables is None else _of_variables(plan.variables, points)
    return dataclasses.replace(
        plan, subject=subject, options=({} if sigma is None else {"sigma": sigma}) | plan.options
    )


def _narrowed(default: Any, coordinates: np.ndarray) -> np.ndarray:
    return np.minimum(np.hypot(coordinates.std(0), _NARROWEST * default), default)


def _of_vectors(plan: Plan, points: list[list[float]]) -> tuple[Any, np.ndarray | None]:
    rows, strategy = np.array(points, float), plan.strategy()
    if rows.shape[1] != plan.space.size:
        raise InputError(f"the warm start has {rows.shape[1]} coordinates, and this search has {plan.space.size}")
    if not isinstance(strategy, GaussianStrategy):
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
                values = np.array([[point[name]] for point in points], float).clip(kind.low, kind.high)
                sigma[column] = _narrowed(DEFAULT_SIGMA, Variables({name: kind}).to_unit(values))[0]
    return space, sigma
