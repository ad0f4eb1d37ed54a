"""`es sweep`: both trainers over a grid of settings. The presets are the TOML files here.

Its runs are made one at a time and each in new processes, so that their times and memory are their own.
"""

from __future__ import annotations

import argparse
import dataclasses
import math
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from es.cli.report import write_report
from es.cli.report.comparison import Tuning, best_first, in_words
from es.cli.sweep.folders import Folders, differing, values_of
from es.cli.sweep.plan import Candidate, PlannedRun, plan
from es.core.errors import InputError, TrainingError
from es.core.files import write_json
from es.core.migrate import FORMAT
from es.core.readers import integer
from es.core.settings import from_flags
from es.distributed.mpi.environment import launcher_size
from es.distributed.mpi.launch import Stopper
from es.run.config import ES
from es.run.kinds import kind_of
from es.run.manifest import CONFIG, METRICS, TRIALS, TUNING
from es.run.results import is_finished, read_summary
from es.run.settings import SHARING

_OF_ES = [ES.settings[name] for name in SHARING]
_WORKERS = "{workers}"
_MOST_ROWS = 30  # of a ranking on the console


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", help="a TOML file, or a preset: quick or full")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="finished runs there are skipped")
    parser.add_argument("--workers", metavar="N,N", help="in place of those at the plan's top")
    parser.add_argument("--data", metavar="DIR", type=Path, help="the folder of IDX files for mnist or fashion-mnist")
    for setting in _OF_ES:
        parser.add_argument(setting.flag, metavar=setting.metavar, help=f"for the runs of ES. {setting.help}")
    parser.add_argument("--launcher", metavar="COMMAND", help="starts each run, as in 'srun --ntasks {workers}'")
    parser.add_argument("--dry-run", action="store_true", help="only print the commands")


def run(flags: argparse.Namespace) -> int:
    if launcher_size() is not None:
        raise InputError("a sweep starts its own jobs: run it once, and name mpirun or srun in --launcher")
    if flags.out.is_file() or (flags.out / CONFIG).exists():
        raise InputError(f"{flags.out} is a file or a run: choose another --out")
    overrides = from_flags(flags, _OF_ES)
    if flags.data:
        overrides["data"] = str(flags.data.resolve())
    if flags.workers is not None:
        overrides["workers"] = [integer(1, 4096)("--workers", count) for count in flags.workers.split(",")]
    launcher = [] if flags.launcher is None else _read_launcher(flags.launcher)
    sweep = Sweep(plan(flags.plan, overrides), flags.out, launcher)
    sweep.describe(with_commands=flags.dry_run)
    if not flags.dry_run:
        sweep.run()
    return 0


