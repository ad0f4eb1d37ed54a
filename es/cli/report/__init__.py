"""`es report`: run folders as one HTML page, which has no script and loads nothing. It needs no torch and no data.

The page is built as a tree of elements, so users' text is escaped wherever it appears.
"""

from __future__ import annotations

import argparse
import base64
import json
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from es.cli.report import figures, searches
from es.cli.report.comparison import Cells, Section, Series, Tuning, grouped, hardware_of, has_diverged, sections
from es.core.errors import InputError
from es.core.files import first_bytes, writing_out
from es.core.readers import any_number
from es.run.gain import verdict_in_words
from es.run.manifest import CONFIG, METRICS, TRIALS, TUNING
from es.run.results import blaming, read_json, read_run
from es.search.folder import SEARCH, Line, has_succeeded, read_search, violation_of

_MARK = '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="Seedwise">\n'
_HEAD = """<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Seedwise report</title><style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 70rem; margin: 2rem auto; padding: 0 1rem; color: #222; }
h2 { margin-top: 3rem; border-bottom: 2px solid #222; overflow-wrap: anywhere; }
table { display: block; overflow-x: auto; border-collapse: collapse; font-size: 13px; font-variant: tabular-nums; }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #ddd; text-align: right; white-space: nowrap; }
th { white-space: normal; vertical-align: bottom; } th:first-child, td:first-child { text-align: left; }
tr.best { background: #fff3d6; font-weight: 600; } tr.best td:first-child::before { content: "\\2605\\a0"; }
img { width: 100%; } li { overflow-wrap: anywhere; white-space: pre-wrap; }
</style></head>
"""
_FRONT_ROWS = 15
_HOW_TO_READ = (
    "Tables are sorted by validation. Figures are medians over seeds, and brackets and bands span the seeds. "
    "\N{MULTIPLICATION SIGN}N is the number of workers. Seconds count training only. Where a method has several "
    "budgets, its curve joins their ends, each from a full schedule, and the rest is of its longest. Crowded runs had "
    "workers that shared a core or a GPU: they are never shown as scaling. A run has learnt if its best validation "
    "beats its start's by more than chance. The signal is how well two halves of a batch agree on the members."
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="a run, or a folder with runs under it")
    parser.add_argument("--out", metavar="FILE.html", type=Path, required=True)
    parser.add_argument("--target", metavar="V", help="also give the time to this main validation metric")


def run(flags: argparse.Namespace) -> int:
    write_report(flags.folders, flags.out, None if flags.target is None else any_number("--target", flags.target))
    print(f"the report is in {flags.out}")
    return 0


def write_report(places: Sequence[Path], out: Path, target: float | None, tuning: Path | None = None) -> list[Section]:
    """Of the runs, searches and sweeps' trials at or under `places`, and of the trials in the file `tuning`."""
    if out.is_dir():
        raise InputError(f"cannot write {out}: Is a directory")
    if out.exists() and first_bytes(out, len(_MARK)) not in (_MARK.encode(), b""):
        raise InputError(f"{out} exists and is not a report: choose another --out")
    paths = {path.resolve(): path for place in places for path in _find(place)}
    records, others, faults = [], [], []
    for path in [*paths.values(), *filter(None, [tuning])]:
        try:
            with blaming(path):
                if path.is_file() or (path / SEARCH).exists():
                    others.append(_trials(path) if path.is_file() else _search(path))
                else:
                    records.append(read_run(path, out.parent))
        except InputError as error:
            faults.append(str(error))
    if not records and not others:
        raise InputError(faults[0])

    body, found = Element("body"), sections(records)
    _add(body, "h1", "Seedwise report")
    _add(body, "p", _HOW_TO_READ if records else "")
    for fault in faults:
        print(f"es: left out: {fault}", file=sys.stderr)
        _add(_add(body, "p"), "strong", "Left out: ").tail = fault
    body.extend([*(_runs(section, target, out.parent) for section in found), *others])
    page = f"{_MARK}{_HEAD}{tostring(body, 'unicode', 'html')}</html>\n"
    with writing_out(out) as partial:
        partial.write_bytes(page.encode(errors="backslashreplace"))
    return found


def _find(place: Path) -> list[Path]:
    """The folders of runs and searches. Of a sweep's trials, only the file that ranks them."""
    found = []
    for name, children, files in os.walk(place):
        if (CONFIG in files and METRICS in files) or SEARCH in files:
            found.append(Path(name))
            children.clear()
        elif (tuning := Path(name, TRIALS, TUNING)).is_file():
            found.append(tuning)
        children[:] = sorted(set(children) - {TRIALS})
    if not found:
        raise InputError(f"{place} " + ("is not a run folder, and holds none" if place.exists() else "does not exist"))
    return found


