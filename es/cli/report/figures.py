"""The report's figures. Each function draws on an empty figure, and leaves it empty if it has nothing to show.

Lines and bars are medians over seeds. Bands and whiskers span all the seeds.
"""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable, Iterable
from statistics import fmean, median
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, PercentFormatter

from es.cli.report.comparison import Cells, Section, Series, grouped, is_a_grid
from es.core.settings import Table
from es.run.results import Point

# Users' text must not be read as mathematics, and the same runs must give the same page.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none", "svg.hashsalt": "seedwise"}
STYLE |= {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_SPENT = {
    "seconds": "seconds of training",
    "evaluations": "evaluations, or gradients",
    "bytes_sent": "bytes sent by a worker",
}
DASHES, _MARKERS = ("-", "--", ":", "-."), "osD^vP*X"
_MOST_POINTS, _MOST_MARKERS = 200, 20  # in a curve, and on it
_STRETCHES = 20  # of a run, over which its signals are averaged
_LABEL = 70  # characters


def as_svg(draw: Callable[..., None], *arguments: Any) -> bytes:
    """Empty if `draw(figure, *arguments)` has nothing to show."""
    # The warnings are of glyphs that only the browser's fonts have, and of the NaN of runs that diverged.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):
        figure, svg = Figure((10, 3.2), layout="constrained"), io.BytesIO()
        draw(figure, *arguments)
        if any(axis.has_data() for axis in figure.axes):
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def printable(text: str) -> str:
    shown = "".join(character if character.isprintable() else "\N{REPLACEMENT CHARACTER}" for character in text)
    return shown if len(shown) <= _LABEL else shown[: _LABEL - 1] + "\N{HORIZONTAL ELLIPSIS}"


def logarithmic(axis: Axes, which: str, formatter: Any = "{x:g}") -> None:
    """With plain labels, as no text is drawn as mathematics. On a short axis, 2 and 5 have labels too."""
    ticks = axis.xaxis if which == "x" else axis.yaxis
    low, high = ticks.get_data_interval()
    if high <= 0:  # No value is finite.
        return
    axis.set(**{f"{which}scale": "log"})
    ticks.set_major_formatter(formatter)
    ticks.set_minor_locator(LogLocator(subs=(2, 5)))
    ticks.set_minor_formatter(formatter if 0 < high < 100 * low else NullFormatter())


def _legend(figure: Figure) -> None:
    lines = {label: line for axis in figure.axes for line, label in zip(*axis.get_legend_handles_labels(), strict=True)}
    columns = max(1, min(5, 125 // (max(map(len, lines), default=0) + 9)))
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(lines) / columns))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=columns, frameon=False, handlelength=3)


