"""Finding run folders, and reading what a report needs of each."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from es.cli.report.setup import Setup, read_setup
from es.core.errors import InputError, first_line
from es.core.files import read_text
from es.core.settings import FORMAT
from es.run import provenance
from es.run.kinds import find_kind
from es.run.manifest import CONFIG, METRICS, SUMMARY, TRIALS, TUNING
from es.search.folder import SEARCH

_MAX_SUMMARY_BYTES = 2**26
_WARM_UP = 3  # steps that do not count toward the time of a step, if there are many more
_AMOUNTS = ("steps", "evaluations", "train_seconds", "workers", "bytes_per_step", "peak_memory_bytes")


class Point(NamedTuple):
    """What a run had spent when its metrics were measured."""

    step: int
    seconds: float
    evaluations: float
    bytes_sent: float
    metrics: dict[str, float]


@dataclass
class Record:
    folder: Path
    setup: Setup
    summary: dict[str, Any] | None  # None while the run is going, or if it was killed
    points: list[Point]  # of validation, or else of the training loss
    steps: int
    step_seconds: float
    step_bytes: float
    phase_seconds: dict[str, float]  # of a step
    data_checksum: int | None = None

    @property
    def finished(self) -> bool:
        return self.summary is not None and self.summary["stop_reason"] != "signal"

    @property
    def has_diverged(self) -> bool:
        return self.summary is not None and self.summary["stop_reason"] == "nonfinite"

    @property
    def has_failed(self) -> bool:
        kind = find_kind(self.setup.task)
        return self.has_diverged or (kind is not None and kind.breach(self.points[-1].metrics) > 0)

    @property
    def crowded(self) -> bool:
        """Whether workers shared a core or a GPU, so that their times say nothing about scaling."""
        summary = self.summary or {}
        cores = summary.get("hardware", {}).get("cores") or math.inf
        return bool(summary.get("crowded", self.setup.workers * self.setup.threads > cores))


def find_runs(places: Iterable[Path]) -> list[Path]:
    """The folders of runs and searches at or under each place, each once. A sweep's trials are left out."""
    found: dict[Path, Path] = {}
    for place in places:
        runs = list(_walk(place))
        if not runs:
            raise InputError(
                f"{place} is not a run folder, and holds none" if place.exists() else f"{place} does not exist"
            )
        found |= {run.resolve(): run for run in runs}
    return list(found.values())


def find_tunings(runs: Iterable[Path], places: Iterable[Path]) -> list[Path]:
    """The files of the sweeps at or under `places` that these runs are from."""
    roots = [place.resolve() for place in places]
    sweeps = dict.fromkeys(run.resolve().parent for run in runs)
    files = (sweep / TRIALS / TUNING for sweep in sweeps if any(map(sweep.is_relative_to, roots)))
    return [file for file in files if file.is_file()]


def _walk(place: Path) -> Iterator[Path]:
    for folder, children, files in os.walk(place):
        is_run = (CONFIG in files and METRICS in files) or SEARCH in files
        children[:] = [] if is_run else sorted(set(children) - {TRIALS})
        if is_run:
            yield Path(folder)


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: math.nan if value is None else float(value) for name, value in metrics.items()}


def read_summary(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / SUMMARY).exists():
        return None
    text = read_text(path, _MAX_SUMMARY_BYTES)
    try:
        summary = json.loads(text)
        version = int(summary["format"])
        if version <= FORMAT:
            summary |= {name: float(summary[name]) for name in _AMOUNTS} | {"stop_reason": str(summary["stop_reason"])}
            if "best" in summary:
                summary["best"]["test"] = _numbers(summary["best"]["test"])
            return summary | {split: _numbers(summary[split]) for split in ("validation", "test")}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {type(error).__name__}, {first_line(error)}") from None
    raise InputError(f"{path} has format {version}, from a later Seedwise: upgrade to read it")


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for line in file:
            if line.endswith(b"\n") and line.strip():  # A run that is going may be in the middle of its last line.
                yield json.loads(line)


def read_run(folder: Path, seen_from: Path = Path()) -> Record:
    setup = read_setup(folder, seen_from)
    summary = read_summary(folder)
    training: list[Point] = []
    validation: list[Point] = []
    numbers = [0]  # of the steps
    phases: dict[str, float] = {}
    evaluations = sent = 0.0
    try:
        for row in _rows(folder / METRICS):
            taken = max(1, row["step"] - numbers[-1])  # Rows that have been lost count as this one does.
            evaluations += taken * row["evaluations"]
            sent += taken * row["bytes_sent"]
            phases |= {name: phases.get(name, 0.0) + taken * seconds for name, seconds in row["phase_seconds"].items()}
            loss = _numbers({"loss": row["loss"]})
            training.append(Point(numbers[-1] + taken, float(row["train_seconds"]), evaluations, sent, loss))
            if "validation" in row:
                validation.append(training[-1]._replace(metrics=_numbers(row["validation"])))
            numbers.append(numbers[-1] + taken)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / METRICS} is damaged after step {numbers[-1]}: {first_line(error)}") from None
    steps = numbers[-1]
    if summary and summary["steps"] > steps:
        raise InputError(f"{folder / METRICS} is cut short: it ends at step {steps} of {summary['steps']:.0f}")
    if not steps:
        raise InputError(f"{folder} has taken no step")
    if summary and summary["validation"] and not (validation and validation[-1].seconds == training[-1].seconds):
        validation.append(training[-1]._replace(metrics=summary["validation"]))
    skipped = _WARM_UP if len(training) >= 3 * _WARM_UP else 0
    seconds = (training[-1].seconds - (training[skipped - 1].seconds if skipped else 0)) / (steps - numbers[skipped])
    step_bytes = summary["bytes_per_step"] if summary else sent / steps
    each = {name: total / steps for name, total in phases.items()}
    data = provenance.read(folder).data
    return Record(folder, setup, summary, validation or training, steps, seconds, step_bytes, each, data)
