"""A section's figures, as SVG. Lines and bars are medians over seeds; bands and whiskers span them all."""

from __future__ import annotations

import io
import math
import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter, PercentFormatter

from es.cli.report.comparison import Section, Series, grouped
from es.run.results import Record

# Users' text must not be read as mathematics, and the same runs must give the same page.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "svg.hashsalt": "seedwise"}
STYLE |= {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_AXES = {
    "seconds": "seconds of training",
    "evaluations": "evaluations, or gradients",
    "bytes_sent": "bytes sent by a worker",
}
_DASHES, _MARKERS = ("-", "--", ":", "-."), "osD^vP*X"
_MOST_POINTS = 200
_MOST_MARKERS = 20
_LABEL = 70  # characters


def printable(text: str) -> str:
    shown = "".join(character if character.isprintable() else "\N{REPLACEMENT CHARACTER}" for character in text)
    return shown if len(shown) <= _LABEL else shown[: _LABEL - 1] + "\N{HORIZONTAL ELLIPSIS}"


def _style(section: Section, series: Series) -> dict[str, Any]:
    """A colour of its own, and a dash and a marker for its method."""
    place, count = [one.label for one in section.series].index(series.label), len(section.series)
    method = list(dict.fromkeys(one.method for one in section.series)).index(series.method)
    palettes = matplotlib.colormaps
    return {
        "color": palettes["tab10"](place) if count <= 10 else palettes["turbo"](0.04 + 0.92 * place / (count - 1)),
        "linestyle": _DASHES[method % len(_DASHES)],
        "marker": _MARKERS[method % len(_MARKERS)],
        "markersize": 3.5,
        "label": printable(series.label),
    }


def _band(axis: Axes, x: Any, rows: Any, style: dict[str, Any]) -> None:
    """`rows` has the seeds' values at each x."""
    axis.plot(x, [np.nanmedian(row) for row in rows], markevery=1 + len(x) // _MOST_MARKERS, **style)
    low, high = ([end(row) for row in rows] for end in (np.nanmin, np.nanmax))
    if len(x) == 1:
        axis.vlines(x, low, high, color=style["color"])
    axis.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)


def _legend(figure: Figure, axes: Sequence[Axes]) -> None:
    lines = {label: line for axis in axes for line, label in zip(*axis.get_legend_handles_labels(), strict=True)}
    columns = max(1, min(5, 125 // (max(map(len, lines), default=0) + 9)))
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(lines) / columns))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns, frameon=False, handlelength=3)


def _curve(section: Section, series: Series, amount: str) -> tuple[Any, Any]:
    """With several budgets, the end of each. With one, the validations that all seeds have, and their last."""
    if len(budgets := series.budgets) > 1:
        ends = [statistics.median(getattr(run.points[-1], amount) for run in runs) for runs in budgets]
        return ends, [[section.value(run.points[-1]) for run in runs] for runs in budgets]
    runs = [{point.step: point for point in run.points[:-1]} for run in budgets[0]]
    steps = sorted(set.intersection(*map(set, runs)))
    if len(steps) > _MOST_POINTS:
        steps = [steps[place] for place in np.unique(np.geomspace(1, len(steps), _MOST_POINTS).astype(int) - 1)]
    points = [[run[step] for run in runs] for step in steps] + [[run.points[-1] for run in budgets[0]]]
    x = [statistics.median(getattr(point, amount) for point in seeds) for seeds in points]
    return x, [[section.value(point) for point in seeds] for seeds in points]


def quality(section: Section, figure: Figure) -> bool:
    axes = figure.subplots(1, len(_AXES), sharey=True)
    for axis, (amount, words) in zip(axes, _AXES.items(), strict=True):
        for series in section.series:
            x, rows = _curve(section, series, amount)
            if x[-1] > 0:  # One worker sends nothing.
                _band(axis, x, rows, _style(section, series))
        if not axis.lines:
            axis.text(0.5, 0.5, "one worker sends nothing", ha="center", transform=axis.transAxes)
            axis.set_xlim(1, 10)
        axis.set(xscale="log", xlabel=words)
        axis.xaxis.set_major_formatter("{x:g}" if amount == "seconds" else EngFormatter(sep=""))
        low, high = axis.get_xlim()
        axis.set_xlim(min(low, 10 ** math.floor(math.log10(high) - 1)) if high < 10 * low else low, high)
        axis.xaxis.set_minor_formatter(NullFormatter())
    axes[0].set_ylabel(printable(section.score_name))
    if not section.higher:  # One run that blew up must not flatten the others.
        values = np.concatenate([line.get_ydata() for line in axes[0].lines] or [[1.0]])
        if 0 < 30 * np.nanmin(values) < np.nanmax(values):
            axes[0].set_yscale("log")
            axes[0].yaxis.set_major_formatter("{x:g}")
            axes[0].yaxis.set_minor_formatter(NullFormatter())
    _legend(figure, axes)
    return True


def costs(section: Section, figure: Figure) -> bool:
    figure.set_figheight(1.1 + 0.26 * len(section.series))
    time, memory = figure.subplots(1, 2, sharey=True)
    phases = list(dict.fromkeys(name for one in section.series for run in one.records for name in run.phase_seconds))
    places, left = np.arange(len(section.series)), np.zeros(len(section.series))
    seconds = np.array(
        [[np.median([r.phase_seconds.get(name, 0) for r in s.budgets[-1]]) for s in section.series] for name in phases]
    )
    for name, shares in zip(phases, seconds / seconds.sum(0), strict=True):
        time.barh(places, shares, left=left, label=printable(name))
        left += shares
    for place, series in enumerate(section.series):
        if peaks := [run.summary["peak_memory_bytes"] / 1e6 for run in series.records if run.summary]:
            memory.barh(place, statistics.median(peaks), color="tab:gray")
            memory.hlines(place, min(peaks), max(peaks), color="black")
    time.set_yticks(places, [printable(series.label) for series in section.series])
    time.set(xlabel="share of a step, on worker 0", xlim=(0, 1), ylim=(len(places) - 0.5, -0.5))
    time.xaxis.set_major_formatter(PercentFormatter(1))
    memory.set_xlabel("peak MB of the largest worker")
    _legend(figure, [time])
    return True