def _band(axis: Axes, section: Section, series: Series, groups: Iterable[Any], label: str | None = None) -> None:
    """A line with a point for each group of (x, y) pairs. The colour is the series', and the dash is its method's."""
    if not (pairs := sorted(map(np.array, groups), key=lambda group: np.median(group[:, 0]))):
        return
    x = [np.median(group[:, 0]) for group in pairs]
    y, low, high = ([of(group[:, 1]) for group in pairs] for of in (np.nanmedian, np.nanmin, np.nanmax))
    place, count, palettes = section.series.index(series), len(section.series), matplotlib.colormaps
    colour = palettes["tab10"](place) if count <= 10 else palettes["turbo"](0.04 + 0.92 * place / (count - 1))
    method = list(dict.fromkeys(one.method for one in section.series)).index(series.method)
    style, name = _MARKERS[method % len(_MARKERS)] + DASHES[method % len(DASHES)], printable(label or series.label)
    axis.plot(x, y, style, color=colour, markersize=3.5, markevery=1 + len(x) // _MOST_MARKERS, label=name)
    axis.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    if len(x) == 1:
        axis.vlines(x, low, high, color=colour)


def _curve(series: Series) -> list[list[Point]]:
    """With several budgets, the end of each. With one, the validations that all seeds have, and their last."""
    ends = [[run.points[-1] for run in runs] for runs in series.budgets]
    if len(ends) > 1:
        return ends
    by_step = grouped((point for run in series.longest for point in run.points[:-1]), lambda point: point.step)
    common = [points for points in by_step if len(points) == len(series.longest)]
    if len(common) > _MOST_POINTS:
        common = [common[place] for place in np.unique(np.geomspace(1, len(common), _MOST_POINTS).astype(int) - 1)]
    return common + ends


def quality(figure: Figure, section: Section) -> None:
    has_episodes = any(run.points[-1].env_steps for run in section.records)
    spent = {"env_steps": "environment steps"} | _SPENT if has_episodes else _SPENT
    axes = figure.subplots(1, len(spent), sharey=True)
    for axis, (amount, words) in zip(axes, spent.items(), strict=True):
        for series in section.series:
            groups = [[(getattr(point, amount), section.value(point)) for point in seeds] for seeds in _curve(series)]
            if groups[-1][0][0] > 0:  # One worker sends nothing.
                _band(axis, section, series, groups)
        axis.set_xlabel(words)
        if axis.lines:
            logarithmic(axis, "x", "{x:g}" if amount == "seconds" else EngFormatter(sep=""))
        else:
            axis.text(0.5, 0.5, "one worker sends nothing", ha="center", transform=axis.transAxes)
            axis.set_xticks([])
    axes[0].set_ylabel(printable(section.score_name))
    low, high = axes[0].yaxis.get_data_interval()
    if section.sign < 0 < 30 * low < high:  # One run that blew up must not flatten the others.
        logarithmic(axes[0], "y")
    _legend(figure)


def drift(figure: Figure, section: Section) -> None:
    """Each point is a mean over a stretch of steps. The dotted lines mark what noise alone would give."""
    signal, distance = figure.subplots(1, 2)
    for series in section.series:
        readings = [run.readings for run in series.longest]
        walks = (zip(one["distance"], one["random_walk"], strict=False) for one in readings)
        ratios = [[(step, far / walk) for (step, far), (_, walk) in pairs if walk] for pairs in walks]
        for axis, seeds in ((signal, [one["signal"] for one in readings]), (distance, ratios)):
            count = min([_STRETCHES, *(len(seed) for seed in seeds if seed)])
            means = [[part.mean(0) for part in np.array_split(np.array(seed), count)] for seed in seeds if seed]
            _band(axis, section, series, zip(*means, strict=True))
    for axis, level in ((signal, 0), (distance, 1)):
        if axis.lines:
            axis.axhline(level, color="gray", linestyle=":")
    signal.set(xlabel="steps", ylabel="signal")
    distance.set(xlabel="steps", ylabel="distance from the start / a random walk's")
    _legend(figure)


def costs(figure: Figure, section: Section) -> None:
    figure.set_figheight(1.1 + 0.26 * len(section.series))
    time, memory = figure.subplots(1, 2, sharey=True)
    phases = list(dict.fromkeys(name for run in section.records for name in run.phase_seconds))
    places, left = np.arange(len(section.series)), np.zeros(len(section.series))
    seconds = np.array(
        [[median(run.phase_seconds.get(name, 0) for run in one.longest) for one in section.series] for name in phases]
    )
    for name, shares in zip(phases, seconds / seconds.sum(0), strict=True):
        time.barh(places, shares, left=left, label=printable(name))
        left += shares
    for place, series in enumerate(section.series):
        if peaks := [run.summary["peak_memory_bytes"] / 1e6 for run in series.records if run.summary]:
            memory.barh(place, median(peaks), color="tab:gray")
            memory.hlines(place, min(peaks), max(peaks), color="black")
    time.set_yticks(places, [printable(series.label) for series in section.series])
    time.set(xlabel="share of a step, on worker 0", xlim=(0, 1), ylim=(len(places) - 0.5, -0.5))
    time.xaxis.set_major_formatter(PercentFormatter(1))
    memory.set_xlabel("peak MB of the largest worker")
    _legend(figure)


def scaling(figure: Figure, section: Section) -> None:
    """A line for each method, or for each of its series if two have as many workers."""
    if not (kinds := grouped(sorted(section.scaling(), key=lambda one: one.weak), lambda one: one.weak)):
        return
    for axis, kind in zip(figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0], kinds, strict=True):
        for kin in grouped(kind, lambda one: one.series.method):
            is_one_line = len({one.series.workers for one in kin}) == len(kin)
            for line in [kin] if is_one_line else [[one] for one in kin]:
                groups = [[(1, 1.0)], *([(one.series.workers, each) for each in one.efficiencies] for one in line)]
                _band(axis, section, line[0].series, groups, line[0].series.method if is_one_line else None)
        counts = sorted({1, *(one.series.workers for one in kind)})
        axis.set_title("weak: work grows with the workers" if kind[0].weak else "strong: fixed work")
        axis.set(xscale="log", xlabel="workers", xticks=counts, xticklabels=counts)
        axis.minorticks_off()
    figure.axes[0].set(ylabel="efficiency", ylim=(0, None))
    figure.axes[0].yaxis.set_major_formatter(PercentFormatter(1))
    _legend(figure)


