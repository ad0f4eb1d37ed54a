"""The part of a report that shows a search of `minimize`."""

from __future__ import annotations

import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from es.cli.report.figures import as_svg, printable
from es.cli.report.markup import Markup, picture, table, tag
from es.core.errors import InputError, first_line
from es.search.folder import Line, StoredSearch, has_succeeded, read_search, violation_of

_MOST_VARIABLES = 24  # that are drawn
_MOST_POINTS = 1500  # in one plot
_COLUMNS = 4


def _successes(search: StoredSearch) -> list[Line]:
    return sorted(filter(has_succeeded, search.evaluations), key=lambda line: line["index"])


def _shown(search: StoredSearch) -> list[Line]:
    """Evenly spread evaluations, and the best."""
    successes = _successes(search)
    return [*successes[:: math.ceil(len(successes) / _MOST_POINTS)], search.ranked()[0]]


def _named(x: Any) -> dict[str, Any]:
    return x if isinstance(x, dict) else {f"x[{at}]": value for at, value in enumerate(x[:_MOST_VARIABLES])}


def _text(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _make_logarithmic(axis: Axes, which: str) -> None:
    """With plain labels, since the page draws no text as mathematics."""
    axis.set(**{f"{which}scale": "log"})
    ticks = axis.xaxis if which == "x" else axis.yaxis
    ticks.set_major_formatter("{x:g}")
    low, high = ticks.get_data_interval()
    ticks.set_minor_formatter("{x:g}" if 0 < high < 10 * low else NullFormatter())


def _scatter(axis: Axes, x: Any, evaluations: list[Line]) -> Any:
    """Later points are lighter, and infeasible ones are crosses."""
    x, values = np.array(x), np.array([one["value"] for one in evaluations])
    order = np.array([one["index"] for one in evaluations])
    is_feasible = np.array([violation_of(one) == 0 for one in evaluations])
    axis.scatter(x[~is_feasible], values[~is_feasible], s=9, marker="x", color="tab:red", linewidths=0.6)
    if values.min() > 0 and values.max() > 50 * values.min():
        _make_logarithmic(axis, "y")
    return axis.scatter(x[is_feasible], values[is_feasible], s=7, c=order[is_feasible], linewidths=0)


def _progress(search: StoredSearch, figure: Figure) -> bool:
    axis, shown = figure.subplots(), _shown(search)
    _scatter(axis, [one["index"] + 1 for one in shown], shown)
    if feasible := [one for one in _successes(search) if violation_of(one) == 0]:
        better = np.maximum if search.settings["maximize"] else np.minimum
        best = better.accumulate([one["value"] for one in feasible])
        label = "the luckiest draw so far" if search.settings["noisy"] else "the best so far"
        axis.step([one["index"] + 1 for one in feasible], best, where="post", color="black", linewidth=1, label=label)
        axis.legend(frameon=False)
    axis.set(xlabel="evaluations", ylabel="value")
    return True


def _step_sizes(search: StoredSearch, figure: Figure) -> bool:
    names = list(search.generations[0]["step_sizes"])[:_MOST_VARIABLES] if search.generations else []
    if not names:
        return False
    axis, x = figure.subplots(), [one["evaluations"] for one in search.generations]
    lines = [
        axis.plot(x, [one["step_sizes"][name] for one in search.generations], ("-", "--", ":")[at // 10])[0]
        for at, name in enumerate(names)
    ]
    _make_logarithmic(axis, "y")
    unit = " / range" * ("space" in search.settings)
    axis.set(xlabel="evaluations", ylabel=f"standard deviation{unit}")
    figure.legend(lines, map(printable, names), loc="outside right upper", ncols=1 + len(names) // 13, frameon=False)
    return True


def _variables(search: StoredSearch, figure: Figure) -> bool:
    shown = _shown(search)
    points = [_named(one["x"]) for one in shown]
    names = list(points[0])[:_MOST_VARIABLES]
    rows, columns = math.ceil(len(names) / _COLUMNS), min(len(names), _COLUMNS)
    figure.set_figheight(0.4 + 2.3 * rows)
    axes = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axis, name in zip(axes.flat, names, strict=False):
        kind, x = search.settings.get("space", {}).get(name, {}), [point[name] for point in points]
        if "choices" in kind:
            labels = [repr(label) for label in kind["choices"]]
            x = [
                labels.index(repr(value)) + (0.618 * one["index"] % 1 - 0.5) / 2
                for value, one in zip(x, shown, strict=True)
            ]
            axis.set_xticks(range(len(labels)), [printable(_text(label))[:16] for label in kind["choices"]])
            axis.tick_params("x", labelrotation=45 if len(labels) > 3 else 0)
        elif kind.get("log"):
            _make_logarithmic(axis, "x")
        dots = _scatter(axis, x, shown)
        axis.set_xlabel(printable(name))
    for axis in axes.flat[len(names) :]:
        axis.set_visible(False)
    axes[0, 0].set_ylabel("value")
    figure.colorbar(dots, ax=axes, label="evaluation", aspect=20 * rows)
    return True


_FIGURES = {"Progress": _progress, "Step sizes": _step_sizes, "Each variable against the value": _variables}


def _outcome(search: StoredSearch, best: Line, failures: int) -> str:
    count = len(search.evaluations)
    words = f"Method {search.settings['method']}, {count:,} evaluations, of which {failures:,} failed. "
    if (summary := search.summary) is None:
        words += f"The search has not ended. Its best value so far is {_text(best['value'])}."
    elif summary.get("standard_error") is None:
        words += f"The best value is {_text(summary['value'])}."
    else:
        words += f"The recommended point has the value {_text(summary['value'])}, "
        words += f"with a standard error of {summary['standard_error']:.2g}."
    if search.settings["constraints"]:
        words += " No point is feasible." if violation_of(best) else " Red crosses are infeasible."
    return words


def _parts(folder: Path, search: StoredSearch) -> list[Markup]:
    best, failures = search.ranked()[0], [line for line in search.evaluations if not has_succeeded(line)]
    point = _named(best["x"] if search.summary is None else search.summary["best"])
    parts = [tag("h2", f"Search {folder}"), tag("p", _outcome(search, best, len(failures)))]
    parts.append(table(["Variable", "Best"], [(name, _text(value)) for name, value in point.items()]))
    for title, plot in _FIGURES.items():
        if svg := as_svg(partial(plot, search)):
            parts += picture(title, svg, str(folder))
    if causes := Counter(one.get("error", "gave NaN or infinity") for one in failures):
        items = [tag("li", f"{count:,} {cause}") for cause, count in causes.most_common(20)]
        parts.append(tag("details", tag("summary", "Failures"), tag("ul", *items)))
    return parts


def show_search(folder: Path) -> list[Markup]:
    search = read_search(folder)
    if not any(map(has_succeeded, search.evaluations)):
        raise InputError(f"no evaluation in {folder} has succeeded")
    try:
        return _parts(folder, search)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the search in {folder} is damaged: {type(error).__name__}, {first_line(error)}") from None