def _runs(section: Section, target: float | None, seen_from: Path) -> Element:
    part, records = Element("section"), section.records
    if target is None and len(targets := {run.config["target"] for run in records if "target" in run.config}) == 1:
        target = targets.pop()
    machines = ", ".join(sorted({hardware_of(run) for run in records if run.summary})) or "unknown hardware"
    _add(part, "h2", section.title)
    _add(part, "p", f"Runs: {len(records)}, on {machines}.")
    if has_winner := len(section.series) > 1 and not math.isnan(section.score(section.ranked[0])):
        _add(_add(part, "p"), "strong", f"{section.verdict}.")
    _add_table(part, [dict(_row(section, series, target)) for series in section.ranked], has_winner)
    for subject, cells in section.grids():
        _add_heat_map(part, subject, cells, section.score_name, section.sign)
    for title, draw in figures.OF_RUNS.items():
        _add_figure(part, title, section.title, figures.as_svg(draw, section))
    judged = ((os.path.relpath(run.folder, seen_from), run.summary.get("learning")) for run in records)
    _add_list(part, "Gains over the start", (f"{name}: {verdict_in_words(one)}" for name, one in judged if one))
    for run in records:
        title = f"What {os.path.relpath(run.folder, seen_from)} wrote in its test"
        _add_list(part, title, map(_dialogue, run.summary.get("samples", [])))
    volunteers = (one for run in records for one in run.summary.get("volunteers", []))
    _add_list(part, "Volunteers", map(_credit, volunteers))
    folders = ((s.label, ", ".join(os.path.relpath(r.folder, seen_from) for r in s.records)) for s in section.series)
    _add_list(part, "Run folders", map(": ".join, folders))
    return part


def _dialogue(sample: dict[str, Any]) -> str:
    prompt = sample.get("prompt")
    messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    lines = []
    for message in [*messages, *(sample["messages"] or [{"role": "assistant", "content": sample.get("text")}])]:
        calls = [json.dumps(call.get("function"), ensure_ascii=False) for call in message.get("tool_calls") or ()]
        lines.append(" ".join([f"{message.get('role')}:", str(message.get("content") or ""), *calls]))
    return "\n".join([*lines, f"reward: {sample.get('reward')}"])


def _credit(volunteer: dict[str, Any]) -> str:
    return f"{volunteer.get('name')}: {volunteer.get('chunks')} chunks" + ", evicted" * bool(volunteer.get("evicted"))


def _row(section: Section, series: Series, target: float | None) -> Iterator[tuple[str, str]]:
    """Each column's heading and text."""
    runs, metric = series.longest, section.metric

    def summarised(*keys: str) -> str:
        values: list[Any] = [run.summary for run in runs]
        for key in keys:
            values = [value[key] for value in values if key in value]
        return _spread(values)

    yield "Method", series.label
    yield "Runs", str(len(runs))
    yield "Seconds", _number(median(run.points[-1].seconds for run in runs))
    yield "Environment steps", _spread([run.points[-1].env_steps for run in runs if run.points[-1].env_steps])
    yield section.score_name.capitalize(), _spread([section.value(run.points[-1]) for run in runs])
    yield "At the start", summarised("start", "validation", metric)
    yield (
        "Has learnt",
        _have_learnt([run.summary["learning"]["has_learnt"] for run in runs if "learning" in run.summary]),
    )
    tested = {name for run in section.records for name in run.summary.get("test", ())}
    yield from ((f"Test {name}", summarised("test", name)) for name in sorted(tested) if name.startswith("pass@"))
    yield "Signal", summarised("signal")
    yield f"Test {metric}", summarised("test", metric)
    yield f"Test {metric} at the best validation", summarised("best", "test", metric)
    yield from ((f"Test {name}", summarised("test", name)) for name in ("cost", "violations", "takeovers"))
    if target is not None:
        yield f"Seconds to validation {metric} {target:g}", _time_to(target, section, series)
    yield "ms a step", _spread([1e3 * run.step_seconds for run in runs])
    yield "Bytes a step and worker", _number(median(run.step_bytes for run in runs))
    yield "Calibration error", summarised("reliability", "calibration_error")
    yield "Diverged", str(sum(map(has_diverged, series.records)) or "")


def _have_learnt(verdicts: list[bool | None]) -> str:
    words = Counter({True: "yes", False: "not shown", None: "unknown"}[verdict] for verdict in verdicts)
    return ", ".join(word if len(verdicts) == 1 else f"{count} {word}" for word, count in words.most_common())


