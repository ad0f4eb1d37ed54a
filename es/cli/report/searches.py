"""The report's figures of a search. Each function draws on an empty figure."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from es.cli.report.figures import DASHES, logarithmic, printable
from es.core.front import on_unit_scales, undominated
from es.core.settings import Table
from es.search.folder import Line, StoredSearch, violation_of

_MOST_DOTS, _MOST_VARIABLES, _COLUMNS = 1500, 24, 4
_STRETCHES, _REFERENCE = (
    100,
    1.1,
)  # of a search, after which the hypervolume is measured, and on the front's unit scales


def variables_of(x: Any) -> Table:
    """A point of a search, by the names of its variables."""
    return x if isinstance(x, dict) else {f"x[{at}]": value for at, value in enumerate(x[:_MOST_VARIABLES])}


def _sample(search: StoredSearch) -> list[Line]:
    """Evenly spread evaluations, and the best."""
    ranked = search.ranked()
    return [*sorted(ranked, key=lambda line: line["index"])[:: math.ceil(len(ranked) / _MOST_DOTS)], ranked[0]]


def _scatter(axis: Axes, places: Sequence[float], lines: list[Line]) -> Any:
    """Later points are lighter, and infeasible ones are crosses."""
    x, values, order = np.array([places, *([line[key] for line in lines] for key in ("value", "index"))], float)
    is_feasible = np.array([violation_of(line) == 0 for line in lines])
    axis.scatter(x[~is_feasible], values[~is_feasible], s=9, marker="x", color="tab:red", linewidths=0.6)
    dots = axis.scatter(x[is_feasible], values[is_feasible], s=7, c=order[is_feasible], linewidths=0)
    if 0 < 50 * values.min() < values.max():
        logarithmic(axis, "y")
    return dots


def progress(figure: Figure, search: StoredSearch) -> None:
    axis, lines = figure.subplots(), _sample(search)
    _scatter(axis, [line["index"] + 1 for line in lines], lines)
    if feasible := sorted((line["index"] + 1, line["value"]) for line in search.ranked() if violation_of(line) == 0):
        x, values = zip(*feasible, strict=True)
        best = (np.maximum if search.settings["maximize"] else np.minimum).accumulate(values)
        label = "the luckiest draw so far" if search.settings["noisy"] else "the best so far"
        axis.step(x, best, where="post", color="black", linewidth=1, label=label)
        axis.legend(frameon=False)
    axis.set(xlabel="evaluations", ylabel="value")


def step_sizes(figure: Figure, search: StoredSearch) -> None:
    axis, x = figure.subplots(), [line["evaluations"] for line in search.generations]
    names = list(search.generations[0]["step_sizes"])[:_MOST_VARIABLES] if search.generations else []
    for place, name in enumerate(names):  # The colours repeat after ten.
        axis.plot(x, [line["step_sizes"][name] for line in search.generations], DASHES[place // 10])
    logarithmic(axis, "y")
    axis.set(xlabel="evaluations", ylabel="standard deviation" + (" / range" if "space" in search.settings else ""))
    figure.legend(
        axis.lines, map(printable, names), loc="outside right upper", ncols=1 + len(names) // 13, frameon=False
    )


def each_variable(figure: Figure, search: StoredSearch) -> None:
    lines = _sample(search)
    points = [variables_of(line["x"]) for line in lines]
    names = list(points[0])[:_MOST_VARIABLES]
    rows, columns = math.ceil(len(names) / _COLUMNS), min(len(names), _COLUMNS)
    figure.set_figheight(0.4 + 2.3 * rows)
    axes = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axis, name in zip(axes.flat, names, strict=False):
        variable, x = search.settings.get("space", {}).get(name, {}), [point[name] for point in points]
        if choices := variable.get("choices"):
            places = {repr(choice): place for place, choice in enumerate(choices)}
            x = [places[repr(value)] + (0.618 * at % 1 - 0.5) / 2 for at, value in enumerate(x)]  # spread, to be seen
            labels = [printable(str(choice))[:16] for choice in choices]
            axis.set_xticks(range(len(choices)), labels, rotation=45 if len(choices) > 3 else 0)
        dots = _scatter(axis, x, lines)
        if variable.get("log"):
            logarithmic(axis, "x")
        axis.set_xlabel(printable(name))
    for axis in axes.flat[len(names) :]:
        axis.set_visible(False)
    axes[0, 0].set_ylabel("value")
    figure.colorbar(dots, ax=axes, label="evaluation", aspect=20 * rows)


def front(figure: Figure, search: StoredSearch) -> None:
    """A panel for each pair of objectives. Other evaluations are grey, and shown only near the front."""
    best = search.front()
    ours, others = (np.array([line["value"] for line in lines]) for lines in (best, _sample(search)))
    ours = ours[:: math.ceil(len(ours) / _MOST_DOTS)]
    units = on_unit_scales(others, ours)
    others = others[(abs(units - 0.5) < 0.75).all(1)]
    pairs, flags = list(itertools.combinations(range(ours.shape[1]), 2)), search.settings["maximize"]
    rows = math.ceil(len(pairs) / 3)
    figure.set_figheight(3.4 * rows)
    for axis, pair in zip(figure.subplots(rows, len(pairs) // rows, squeeze=False).flat, pairs, strict=True):
        axis.scatter(*others[:, pair].T, s=5, color="lightgray", linewidths=0)
        axis.scatter(*ours[:, pair].T, s=9, color="tab:red" if violation_of(best[0]) else "tab:blue", linewidths=0)
        across, up = (f"objective {at + 1}, {'higher' if flags[at] else 'lower'} is better" for at in pair)
        axis.set(xlabel=across, ylabel=up)


def hypervolume(figure: Figure, search: StoredSearch) -> None:
    """Of the feasible points so far, with each objective from 0 to 1 over the last front."""
    import moocore

    if not (
        lines := sorted((line for line in search.ranked() if not violation_of(line)), key=lambda one: one["index"])
    ):
        return
    units = on_unit_scales(search.costs(lines), search.costs(search.front()))
    so_far, counts, volumes = units[:0], [], []
    for part in np.array_split(np.arange(len(lines)), min(len(lines), _STRETCHES)):
        so_far = np.concatenate([so_far, units[part]])
        so_far = so_far[undominated(so_far, np.zeros(len(so_far)))]
        counts.append(lines[part[-1]]["index"] + 1)
        volumes.append(moocore.hypervolume(so_far, ref=np.full(units.shape[1], _REFERENCE)))
    axis = figure.subplots()
    axis.step(counts, volumes, where="post", color="black", linewidth=1)
    axis.set(xlabel="evaluations", ylabel="hypervolume")


def along_the_front(figure: Figure, search: StoredSearch) -> None:
    lines = [line | {"value": line["value"][0]} for line in search.front()]
    settings = search.settings | {"objectives": 1, "maximize": search.settings["maximize"][0]}
    each_variable(figure, dataclasses.replace(search, settings=settings, evaluations=lines))


OF_ONE_OBJECTIVE = {"Progress": progress, "Step sizes": step_sizes, "Each variable against the value": each_variable}
OF_SEVERAL = {
    "The front": front,
    "Hypervolume against evaluations": hypervolume,
    "Step sizes": step_sizes,
    "Each variable on the front, against the first objective": along_the_front,
}
