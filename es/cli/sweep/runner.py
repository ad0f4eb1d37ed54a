"""A sweep's runs, one at a time and each in new processes, so that their times and memory are their own."""

from __future__ import annotations

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from es.cli.report.page import write_report
from es.cli.report.tuning import Tuning, in_words, write_tunings
from es.cli.sweep import verdicts
from es.cli.sweep.folders import Folders, differing, values_of
from es.cli.sweep.plan import Candidate, PlannedRun
from es.core.errors import InputError, TrainingError
from es.distributed.mpi.launch import Stopper
from es.run.manifest import CONFIG, METRICS, TRIALS, TUNING
from es.run.results import read_summary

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


class Sweep:
    def __init__(self, plan: list[list[Candidate]], out: Path, launcher: list[str]) -> None:
        if out.is_file() or (out / CONFIG).exists():
            raise InputError(f"{out} is a file or a run: choose another --out")
        self._out = out
        self._launcher = launcher
        self._failed: set[Path] = set()
        every = [choice for choices in plan for choice in choices]
        self._runs = Folders(out, differing(run for run, _ in every))
        self._trials = Folders(out / TRIALS, differing(trial for _, trial in every if trial))
        self._tunings: dict[tuple[Path, ...], Tuning] = {}
        self._plan = plan

    def _every_trial(self) -> dict[Path, PlannedRun]:
        return {self._trials.find(trial): trial for choices in self._plan for _, trial in choices if trial}

    def describe(self) -> None:
        trials = self._every_trial()
        left = [trial for folder, trial in trials.items() if not _is_finished(folder)]
        waiting = []
        for choices in self._plan:
            folders = [self._runs.find(choice.run) for choice in choices]
            if not any(map(_is_finished, folders)):
                waiting.append(choices[0].run)
        seconds = sum(run.config.get("seconds", 0) for run in left + waiting)
        print(
            f"{len(self._plan):,} runs and {len(trials):,} trials, of which {len(waiting):,} and {len(left):,} are left"
            + (f". Their budgets in seconds come to {seconds / 60:,.1f} minutes" if seconds else ""),
            flush=True,
        )

    def list_commands(self) -> None:
        """Every command that may be run. Of a tuned run's, only the best trial's will be."""
        runs = {self._runs.find(run): run for choices in self._plan for run, _ in choices}
        for folder, run in (self._every_trial() | runs).items():
            if not _is_finished(folder):
                print(shlex.join(self._command(run, folder)))

    def run(self) -> None:
        """A run that fails does not stop the others."""
        folders = []
        with Stopper() as self._stopper:
            for number, choices in enumerate(self._plan, 1):
                place = f"{number}/{len(self._plan)}"
                folders.append(self._finish(self._chosen(choices, place), self._runs, place))
        self._conclude([folder for folder in dict.fromkeys(folders) if _is_finished(folder)])
        if self._failed:
            raise TrainingError(
                f"{len(self._failed)} of the runs failed, as said above: the same command tries them again"
            )

    def _chosen(self, choices: list[Candidate], place: str) -> PlannedRun:
        """It runs their trials, if they have any."""
        if not (trials := [trial for _, trial in choices if trial]):
            return choices[0].run
        folders = tuple(self._finish(trial, self._trials, f"{place}, trial") for trial in trials)
        shared = values_of(trials[0], set(self._trials.shown) - differing(trials))
        subject = " and ".join(dict.fromkeys(trial.label for trial in trials)) + f", {in_words(shared)}" * bool(shared)
        self._tunings[folders], winner = verdicts.judge(subject, trials, folders)
        return choices[winner].run

    def _conclude(self, folders: list[Path]) -> None:
        tunings = list(self._tunings.values())
        for tuning in tunings:
            verdicts.print_tuning(tuning)
        if tunings and (self._out / TRIALS).is_dir():
            write_tunings(self._out / TRIALS / TUNING, tunings)
        if folders:
            report = self._out / "report.html"
            for section in write_report(folders, report, None, tunings):
                verdicts.print_section(section)
            print(f"\nthe report is in {report}")

    def _command(self, run: PlannedRun, folder: Path) -> list[str]:
        prefix = [word.replace(_WORKERS, str(run.config["workers"])) for word in self._launcher]
        resume = ["--resume"] if (folder / METRICS).exists() or (folder / CONFIG).exists() else []
        return [*prefix, sys.executable, *run.arguments(), "--progress=none", f"--out={folder}", *resume]

    def _finish(self, run: PlannedRun, folders: Folders, place: str) -> Path:
        folder = folders.find(run)
        if not (self._stopper.asked or folder in self._failed or _is_finished(folder)):
            print(f"{place}: {folder.name}", flush=True)
            job = self._stopper.start(self._command(run, folder), stdout=subprocess.DEVNULL)
            status = job.wait()
            if not (self._stopper.asked or _is_finished(folder)):  # A run that diverges is a result too.
                print(f"{place}: {folder.name} failed, with exit status {status}", file=sys.stderr, flush=True)
                self._failed.add(folder)
        if self._stopper.asked:
            raise KeyboardInterrupt
        return folder
