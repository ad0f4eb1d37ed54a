"""A sweep's runs, one at a time and each in new processes, so that their times and memory are their own."""

from __future__ import annotations

import math
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from es.cli.report.page import write_report
from es.cli.report.reading import read_summary
from es.cli.sweep.folders import Folders
from es.cli.sweep.plan import Choice, Run
from es.cluster.mpi.launch import Stopper
from es.errors import InputError, TrainingError
from es.store.places import CONFIG, METRICS, TRIALS
from es.tasks.kinds import kind_of

_WORKERS = "{workers}"


def read_launcher(command: str) -> list[str]:
    """Its words. No shell sees them."""
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"cannot read --launcher: {error}") from None
    if not any(_WORKERS in word for word in words):
        raise InputError(f"--launcher must say where the number of workers goes, as in 'srun --ntasks {_WORKERS}'")
    if not shutil.which(words[0]):
        raise InputError(f"--launcher begins with {words[0]}, which is not a program")
    return words


def _is_finished(folder: Path) -> bool:
    summary = read_summary(folder)
    return summary is not None and summary["stop_reason"] != "signal"


def _badness(trial: Run, folder: Path) -> float:
    """Of a trial, by its main validation metric."""
    summary = read_summary(folder) or {}
    if summary.get("stop_reason") in (None, "nonfinite"):
        return math.inf
    metrics = summary["validation"]
    main_metrics = kind_of(trial.settings.task).main_metrics
    if (name := next((name for name in main_metrics if name in metrics), None)) is None:
        raise InputError(f"tune needs a task whose evaluate reports one of: {', '.join(main_metrics)}")
    sign = -1 if main_metrics[name] or summary.get("maximize") else 1
    return sign * metrics[name] if math.isfinite(metrics[name]) else math.inf


class Sweep:
    def __init__(self, plan: list[list[Choice]], out: Path, launcher: list[str]) -> None:
        if out.is_file() or (out / CONFIG).exists():
            raise InputError(f"{out} is a file or a run: choose another --out")
        self._out = out
        self._launcher = launcher
        self._failed: set[Path] = set()
        self._folder = Folders().find
        self._plan = self._as_begun(plan)

    def _as_begun(self, plan: list[list[Choice]]) -> list[list[Choice]]:
        """A sweep that began under older defaults keeps them for all its runs, so that those can be compared."""

        def has_begun(run: Run | None, parent: Path) -> bool:
            return run is not None and run.older is not None and (self._folder(run.older, parent) / CONFIG).is_file()

        every = [choice for choices in plan for choice in choices]
        if not any(has_begun(run, self._out) or has_begun(trial, self._out / TRIALS) for run, trial in every):
            return plan
        return [[Choice(run.older or run, trial and (trial.older or trial)) for run, trial in one] for one in plan]

    def describe(self) -> None:
        trials = {choice.trial.name: choice.trial for choices in self._plan for choice in choices if choice.trial}
        left = [trial for trial in trials.values() if not _is_finished(self._folder(trial, self._out / TRIALS))]
        waiting = []
        for choices in self._plan:
            folders = [self._folder(choice.run, self._out) for choice in choices]
            if not any(map(_is_finished, folders)):
                waiting.append(choices[0].run)
        seconds = sum(run.settings.seconds or 0 for run in left + waiting)
        print(
            f"{len(self._plan):,} runs and {len(trials):,} trials, of which {len(waiting):,} and {len(left):,} are left"
            + (f". Their budgets in seconds come to {seconds / 60:,.1f} minutes" if seconds else ""),
            flush=True,
        )

    def list_commands(self) -> None:
        """Every command that may be run. Of a tuned run's, only the best trial's will be."""
        choices = [choice for one in self._plan for choice in one]
        trials = {self._folder(trial, self._out / TRIALS): trial for _, trial in choices if trial}
        runs = {self._folder(run, self._out): run for run, _ in choices}
        for folder, run in (trials | runs).items():
            if not _is_finished(folder):
                print(shlex.join(self._command(run, folder)))

    def run(self) -> None:
        """A run that fails does not stop the others."""
        folders = []
        with Stopper() as self._stopper:
            for number, choices in enumerate(self._plan, 1):
                place = f"{number}/{len(self._plan)}"
                scores = [
                    _badness(trial, self._finish(trial, self._out / TRIALS, f"{place}, trial")) if trial else 0.0
                    for _, trial in choices
                ]
                folders.append(self._finish(choices[scores.index(min(scores))].run, self._out, place))
        if folders := [folder for folder in dict.fromkeys(folders) if _is_finished(folder)]:
            write_report(folders, self._out / "report.html", None)
        if self._failed:
            raise TrainingError(
                f"{len(self._failed)} of the runs failed, as said above: the same command tries them again"
            )

    def _command(self, run: Run, folder: Path) -> list[str]:
        prefix = [word.replace(_WORKERS, str(run.settings.workers)) for word in self._launcher]
        resume = ["--resume"] if (folder / METRICS).exists() or (folder / CONFIG).exists() else []
        return [*prefix, sys.executable, *run.arguments(), "--progress=none", f"--out={folder}", *resume]

    def _finish(self, run: Run, parent: Path, place: str) -> Path:
        folder = self._folder(run, parent)
        if not (self._stopper.asked or folder in self._failed or _is_finished(folder)):
            print(f"{place}: {run.name}", flush=True)
            job = self._stopper.start(self._command(run, folder), stdout=subprocess.DEVNULL)
            status = job.wait()
            if not (self._stopper.asked or _is_finished(folder)):  # A run that diverges is a result too.
                print(f"{place}: {run.name} failed, with exit status {status}", file=sys.stderr, flush=True)
                self._failed.add(folder)
        if self._stopper.asked:
            raise KeyboardInterrupt
        return folder