def _time_to(target: float, section: Section, series: Series) -> str:
    """For each seed, the soonest that any of its runs reached the target."""
    seeds = grouped(series.records, lambda run: run.config.get("seed"))
    reached = [
        [p.seconds for r in runs for p in r.points if section.sign * (section.value(p) - target) >= 0] for runs in seeds
    ]
    if not (times := [min(each) for each in reached if each]):
        return "not reached"
    return _spread(times) + (f", {len(times)} of {len(seeds)} seeds" if len(times) < len(seeds) else "")


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _spread(values: Sequence[float | None]) -> str:
    """Their median and their range."""
    finite = sorted(value for value in values if value is not None and math.isfinite(value))
    words = [_number(median(finite))] if finite else []
    if finite and _number(finite[0]) != _number(finite[-1]):
        words.append(f"({_number(finite[0])} to {_number(finite[-1])})")
    if len(finite) < len(values):
        words.append(f"[{len(values) - len(finite)} not finite]")
    return " ".join(words)


def _trials(path: Path) -> Element:
    part = Element("section")
    _add(part, "h2", "Trials")
    for tuning in (Tuning(**fields) for fields in read_json(path)["tunings"]):
        _add(_add(part, "p"), "strong", f"{tuning.verdict}.")
        _add_table(part, tuning.rows(), tuning.trials[0]["score"] is not None)
        cells = [(trial["values"], math.nan if trial["score"] is None else trial["score"]) for trial in tuning.trials]
        _add_heat_map(part, tuning.subject, cells, f"validation {tuning.metric}", 1 if tuning.higher else -1)
    return part


def _search(folder: Path) -> Element:
    part, search = Element("section"), read_search(folder)
    if not (ranked := search.ranked()):
        raise InputError(f"no evaluation in {folder} has succeeded")
    summary, count = search.summary, len(search.evaluations)
    words = f"Method {search.settings['method']}, {count:,} evaluations, of which {count - len(ranked):,} failed. "
    front = search.front() if "objectives" in search.settings else []
    if front:
        words += f"{len(front):,} are on the front." + " The search has not ended." * (summary is None)
    elif summary is None:
        words += f"The search has not ended. Its best value so far is {ranked[0]['value']:.6g}."
    elif (error := summary.get("standard_error")) is None:
        words += f"The best value is {_text(summary['value'])}."
    else:
        words += f"The recommended point has the value {_text(summary['value'])}, with a standard error of {error:.2g}."
    if search.settings["constraints"]:
        words += " No point is feasible." if violation_of(ranked[0]) else " Red crosses are infeasible." * (not front)
    _add(part, "h2", f"Search {folder}")
    _add(part, "p", words)
    best = searches.variables_of(ranked[0]["x"] if summary is None else summary["best"])
    rows = _spread_over(front) if front else [{"Variable": name, "Best": _text(value)} for name, value in best.items()]
    _add_table(part, rows, marks_first=False)
    for title, draw in (searches.OF_SEVERAL if front else searches.OF_ONE_OBJECTIVE).items():
        _add_figure(part, title, str(folder), figures.as_svg(draw, search))
    causes = Counter(
        line.get("error", "gave NaN or infinity") for line in search.evaluations if not has_succeeded(line)
    )
    _add_list(part, "Failures", (f"{times:,} {cause}" for cause, times in causes.most_common(20)))
    return part


def _spread_over(front: list[Line]) -> list[dict[str, str]]:
    """A table of some of its points, with both ends."""
    rows = []
    for place in sorted({round(step * (len(front) - 1) / (_FRONT_ROWS - 1)) for step in range(_FRONT_ROWS)}):
        values = {f"Objective {number}": value for number, value in enumerate(front[place]["value"], 1)}
        rows.append({name: _text(value) for name, value in (values | searches.variables_of(front[place]["x"])).items()})
    return rows


def _text(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _add(parent: Element, tag: str, text: str = "") -> Element:
    child = SubElement(parent, tag)
    child.text = text
    return child


def _add_table(parent: Element, rows: list[dict[str, str]], marks_first: bool) -> None:
    """A column with no text is left out."""
    table, names = _add(parent, "table"), [name for name in rows[0] if any(row[name] for row in rows)]
    for tag, texts in [("th", names), *(("td", [row[name] for name in names]) for row in rows)]:
        line = _add(table, "tr")
        for text in texts:
            _add(line, tag, text)
    if marks_first:
        table[1].attrib = {"class": "best", "title": "the best"}


def _add_list(parent: Element, title: str, items: Iterable[str]) -> None:
    if texts := list(items):
        details = _add(parent, "details")
        _add(details, "summary", title)
        entries = _add(details, "ul")
        for text in texts:
            _add(entries, "li", text)


def _add_figure(parent: Element, title: str, subject: str, svg: bytes) -> None:
    if svg:
        _add(parent, "h3", title)
        SubElement(
            parent, "img", src=f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}", alt=f"{title}: {subject}"
        )


def _add_heat_map(parent: Element, subject: str, cells: Cells, metric: str, sign: int) -> None:
    title = f"{subject}, by {' and '.join(cells[0][0]).replace('_', ' ')}"
    _add_figure(parent, title, metric, figures.as_svg(figures.heat_map, cells, metric, sign))
