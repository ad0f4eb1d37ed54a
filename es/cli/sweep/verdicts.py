"""Which trial wins, and what the console says of a sweep's results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from es.cli.report.comparison import Section
from es.cli.report.tuning import Trial, Tuning
from es.cli.sweep.folders import differing, values_of
from es.cli.sweep.plan import PlannedRun
from es.core.errors import InputError
from es.run.kinds import kind_of
from es.run.results import read_summary

_MOST_ROWS = 30  # on the console


def judge(subject: str, trials: Sequence[PlannedRun], folders: Sequence[Path]) -> tuple[Tuning, int]:
    """By the main validation metric at the end of each. Also the place of the winner, which in a tie is the first."""
    kind = kind_of(trials[0].config)
    tuned = differing(trials) | {name for name in ("method", "parallel") if len({t.label for t in trials}) > 1}
    name, sign = "metric", 1
    found = []
    for trial, folder in zip(trials, folders, strict=True):
        summary = read_summary(folder) or {}
        score = math.nan
        if summary.get("stop_reason") not in (None, "nonfinite"):
            if (main := kind.main_metric(summary["validation"], bool(summary.get("maximize")))) is None:
                raise InputError(f"tune needs a task whose evaluate reports one of: {', '.join(kind.main_metrics)}")
            name, sign = main
            score = math.nan if kind.breach(summary["validation"]) else summary["validation"][name]
        values = dict.fromkeys(sorted(tuned & trial.given.keys())) | values_of(trial, tuned)
        found.append(Trial(values, score if math.isfinite(score) else None, folder.name))

    badness = [math.inf if trial.score is None else -sign * trial.score for trial in found]
    order = sorted(range(len(found)), key=badness.__getitem__)
    return Tuning(subject, name, sign > 0, [found[place] for place in order]), order[0]


def print_tuning(tuning: Tuning) -> None:
    _print_ranking(tuning.verdict, [row[:2] for row in tuning.rows()[1:]])


def print_section(section: Section) -> None:
    rows = [[series.label, f"{section.score(series):.4g}"] for series in section.ranked]
    _print_ranking(f"{section.title}: {section.verdict}", rows)


def _print_ranking(verdict: str, rows: list[list[str]]) -> None:
    print(f"\n{verdict}")
    width = max(len(words) for words, _ in rows[:_MOST_ROWS])
    for words, score in rows[:_MOST_ROWS]:
        print(f"  {words:{width}}  {score}")
    if len(rows) > _MOST_ROWS:
        print(f"  and {len(rows) - _MOST_ROWS:,} more, in the report")
