"""Which runs belong together, what to call them, and what follows from them."""

from __future__ import annotations

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from es.cli.report.setup import Setup
from es.run.config import ES
from es.run.kinds import PYTHON, find_kind
from es.run.results import Point, Record
from es.run.settings import BUDGET

_OF_THE_SCHEME = {"parallel", "powersgd", "local_steps", "pipeline_schedule", "stages", "data_parallel"}
_INCIDENTAL = [setting.name for setting in ES.settings.values() if setting.incidental]
_SAME_SERIES = {
    "seed",
    "target",
    "validate_every",
    "format",
    "npz_rules",
    "recipe",
    "confirm_episodes",
    "min_chunks",
    *BUDGET,
    *_INCIDENTAL,
}
_TUNED = {"lr", "sigma", "weight_decay", "lr_schedule", "damping", "momentum"}  # no bearing on the time of a step
T = TypeVar("T")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _essence(record: Record, without: Collection[str]) -> str:
    hardware = (record.summary or {}).get("hardware", {})
    kept = {key: value for key, value in record.setup.stored.items() if key not in _SAME_SERIES and key not in without}
    return json.dumps([kept, hardware.get("cpu"), hardware.get("gpu")], sort_keys=True, default=str)


@dataclass
class Series:
    """Runs that differ only in their seeds and budgets, and in a rate that is the same for each budget."""

    records: list[Record]
    label: str = ""

    @property
    def setup(self) -> Setup:
        return self.records[0].setup

    @property
    def method(self) -> str:
        return self.setup.method_name

    @property
    def stem(self) -> str:
        return f"{self.method} \N{MULTIPLICATION SIGN}{self.setup.workers}"

    @property
    def budgets(self) -> list[list[Record]]:
        """The runs of each budget, the shortest first."""
        groups = grouped(self.records, _budget)
        return sorted(groups, key=lambda runs: statistics.median(run.points[-1].seconds for run in runs))

    @property
    def step_seconds(self) -> float:
        return statistics.median(record.step_seconds for record in self.budgets[-1])


def _budget(record: Record) -> str:
    return repr([record.setup.stored.get(name) for name in sorted(BUDGET)])


def differing(kin: list[Series]) -> list[str]:
    """The settings that tell them apart. Rates that only follow other settings are left out."""
    keys = sorted({key for series in kin for key in series.setup.stored} - _SAME_SERIES)
    keys = [key for key in keys if len({repr(series.setup.stored.get(key)) for series in kin}) > 1]
    if set(keys) - _TUNED and len(grouped(kin, lambda series: _essence(series.records[0], _TUNED))) == len(kin):
        return [key for key in keys if key not in _TUNED]
    return keys


def _series(records: list[Record]) -> list[Series]:
    """A sweep tunes each budget apart. Unless one budget has two rates, such runs are still one series."""
    found = []
    for kin in grouped(records, lambda record: (_essence(record, _TUNED), record.finished)):
        settings = grouped(kin, lambda record: (_budget(record), _essence(record, ())))
        one_each = len(settings) == len(grouped(kin, _budget))
        found += [Series(runs) for runs in ([kin] if one_each else grouped(kin, lambda record: _essence(record, ())))]
    for alike in grouped(found, lambda series: (series.method, series.setup.workers)):
        keys = differing(alike)
        for series in alike:
            words = [series.stem]
            stored = series.setup.stored
            words += [f"{key.replace('_', ' ')} {stored[key]}" for key in keys if key in stored]
            words += ["crowded"] * any(r.crowded for r in series.records) + ["unfinished"] * (
                not series.records[0].finished
            )
            series.label = ", ".join(words)
    for twins in grouped(found, lambda series: series.label):
        for series in twins if len(twins) > 1 else ():
            series.label += f", on {hardware_of(series.records[0])}"
    return sorted(found, key=lambda s: (s.setup.method is None, s.method != "backprop", s.method, s.setup.workers))


def hardware_of(record: Record) -> str:
    hardware = (record.summary or {}).get("hardware", {})
    return str(hardware.get("gpu") or hardware.get("cpu") or "unknown hardware")


class Scaling(NamedTuple):
    """The work done in a second by each worker, as a share of what one alone does."""

    series: Series
    weak: bool  # whether the work of a step grew with the workers
    efficiency: float
    low: float
    high: float


