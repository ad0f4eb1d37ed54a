"""The HTML page. It has no script and loads nothing."""

from __future__ import annotations

import math
import os
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from es.cli.report.comparison import Section, Series, hardware_of, sections
from es.cli.report.markup import Markup, picture, table, tag
from es.cli.report.tuning import Tuning, read_tunings
from es.core.errors import InputError
from es.core.files import write_atomically
from es.run.results import Record, find_runs, find_tunings, read_run
from es.search.folder import SEARCH

if TYPE_CHECKING:
    from es.cli.report.heat import Heat

_HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="Seedwise">
"""
_STYLE = """<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Seedwise report</title><style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; color: #222; }
h2 { margin-top: 3rem; border-bottom: 2px solid #222; overflow-wrap: anywhere; }
.table { overflow-x: auto; } table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #ddd; text-align: right; white-space: nowrap; }
th { white-space: normal; vertical-align: bottom; } th:first-child, td:first-child { text-align: left; }
tr.best { background: #fff3d6; font-weight: 600; } tr.best td:first-child::before { content: "\\2605\\a0"; }
img { width: 100%; } li { overflow-wrap: anywhere; }
</style></head><body>
"""
_METHOD = (
    "Tables are sorted by validation. Figures are medians over seeds, and brackets and bands span the seeds. "
    "\N{MULTIPLICATION SIGN}N is the number of workers. Seconds count training only. Where a method has several "
    "budgets, its curve joins their ends, each from a full schedule, and the rest is of its longest. Crowded runs had "
    "workers that shared a core or a GPU: they are never shown as scaling."
)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _spread(values: Iterable[float]) -> str:
    everything = list(values)
    finite = [value for value in everything if math.isfinite(value)]
    words = [_number(statistics.median(finite))] if finite else []
    if finite and _number(min(finite)) != _number(max(finite)):
        words.append(f"({_number(min(finite))} to {_number(max(finite))})")
    return " ".join(words + [f"[{len(everything) - len(finite)} not finite]"] * (len(finite) < len(everything)))


def _tested(metric: str, summary: dict[str, Any]) -> float | None:
    return summary["test"].get(metric)


def _table(section: Section, target: float | None) -> Markup:
    from es.cli.report.figures import reliabilities

    def of_summaries(value: Callable[..., float | None]) -> Callable[[Series], str]:
        def cell(series: Series) -> str:
            found = (value(run.summary) for run in series.budgets[-1] if run.summary)
            return _spread(number for number in found if number is not None)

        return cell

    def time_to_target(series: Series) -> str:
        times, seeds = ([], 0) if target is None else section.seconds_to(target, series)
        return _spread(times) + f", {len(times)} of {seeds} seeds" * (len(times) < seeds) if times else "not reached"

    columns: dict[str, Callable[[Series], str]] = {
        "Method": lambda series: series.label,
        "Runs": lambda series: str(len(series.budgets[-1])),
        "Seconds": lambda series: _number(statistics.median(run.points[-1].seconds for run in series.budgets[-1])),
        section.score_name.capitalize(): lambda s: _spread(section.value(run.points[-1]) for run in s.budgets[-1]),
        f"Test {section.metric}": of_summaries(partial(_tested, section.metric)),
        f"Test {section.metric} at the best validation": of_summaries(
            lambda summary: summary.get("best", {}).get("test", {}).get(section.metric)
        ),
        **{f"Test {name}": of_summaries(partial(_tested, name)) for name in ("cost", "violations", "takeovers")},
        **({} if target is None else {f"Seconds to validation {section.metric} {target:g}": time_to_target}),
        "ms a step": lambda series: _spread(1e3 * run.step_seconds for run in series.budgets[-1]),
        "Bytes a step and worker": lambda series: _number(statistics.median(r.step_bytes for r in series.budgets[-1])),
        "Calibration error": lambda s: _spread(one["calibration_error"] for one in reliabilities(s.budgets[-1])),
        "Diverged": lambda s: str(sum(record.has_diverged for record in s.records) or ""),
    }
    cells = {name: [cell(series) for series in section.ranked] for name, cell in columns.items()}
    cells = {name: column for name, column in cells.items() if any(column)}
    return table(cells, zip(*cells.values(), strict=True), marks_first=_has_winner(section))


def _has_winner(section: Section) -> bool:
    return len(section.series) > 1 and not math.isnan(section.score(section.ranked[0]))


def _volunteers(record: Record) -> list[dict[str, Any]]:
    listed = (record.summary or {}).get("volunteers")
    return [one for one in listed if isinstance(one, dict)] if isinstance(listed, list) else []


def _credit(volunteer: dict[str, Any]) -> str:
    return f"{volunteer.get('name')}: {volunteer.get('chunks')} chunks" + ", evicted" * bool(volunteer.get("evicted"))


def _section(section: Section, target: float | None, seen_from: Path) -> list[Markup]:
    from es.cli.report.figures import draw
    from es.cli.report.heat import of_section

    records = [record for series in section.series for record in series.records]
    targets = {record.setup.target for record in records} - {None}
    target = float(targets.pop() or 0) if target is None and len(targets) == 1 else target
    machines = ", ".join(sorted({hardware_of(record) for record in records if record.summary})) or "unknown hardware"
    parts = [tag("h2", section.title), tag("p", f"Runs: {len(records)}, on {machines}.")]
    if _has_winner(section):
        parts.append(tag("p", tag("strong", f"{section.verdict}.")))
    parts += [_table(section, target), *_heat_maps(of_section(section))]
    for title, svg in draw(section):
        parts += picture(title, svg, section.title)
    folders = []
    for series in section.series:
        places = (os.path.relpath(record.folder, seen_from) for record in series.records)
        folders.append(tag("li", f"{series.label}: {', '.join(places)}"))
    if helpers := [tag("li", _credit(one)) for record in records for one in _volunteers(record)]:
        parts.append(tag("details", tag("summary", "Volunteers"), tag("ul", *helpers)))
    return [*parts, tag("details", tag("summary", "Run folders"), tag("ul", *folders))]


def _heat_maps(heats: Iterable[Heat]) -> list[Markup]:
    from es.cli.report.figures import as_svg

    parts = []
    for heat in heats:
        title = f"{heat.subject}, by {' and '.join(heat.names).replace('_', ' ')}"
        parts += picture(title, as_svg(heat.draw), heat.metric)
    return parts


def _trials(tunings: Sequence[Tuning]) -> list[Markup]:
    from es.cli.report.heat import of_tuning

    parts = [tag("h2", "Trials")] if tunings else []
    for tuning in tunings:
        header, *rows = tuning.rows()
        parts.append(tag("p", tag("strong", f"{tuning.verdict}.")))
        parts += [table(header, rows, marks_first=tuning.trials[0].score is not None), *_heat_maps(of_tuning(tuning))]
    return parts


def _check_free(out: Path) -> None:
    if out.exists():
        with out.open("rb") as file:
            if file.read(len(_HEAD)) not in (_HEAD.encode(), b""):
                raise InputError(f"{out} exists and is not a report: choose another --out")


def _readable(places: Sequence[Path], seen_from: Path) -> tuple[list[Record], list[Markup], list[str]]:
    """The training runs, the page's parts for trials and searches, and what is wrong with the other folders."""
    from es.cli.report.searches import show_search

    records, searches, faults = [], [], []
    for folder in find_runs(places):
        try:
            if (folder / SEARCH).exists():
                searches += show_search(folder)
            else:
                records.append(read_run(folder, seen_from))
        except InputError as error:
            faults.append(str(error))
    if not records and not searches:
        raise InputError(faults[0])
    tunings = []
    for file in find_tunings([record.folder for record in records], places):
        try:
            tunings += read_tunings(file)
        except InputError as error:
            faults.append(str(error))
    return records, _trials(tunings) + searches, faults


def write_report(
    places: Sequence[Path], out: Path, target: float | None, tunings: Sequence[Tuning] = ()
) -> list[Section]:
    """A run that cannot be read is named, on the page too, and left out."""
    try:
        _check_free(out)
        records, others, faults = _readable(places, out.parent)
        parts = [tag("h1", "Seedwise report")] + [tag("p", _METHOD)] * bool(records)
        for fault in faults:
            print(f"es: left out: {fault}", file=sys.stderr)
            parts.append(tag("p", tag("strong", "Left out:"), fault))
        found = sections(records)
        parts += [part for section in found for part in _section(section, target, out.parent)]
        parts += _trials(tunings) + others
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, f"{_HEAD}{_STYLE}{''.join(parts)}</body></html>\n".encode(errors="backslashreplace"))
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from None
    return found