def scaling(section: Section, figure: Figure) -> bool:
    if not (found := section.scaling()):
        return False
    kinds = sorted(grouped(found, lambda one: one.weak), key=lambda kind: kind[0].weak)
    axes = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for axis, kind in zip(axes, kinds, strict=True):
        for line in grouped(kind, lambda one: one.series.method):
            for strand in (
                [line] if len(grouped(line, lambda one: one.series.setup.workers)) == len(line) else zip(line)
            ):
                style, workers = _style(section, strand[0].series), [one.series.setup.workers for one in strand]
                style["label"] = printable(strand[0].series.method if strand is line else strand[0].series.label)
                rows = [[1.0], *([one.low, one.efficiency, one.high] for one in strand)]
                _band(axis, [1, *workers], rows, style | {"linestyle": "-", "marker": "o"} if strand is line else style)
        counts = sorted({1, *(one.series.setup.workers for one in kind)})
        axis.set(
            xscale="log",
            xlabel="workers",
            title="weak: work grows with the workers" if kind[0].weak else "strong: fixed work",
        )
        axis.set_xticks(counts, map(str, counts))
        axis.minorticks_off()
    axes[0].set(ylabel="efficiency", ylim=(0, None))
    axes[0].yaxis.set_major_formatter(PercentFormatter(1))
    _legend(figure, axes)
    return True


def reliabilities(runs: list[Record]) -> list[dict[str, Any]]:
    return [run.summary["reliability"] for run in runs if run.summary and "reliability" in run.summary]


def reliability(section: Section, figure: Figure) -> bool:
    calibration, noisy = axes = figure.subplots(1, 2)
    for series in section.series:
        if seeds := reliabilities(series.budgets[-1]):
            style, bins = (
                _style(section, series),
                [one for seed in seeds for one in seed["bins"] if one["examples"] >= 10],
            )
            tenths = sorted(
                grouped(bins, lambda one: min(int(10 * one["confidence"]), 9)), key=lambda t: t[0]["confidence"]
            )
            x = [statistics.median(one["confidence"] for one in tenth) for tenth in tenths]
            _band(calibration, x, [[one["accuracy"] for one in tenth] for tenth in tenths], style)
            levels = grouped((one for seed in seeds for one in seed["noisy"]), lambda one: one["noise"])
            _band(
                noisy,
                [level[0]["noise"] for level in levels],
                [[one["accuracy"] for one in level] for level in levels],
                style,
            )
    if not noisy.lines:
        return False
    calibration.plot([0, 1], [0, 1], color="gray", linewidth=0.6)
    calibration.set(xlabel="confidence, in tenths with ten examples or more", ylabel="test accuracy")
    noisy.set(xlabel="Gaussian noise on the inputs, in their standard deviations", ylabel="test accuracy")
    _legend(figure, axes)
    return True


def frequency(section: Section, figure: Figure) -> bool:
    """Classes that are about equally common share a point, by their test examples. Even classes get no figure."""
    axis = figure.subplots()
    for series in section.series:
        seeds = [rows for run in series.budgets[-1] if (rows := (run.summary or {}).get("by_frequency"))]
        bins = [sorted(grouped(rows, _octave_part), key=lambda alike: alike[0]["in_training"]) for rows in seeds]
        is_uneven = bins and bins[0][-1][-1]["in_training"] > 2 * bins[0][0][0]["in_training"]
        if is_uneven and len(set(map(len, bins))) == 1:
            x = [_by_test_examples(alike, "in_training") for alike in bins[0]]
            rows = [[_by_test_examples(alike, "accuracy") for alike in place] for place in zip(*bins, strict=True)]
            _band(axis, x, rows, _style(section, series))
    if not axis.lines:
        return False
    axis.set_xscale("symlog", linthresh=1)
    axis.xaxis.set_major_formatter("{x:,g}")
    axis.set(xlabel="training examples of a class or an answer", ylabel="test accuracy", ylim=(-0.02, 1.02))
    _legend(figure, [axis])
    return True


def _octave_part(row: dict[str, Any]) -> int:
    return round(2 * math.log2(row["in_training"])) if row["in_training"] else -1


def _by_test_examples(rows: list[dict[str, Any]], name: str) -> float:
    return statistics.fmean([row[name] for row in rows], [row["tested"] for row in rows])


_FIGURES: dict[str, Callable[[Section, Figure], bool]] = {
    "Quality against time, evaluations and bytes": quality,
    "Time by phase, and memory": costs,
    "Scaling efficiency": scaling,
    "Calibration, and accuracy on noisy inputs": reliability,
    "Accuracy against frequency in the training data": frequency,
}


def as_svg(plot: Callable[[Figure], bool]) -> bytes:
    """Empty if `plot` says that it has nothing to show."""
    # Of glyphs that only the browser's fonts have, and of the NaN of runs that diverged.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure, svg = Figure((10, 3.2), layout="constrained"), io.BytesIO()
        if plot(figure):
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def draw(section: Section) -> Iterator[tuple[str, bytes]]:
    """The title and SVG of each figure that these runs have the data for."""
    for title, plot in _FIGURES.items():
        if svg := as_svg(partial(plot, section)):
            yield title, svg