class Section:
    """The runs of one task, data set and model."""

    def __init__(self, records: list[Record]) -> None:
        setup = records[0].setup
        self.title = ", ".join(str(part) for part in (Path(setup.task).name, setup.model) if part)
        self.series = _series(records)
        names = [name for record in records for name in record.points[-1].metrics]
        summaries = [record.summary for record in records if record.summary]
        maximize = any(summary.get("maximize") for summary in summaries)
        kind = find_kind(setup.task) or PYTHON  # A later Seedwise may have more kinds.
        self.metric, sign = kind.main_metric(names, maximize) or (names[0], 1 if maximize else -1)
        self.higher = sign > 0
        self.validated = any(summary["validation"] for summary in summaries) or self.metric != "loss"

    def value(self, point: Point) -> float:
        return point.metrics.get(self.metric, math.nan)

    @property
    def score_name(self) -> str:
        return f"{'validation' if self.validated else 'training'} {self.metric}"

    def score(self, series: Series) -> float:
        """The median at the end of its longest budget. A run that diverged or broke its limit counts as the worst."""
        worst = -math.inf if self.higher else math.inf
        ends = [math.nan if run.has_failed else self.value(run.points[-1]) for run in series.budgets[-1]]
        median = statistics.median(end if math.isfinite(end) else worst for end in ends)
        return median if math.isfinite(median) else math.nan

    @cached_property
    def ranked(self) -> list[Series]:
        """The best first."""

        def badness(series: Series) -> float:
            score = self.score(series)
            return math.inf if math.isnan(score) else -score if self.higher else score

        return sorted(self.series, key=badness)

    @property
    def verdict(self) -> str:
        winner = self.ranked[0]
        score = self.score(winner)
        if math.isnan(score):
            return f"no run has a finite {self.score_name}, within any limit"
        ties = sum(self.score(series) == score for series in self.ranked[1:])
        return f"{winner.label} is best, with {self.score_name} {score:.4g}" + f", tied with {ties} more" * bool(ties)

    def seconds_to(self, target: float, series: Series) -> tuple[list[float], int]:
        """For the seeds that reached `target`, the soonest that any of their runs did. And the number of seeds."""
        seeds, sign = grouped(series.records, lambda record: record.setup.seed), 1 if self.higher else -1
        times = [
            [point.seconds for run in runs for point in run.points if sign * self.value(point) >= sign * target]
            for runs in seeds
        ]
        return [min(each) for each in times if each], len(seeds)

    def scaling(self) -> list[Scaling]:
        """Each series of several workers against its like on one. Crowded and unfinished runs are left out."""
        fair = [s for s in self.series if all(record.finished and not record.crowded for record in s.records)]
        found = []
        for series in fair:
            workers = series.setup.workers
            loose = {"workers", series.setup.work_name, *_TUNED, *_OF_THE_SCHEME}
            alone: dict[float | None, Series] = {
                one.setup.work: one
                for one in fair
                if one.setup.workers == 1 and _essence(one.records[0], loose) == _essence(series.records[0], loose)
            }
            amount = series.setup.work
            for weak, own in ((False, amount), (True, amount / workers if isinstance(amount, int) else math.nan)):
                if workers > 1 and own in alone:
                    ideal = alone[own].step_seconds / (1 if weak else workers)
                    each = [ideal / record.step_seconds for record in series.budgets[-1]]
                    found.append(Scaling(series, weak, statistics.median(each), min(each), max(each)))
        return found


def _source(record: Record) -> str:
    """Where its data were read from."""
    return record.setup.data or record.setup.task


def sections(records: list[Record]) -> list[Section]:
    """Data sets are told apart by their checksums. A run that has none goes by where its data were."""
    known = {_source(record): record.data_checksum for record in records if record.data_checksum is not None}

    def subject(record: Record) -> str:
        data = record.data_checksum
        if data is None:
            data = known.get(_source(record))
        return repr((record.setup.task, record.setup.model, _source(record) if data is None else data))

    found = [Section(group) for group in grouped(records, subject)]
    for detail in (_source, lambda record: f"data with checksum {record.data_checksum}"):
        for twins in grouped(found, lambda section: section.title):
            for section in twins if len(twins) > 1 else ():
                section.title += f", {detail(section.series[0].records[0])}"
    return found