def _read_launcher(command: str) -> list[str]:
    """Its words. No shell sees them."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"cannot read --launcher: {error}") from None
    if _WORKERS not in command:
        raise InputError(f"--launcher must say where the number of workers goes, as in 'srun --ntasks {_WORKERS}'")
    if not shutil.which(words[0]):
        raise InputError(f"--launcher begins with {words[0]}, which is not a program")
    return words


def _is_done(folder: Path) -> bool:
    return is_finished(read_summary(folder))


class Sweep:
    def __init__(self, plan: list[list[Candidate]], out: Path, launcher: list[str]) -> None:
        self._plan, self._out, self._launcher = plan, out, launcher
        self._runs = Folders(out, [run for choices in plan for run, _ in choices])
        self._trials = Folders(out / TRIALS, [trial for choices in plan for _, trial in choices if trial])
        self._tunings: dict[tuple[Path, ...], Tuning] = {}  # by the folders of their trials
        self._failed: set[Path] = set()

    def describe(self, with_commands: bool) -> None:
        """Say what is left. The commands are all that may be run: of a tuned run's, only the best trial's will be."""
        trials = [trial for folder, trial in self._trials.planned.items() if not _is_done(folder)]
        runs = [choices[0].run for choices in self._plan if not any(_is_done(self._runs.of(run)) for run, _ in choices)]
        words = f"{len(self._plan):,} runs and {len(self._trials.planned):,} trials"
        words += f", of which {len(runs):,} and {len(trials):,} are left"
        if seconds := sum(run.config.get("seconds", 0) for run in runs + trials):
            words += f". Their budgets in seconds come to {seconds / 60:,.1f} minutes"
        print(words, flush=True)
        for folder, run in (self._trials.planned | self._runs.planned).items():
            if with_commands and not _is_done(folder):
                print(shlex.join(self._command(run, folder)))

    def run(self) -> None:
        """A run that fails does not stop the others."""
        folders = []
        with Stopper() as self._stopper:
            for number, choices in enumerate(self._plan, 1):
                place = f"{number}/{len(self._plan)}"
                trials = [trial for _, trial in choices if trial]
                winner = choices[self._tune(trials, f"{place}, trial") if trials else 0].run
                folders.append(self._finish(winner, self._runs.of(winner), place))
        self._conclude(list(filter(_is_done, folders)))
        if self._failed:
            raise TrainingError(f"{len(self._failed)} of the runs failed, as said above: the same command retries them")

    def _command(self, run: PlannedRun, folder: Path) -> list[str]:
        prefix = [word.replace(_WORKERS, str(run.config["workers"])) for word in self._launcher]
        resume = ["--resume"] if (folder / METRICS).exists() or (folder / CONFIG).exists() else []
        return [*prefix, sys.executable, *run.arguments(), "--progress=none", f"--out={folder}", *resume]

    def _finish(self, run: PlannedRun, folder: Path, place: str) -> Path:
        if not (self._stopper.asked or folder in self._failed or _is_done(folder)):
            print(f"{place}: {folder.name}", flush=True)
            status = self._stopper.start(self._command(run, folder), stdout=subprocess.DEVNULL).wait()
            if not (self._stopper.asked or _is_done(folder)):
                print(f"{place}: {folder.name} failed, with exit status {status}", file=sys.stderr, flush=True)
                self._failed.add(folder)
        if self._stopper.asked:
            raise KeyboardInterrupt
        return folder

    def _tune(self, trials: list[PlannedRun], place: str) -> int:
        """Run the trials, and return the number of the one whose main validation metric ends best."""
        folders = tuple(self._finish(trial, self._trials.of(trial), place) for trial in trials)
        kind, labels = kind_of(trials[0].config), dict.fromkeys(trial.label for trial in trials)
        metric, sign, scores = "metric", 1, [math.nan] * len(trials)
        for number, summary in enumerate(map(read_summary, folders)):
            if is_finished(summary) and summary["stop_reason"] != "nonfinite":
                validation = summary["validation"]
                if (main := kind.main_metric(validation, summary.get("maximize", False))) is None:
                    raise InputError(f"tune needs a task whose evaluate reports one of: {', '.join(kind.main_metrics)}")
                metric, sign = main
                scores[number] = math.nan if kind.breach(validation) else validation[metric]
        order = best_first(range(len(trials)), scores.__getitem__, sign)
        tuned = differing(trials) | ({"method", "parallel"} if len(labels) > 1 else set())
        results = [
            {"values": values_of(trial, tuned), "score": None if math.isnan(score) else score, "folder": folder.name}
            for trial, score, folder in zip(trials, scores, folders, strict=True)
        ]
        subject = ", ".join([" and ".join(labels), *in_words(values_of(trials[0], self._trials.shown - tuned))])
        self._tunings[folders] = Tuning(subject, metric, sign > 0, [results[number] for number in order])
        return order[0]

    def _conclude(self, folders: list[Path]) -> None:
        for tuning in self._tunings.values():
            _print_ranking(tuning.verdict, [list(row.values())[:2] for row in tuning.rows()])
        file = self._out / TRIALS / TUNING if self._tunings and (self._out / TRIALS).is_dir() else None
        if file is not None:
            write_json(file, {"format": FORMAT, "tunings": list(map(dataclasses.asdict, self._tunings.values()))})
        if folders:
            for section in write_report(folders, self._out / "report.html", None, file):
                rows = [[series.label, f"{section.score(series):.4g}"] for series in section.ranked]
                _print_ranking(f"{section.title}: {section.verdict}", rows)
            print(f"\nthe report is in {self._out / 'report.html'}")


def _print_ranking(verdict: str, rows: list[list[str]]) -> None:
    print(f"\n{verdict}")
    width = max(len(label) for label, _ in rows[:_MOST_ROWS])
    for label, score in rows[:_MOST_ROWS]:
        print(f"  {label:{width}}  {score}")
    if len(rows) > _MOST_ROWS:
        print(f"  and {len(rows) - _MOST_ROWS:,} more, in the report")
