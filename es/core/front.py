"""The Pareto front of a search with several objectives. It imports no torch, so that a report need not."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from es.core.errors import InputError, check_flag, check_integer

MOST_OBJECTIVES = 4  # Beyond this, exact hypervolumes take too long, and nearly every point is on the front.
_MERGED_AT = 1024  # points that wait


class FrontPoint(NamedTuple):
    """A point that no other beats in all the objectives at once."""

    x: Any
    values: tuple[float, ...]


def signs_of(objectives: Any, maximize: Any) -> np.ndarray:
    """What turns values into costs: [objectives]. `maximize` is one flag, or one for each objective."""
    count = check_integer("objectives", objectives, 1, MOST_OBJECTIVES)
    flags = list(maximize) if isinstance(maximize, list | tuple | np.ndarray) else [maximize] * count
    if len(flags) != count:
        raise InputError(f"maximize must be one flag, or one for each of the {count} objectives, not {maximize!r}")
    return np.array([-1.0 if check_flag("maximize", flag) else 1.0 for flag in flags])


def violations(measures: np.ndarray, objectives: int = 1) -> np.ndarray:
    """The sum by which each point breaks the constraints: [...] from [..., objectives + constraints]."""
    return measures[..., objectives:].clip(min=0).sum(-1)


def undominated(costs: np.ndarray, broken: np.ndarray) -> np.ndarray:
    """The places of the front among the points that break the constraints least. Of equal ones, the first counts."""
    least = np.flatnonzero(broken == broken.min())
    if costs.shape[1] == 1:
        return least[[costs[least].argmin()]]
    import moocore  # Searches of one objective need not wait for it.

    return least[moocore.is_nondominated(costs[least])]


def front_in_order(costs: np.ndarray, broken: np.ndarray) -> np.ndarray:
    """The same places, in the order of the first cost."""
    kept = undominated(costs, broken)
    return kept[costs[kept, 0].argsort(kind="stable")]


def front_numbers(costs: np.ndarray) -> np.ndarray:
    """Numbers that sort the front first, then the front of the rest, and so on. A single cost is its own."""
    if costs.shape[1] == 1 or not len(costs):
        return costs[:, 0]
    import moocore

    return moocore.pareto_rank(costs)


def on_unit_scales(costs: np.ndarray, front: np.ndarray) -> np.ndarray:
    """With each objective at 0 where the `front` is best in it, and at 1 where it is worst."""
    low, ranges = front.min(0), np.ptp(front, axis=0)
    return (costs - low) / np.where(ranges > 0, ranges, 1.0)


def balanced(costs: np.ndarray) -> int:
    """The place of the point that is nearest to being the best in every objective, on the front's unit scales."""
    return int(np.square(on_unit_scales(costs, costs)).sum(1).argmin())


class Front:
    """All the undominated points so far. It has infeasible ones only while no point is feasible."""

    def __init__(self, objectives: int) -> None:
        self._objectives = objectives
        self._rows: list[Any] = []  # in parts, which are merged when they are read
        self._measures: list[Any] = []
        self._waiting = 0

    def add(self, rows: np.ndarray, measures: np.ndarray) -> None:
        """Points [count, n], and their costs and constraints. Those that have failed are left out."""
        if (usable := measures[:, 0] < math.inf).any():
            self._rows.append(rows[usable])
            self._measures.append(measures[usable])
            self._waiting += len(rows)
        if self._waiting > _MERGED_AT:
            self.arrays()

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The points and their measures, in the order of the first cost. Call it once a point has succeeded."""
        if self._waiting or len(self._rows) > 1:
            rows, measures = np.concatenate(self._rows), np.concatenate(self._measures)
            kept = front_in_order(measures[:, : self._objectives], violations(measures, self._objectives))
            self._rows, self._measures, self._waiting = [rows[kept]], [measures[kept]], 0
        return self._rows[0], self._measures[0]
