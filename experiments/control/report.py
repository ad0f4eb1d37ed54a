"""A table and the learning curves of the runs that `run.py` has stored."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

Result = dict[str, Any]
COSTS = {
    "evaluations": "Training episodes",
    "env_steps": "Time steps",
    "train_seconds": "Seconds of training",
    "wall_seconds": "Seconds in all",
}


def _by(results: Iterable[Result], *names: str) -> dict[tuple[Any, ...], list[Result]]:
    groups: dict[tuple[Any, ...], list[Result]] = {}
    for result in sorted(results, key=lambda result: (result["task"], result["entrant"], result["seed"])):
        groups.setdefault(tuple(result[name] for name in names), []).append(result)
    return groups


def _missed(run: Result) -> bool:
    return run["target"] is not None and run["stop_reason"] != "target"


def spread(runs: list[Result], cost: str) -> str:
    """The median and the range. A run that missed its target would have needed more, so it gives only a lower bound."""

    def show(statistic: Callable[[Iterable[float]], float]) -> str:
        least = statistic(run[cost] for run in runs)
        most = statistic(math.inf if _missed(run) else run[cost] for run in runs)
        return f"{'over ' if most > least else ''}{least:,.0f}"

    return show(statistics.median) + (f" ({show(min)} to {show(max)})" if len(runs) > 1 else "")


def _span(values: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:,.0f}" for value in (min(values), max(values))))


def _row(runs: list[Result], rivals: list[Result], costs: Iterable[str]) -> dict[str, str]:
    first = runs[0]
    row = {"Task": first["task"], "Trainer": first["entrant"]}
    if first["limit"] is not None:
        row["Limit"] = f"{first['limit']:,.0f} s"
    if first["target"] is not None:
        row["Target"] = f"{first['target']:,}"
        row["Reached"] = f"{sum(not _missed(run) for run in runs)} of {len(runs)}"
        row["Passed the test"] = str(sum(run["test"]["return"] >= run["target"] for run in runs))
    row |= {COSTS[cost]: spread(runs, cost) for cost in costs}
    row["Test returns"] = _span([run["test"]["return"] for run in runs])
    if first["target"] is None:
        fewest = min(run["env_steps"] for run in rivals)
        returns = [np.interp(fewest, run["curve"]["env_steps"], run["curve"]["return"]) for run in runs]
        row["Validation at equal time steps"] = f"{_span(returns)} at {fewest:,}"
    return row


def table(results: list[Result], costs: Iterable[str]) -> str:
    rows = [
        _row(runs, rivals, costs)
        for rivals in _by(results, "task", "limit").values()
        for runs in _by(rivals, "entrant").values()
    ]
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(results: list[Result], costs: Iterable[str], path: Path) -> None:
    """A panel for each task and each cost that the curves have. Where trainers are compared, each has one colour."""
    tasks, entrants = _by(results, "task"), sorted({run["entrant"] for run in results})
    panels = [(cost, runs) for cost in costs if cost in results[0]["curve"] for runs in tasks.values()]
    columns = min(len(tasks), 4) if len(tasks) > 1 else len(panels)
    rows = math.ceil(len(panels) / columns)
    figure = plt.figure(figsize=(3.6 * columns, 3 * rows), layout="constrained")
    legend = {}
    for place, (cost, runs) in enumerate(panels, 1):
        axis = figure.add_subplot(rows, columns, place, title=runs[0]["task"], xlabel=COSTS[cost], ylabel="return")
        for run in runs:
            curve, colour = run["curve"], f"C{entrants.index(run['entrant'])}" if len(entrants) > 1 else None
            legend[run["entrant"]] = axis.plot(curve[cost], curve["return"], ".-", color=colour, linewidth=0.8)[0]
        if runs[0]["target"] is not None:
            axis.axhline(runs[0]["target"], color="grey", linestyle=":")
    if len(entrants) > 1:
        figure.legend(map(legend.get, entrants), entrants, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
    plt.close(figure)
