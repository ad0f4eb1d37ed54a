"""A warm start, after Nomura et al. 2021: from an earlier search's result, as widely as its best points lay apart."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from es.core.errors import InputError
from es.core.space.variables import Choice, Variables
from es.run.places import SUMMARY
from es.search import records
from es.search.plan import Plan, as_rows
from es.strategies.cmaes import DEFAULT_SIGMA
from es.strategies.gaussian import GaussianStrategy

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