def reliability(figure: Figure, section: Section) -> None:
    calibration, noisy = figure.subplots(1, 2)
    for series in section.series:
        seeds = [run.summary["reliability"] for run in series.longest if "reliability" in run.summary]
        bins = [(one["confidence"], one["accuracy"]) for seed in seeds for one in seed["bins"] if one["examples"] >= 10]
        levels = [(one["noise"], one["accuracy"]) for seed in seeds for one in seed["noisy"]]
        _band(calibration, section, series, grouped(bins, lambda pair: min(int(10 * pair[0]), 9)))
        _band(noisy, section, series, grouped(levels, lambda pair: pair[0]))
    if noisy.lines:
        calibration.plot([0, 1], [0, 1], color="gray", linewidth=0.6)
    calibration.set(xlabel="confidence, in tenths with ten examples or more", ylabel="test accuracy")
    noisy.set(xlabel="Gaussian noise on the inputs, in their standard deviations", ylabel="test accuracy")
    _legend(figure)


def frequency(figure: Figure, section: Section) -> None:
    """Classes within half an octave share a point, weighted by their test examples. Even classes get no figure."""

    def half_octave(row: Table) -> int:
        return round(2 * math.log2(row["in_training"])) if row["in_training"] else -1

    def point(rows: list[Table]) -> list[float]:
        tested = [row["tested"] for row in rows]
        return [fmean([row[name] for row in rows], tested) for name in ("in_training", "accuracy")]

    axis = figure.subplots()
    for series in section.series:
        bins = [rows for run in series.longest for rows in grouped(run.summary.get("by_frequency") or [], half_octave)]
        counts = [row["in_training"] for rows in bins for row in rows]
        if counts and max(counts) > 2 * min(counts):
            seeds = grouped(bins, lambda rows: half_octave(rows[0]))
            _band(axis, section, series, (list(map(point, alike)) for alike in seeds))
    axis.set_xscale("symlog", linthresh=1)
    axis.xaxis.set_major_formatter("{x:,g}")
    axis.set(xlabel="training examples of a class or an answer", ylabel="test accuracy", ylim=(-0.02, 1.02))
    _legend(figure)


def heat_map(figure: Figure, cells: Cells, metric: str, sign: int) -> None:
    """Colours go by rank, as one run that blew up would leave all others alike."""

    def ticks(name: str) -> list[str]:
        values = {str(settings.get(name)): settings.get(name) for settings, _ in cells}
        return sorted(
            values, key=lambda text: (0, values[text]) if isinstance(values[text], int | float) else (1, text)
        )

    if not is_a_grid(cells):
        return
    across, up = cells[0][0]
    columns, rows = ticks(across), ticks(up)
    grid = np.full((len(rows), len(columns)), math.nan)
    for settings, score in cells:
        grid[rows.index(str(settings.get(up))), columns.index(str(settings.get(across)))] = score
    scores = np.sort(sign * grid[np.isfinite(grid)])
    shades = np.where(np.isfinite(grid), scores.searchsorted(sign * grid, "right") / len(scores), math.nan)

    figure.set_figheight(1.1 + 0.4 * len(rows))
    axis, colours = figure.subplots(), matplotlib.colormaps["Blues"].with_extremes(bad="whitesmoke")
    axis.pcolormesh(np.arange(len(columns)), np.arange(len(rows)), shades, cmap=colours, vmin=0, vmax=1.15)
    for (row, column), shade in np.ndenumerate(shades):
        text = "none" if math.isnan(shade) else f"{grid[row, column]:.4g}"
        axis.text(column, row, text, ha="center", va="center", color="white" if shade > 0.7 else "black")
        if shade == 1:
            outline = Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, color="darkorange", linewidth=2.5)
            axis.add_patch(outline).set_clip_on(False)
    axis.set_xticks(range(len(columns)), map(printable, columns))
    axis.set_yticks(range(len(rows)), map(printable, rows))
    axis.set(xlabel=printable(across.replace("_", " ")), ylabel=printable(up.replace("_", " ")))
    axis.set_title(printable(f"{metric}; darker is better"))


OF_RUNS = {
    "Quality against time, evaluations and bytes": quality,
    "Signal and drift": drift,
    "Time by phase, and memory": costs,
    "Scaling efficiency": scaling,
    "Calibration, and accuracy on noisy inputs": reliability,
    "Accuracy against frequency in the training data": frequency,
}
