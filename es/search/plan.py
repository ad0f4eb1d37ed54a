"""What a search is asked to do, and what it gives back."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

import es
from es.core.errors import InputError, check_choice, check_integer
from es.core.space.domains import MixedSpace
from es.core.space.parameters import Space
from es.core.space.variables import Variables
from es.strategies.base import Strategy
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
