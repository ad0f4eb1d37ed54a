"""The budgeted loop around any trainer: schedule, validation, checkpoints, signals and the summary."""

from __future__ import annotations

import dataclasses
import math
import signal
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from es.core import checkpoint, hardware, journal
from es.core.errors import NonFiniteError
from es.core.protocols import Status, Transport
from es.core.settings.common import RunSettings
from es.core.settings.schedules import SCHEDULES
from es.data.task import LoadedTask
from es.run.best import read as read_best
from es.run.champion import Champion
from es.run.changes import undone
from es.run.folder import RunFolder, load_weights, rows_through
from es.run.kinds import kind_of
from es.run.learner import Learner
from es.run.places import CHECKPOINTS, START
from es.run.progress import Progress, in_words
from es.run.provenance import Provenance
from es.run.writer import Keeper

_TOTALS = struct.Struct("<qq")


@dataclass
class Totals:
    """How far a run has come, over all the times that it was resumed."""

    steps: int = 0
    evaluations: int = 0
    seconds: float = 0.0
    bytes_sent: float = 0.0  # mean over the workers
    phase_seconds: dict[str, float] = field(default_factory=dict)
    before: dict[str, Any] | None = None  # how a pretrained model did on the test at the start

    def count(self, row: dict[str, Any]) -> None:
        self.steps += 1
        self.evaluations += row["evaluations"]
        for phase, seconds in row["phase_seconds"].items():
            self.phase_seconds[phase] = self.phase_seconds.get(phase, 0.0) + seconds

    def recount(self, row: dict[str, Any]) -> None:
        """A step that was logged earlier."""
        self.count(row)
        self.seconds = row["train_seconds"]
        self.bytes_sent += row["bytes_sent"]


class Run:
    """All workers run the loop."""

    def __init__(
        self,
        settings: RunSettings,
        task: LoadedTask,
        learner: Learner,
        group: Transport,
        keeper: Keeper,
        totals: Totals,
    ) -> None:
        self._settings = settings
        self._task = task
        self._learner = learner
        self._group = group
        self._keeper = keeper
        self._totals = totals
        self._champion = Champion(task, totals.steps)
        self._signalled = False
        self._validation: dict[str, float] = {}
        self._is_on_target = False
        self._bytes_sent = 0  # by this worker, not yet in the totals

    def begin(self, fresh: bool, provenance: Provenance) -> None:
        """Make the folder ready for the next step. Only a `fresh` run may clear it, and must have been validated."""

        def prepare(folder: RunFolder) -> None:
            if fresh:
                folder.clear()
            folder.remove_unfinished()
            folder.write_config(self._settings)
            folder.write_provenance(provenance)
            folder.cut(self._totals.steps)
            if fresh and (header := self._learner.journal_header()) is not None:
                if self._task.pretrained is None:
                    folder.write_weights(START, self._task.task.model.state_dict(), recipe=self._task.recipe)
                folder.append(None, {"step": 0, "format": journal.FORMAT, **header})

        self._surely(prepare)
        if not fresh and kind_of(self._settings.task).is_user_code:
            self._validate_the_best_again()
        self._champion.recall(self._keeper.path, self._group)
        if fresh:
            if self._task.pretrained is not None:
                self._totals.before = self._from_first(LoadedTask.showing)
            self._keep_if_best(self._validation)
            self.save()

    def _validate_the_best_again(self) -> None:
        """The user may have edited `evaluate`, and later figures must be compared with their like."""
        whole = self._learner.model()

        def validate(folder: RunFolder) -> None:
            if (record := read_best(self._keeper.path)) is None:
                return
            task = self._with(whole)
            model = task.task.model
            with undone(model, list(model.parameters())):
                load_weights(self._keeper.path, model, the_best=True)
                if (validation := task.metrics("validation")) != record.validation:
                    folder.write_best(task, record._replace(validation=validation))

        self._surely(validate)

    def _surely(self, action: Callable[[RunFolder], object]) -> None:
        """Write on rank 0, and again on the next if that one is lost. No worker goes on before it is done."""

        def write() -> bytes:
            self._keeper.write(action)
            return b""

        self._group.from_first(write)

    def _from_first(self, measure: Callable[[LoadedTask], Any]) -> Any:
        """Rank 0's view decides: on unlike hardware metrics could differ in their last bits."""
        model = self._learner.model()
        return self._group.value_from_first(lambda: measure(self._with(model)))

    def _with(self, model: nn.Module | None) -> LoadedTask:
        assert model is not None
        return dataclasses.replace(self._task, task=dataclasses.replace(self._task.task, model=model))

    def train(self, progress: Progress, crowded: bool) -> dict[str, Any]:
        """Train until a reason to stop, write the results, and return the summary."""
        with self._stop_on_signals():
            try:
                with closing(progress):
                    while (reason := self._loop(progress)) is None:
                        pass
            except NonFiniteError:
                self._finish("nonfinite", crowded)
                raise
            return self._finish(reason, crowded)

    def _loop(self, progress: Progress) -> str | None:
        """The reason to stop. None if the run has had to go back."""
        settings = self._settings
        totals = self._totals
        group = self._group
        schedule = SCHEDULES[settings.lr_schedule or "constant"]
        group.status = Status(totals.seconds)
        origin = 0.0
        group.own_status = lambda: Status(time.perf_counter() - origin, self._signalled)
        extra = ""
        saved_at, first = totals.seconds, dataclasses.replace(totals)
        while True:
            reason = self._stop_reason()
            if (sound := self._learner.sound_steps(is_last=reason is not None)) is not None:
                self._go_back(sound)
                return None
            if reason is not None:
                return reason
            origin = time.perf_counter() - totals.seconds  # the clock stands still between steps
            batch = self._task.batch(totals.steps, settings.batch_size or 0)
            row = self._learner.step(batch, schedule(self._spent()))
            totals.seconds = max(time.perf_counter() - origin, group.status.seconds)
            totals.count(row)
            self._bytes_sent += row["bytes_sent"]

            row = {"step": totals.steps, "train_seconds": totals.seconds, **row, "workers": group.contributors}
            if totals.steps % settings.validate_every == 0 and self.validate():
                row["validation"] = self._validation
                self._keep_if_best(self._validation)
                shown = {name: value for name, value in self._validation.items() if name != "loss"} or self._validation
                extra = f", validation {in_words(shown)}"
            self._keeper.log(row, self._learner.entry())
            if group.status.seconds - saved_at >= settings.checkpoint_seconds:
                saved_at = group.status.seconds
                self.save()
            rate = (totals.evaluations - first.evaluations) / (totals.seconds - first.seconds)
            progress.update(totals.steps, totals.seconds, self._spent(), row["loss"], rate, extra)

    def _go_back(self, step: int) -> None:
        """Make the run as it was after `step`. Only a lone worker, the host of a swarm, comes here."""
        rows = rows_through(self._keeper.path, step)
        if self._champion.best is not None and self._champion.best.step > step:
            self._find_best_again(rows)
        self._learner.revisit(step)
        self._totals = totals = Totals(before=self._totals.before)
        for row in rows:
            totals.recount(row)
        totals.steps = step
        self._validation, self._is_on_target, self._bytes_sent = {}, False, 0
        for _ in range(checkpoint.KEPT):  # so that none is left of the wrong steps
            self.save()
        self._keeper.cut(step)

    def _find_best_again(self, rows: list[dict[str, Any]]) -> None:
        champion = self._champion
        champion.best = None
        if champion.has_a_file:
            self._keeper.write(RunFolder.restore_best)
            champion.recall(self._keeper.path, self._group)
        restored = champion.best
        for row in rows:
            stored = row.get("validation", {}).items()
            champion.is_beaten(row["step"], {name: math.nan if value is None else value for name, value in stored})
        if champion.has_a_file and champion.best is not None and champion.best is not restored:
            self._learner.revisit(champion.best.step)
            self._write_best()

    def _spent(self) -> float:
        """The share of the budget, by the agreed clock, so that it is the same on all workers."""
        by_steps = self._totals.steps / (self._settings.steps or math.inf)
        by_seconds = self._group.status.seconds / (self._settings.seconds or math.inf)
        return min(1.0, max(by_steps, by_seconds))

    def _stop_reason(self) -> str | None:
        settings = self._settings
        if self._is_on_target:
            return "target"
        if self._is_out_of_patience():
            return "patience"
        if self._spent() >= 1:
            return "steps" if self._totals.steps >= (settings.steps or math.inf) else "seconds"
        return "signal" if self._group.status.stop else None

    def _is_out_of_patience(self) -> bool:
        patience = self._settings.patience or math.inf
        return self._champion.steps_since(self._totals.steps) >= patience * self._settings.validate_every

    def _keep_if_best(self, validation: dict[str, float]) -> None:
        if self._champion.is_beaten(self._totals.steps, validation) and self._champion.has_a_file:
            self._write_best()

    def _write_best(self) -> None:
        model, record = self._learner.model(), self._champion.best
        assert record is not None
        self._surely(lambda folder: folder.write_best(self._with(model), record))

    def _best_figures(self, summary: dict[str, Any]) -> dict[str, Any]:
        """For the summary, once the last model has been saved and tested."""
        best = self._champion.best
        if best is None or not self._champion.has_a_file:
            return {}

        def test(task: LoadedTask) -> dict[str, float]:
            load_weights(self._keeper.path, task.task.model, task.pretrained, the_best=True)
            try:
                return task.metrics("test")
            finally:
                load_weights(self._keeper.path, task.task.model, task.pretrained)

        is_the_last = best == (summary["steps"], summary["validation"])
        return {"best": best._asdict() | {"test": summary["test"] if is_the_last else self._from_first(test)}}

    def validate(self) -> dict[str, float]:
        """With a target, this refuses a task that has no main metric."""
        self._validation = self._from_first(lambda task: task.metrics("validation"))
        target, confirm = self._settings.target, self._task.confirm
        self._is_on_target = target is not None and self._task.reached(self._validation, target)
        if self._is_on_target and target is not None and confirm is not None:
            self._is_on_target = self._from_first(lambda task: confirm(task.task.model, target, self._totals.steps))
        return self._validation

    def save(self) -> int:
        """Write a checkpoint, and return the largest peak memory of any worker. A collective."""
        mine = _TOTALS.pack(self._bytes_sent, hardware.peak_memory(self._task.device))
        sent, peaks = zip(*_TOTALS.iter_unpack(self._group.gather(mine)), strict=True)
        self._totals.bytes_sent += sum(sent) / len(sent)
        self._bytes_sent = 0
        run = {"totals": dataclasses.asdict(self._totals), "data_checksum": self._task.data_checksum}
        with self._keeper.writing():
            state = self._learner.state(self._keeper.path / CHECKPOINTS) | {"run": run}
        self._surely(lambda folder: folder.write_checkpoint(state))
        return int(max(peaks))

    def _finish(self, reason: str, crowded: bool) -> dict[str, Any]:
        peak, totals = self.save(), self._totals
        summary = {
            "steps": totals.steps,
            "evaluations": totals.evaluations,
            "train_seconds": totals.seconds,
            "phase_seconds": totals.phase_seconds,
            "workers": self._group.size,
            "bytes_per_step": totals.bytes_sent / max(totals.steps, 1),
            "peak_memory_bytes": peak,
            "stop_reason": reason,
            "crowded": crowded,
            "maximize": self._task.task.maximize,
            **self._learner.facts(),
            "hardware": hardware.describe(self._task.device),
        }
        summary |= {} if totals.before is None else {"before": totals.before}
        model = self._learner.model()
        task = self._task
        self._surely(lambda folder: folder.write_model(self._with(model).task.model, task.pretrained, task.recipe))
        summary |= self._from_first(lambda task: {"validation": task.metrics("validation"), **task.showing()})
        if reason != "signal":  # A run that is resumed must find the same best as one that never stopped.
            self._keep_if_best(summary["validation"])
        summary |= self._best_figures(summary)
        if reason != "signal":
            self._learner.end()
            self._surely(RunFolder.remove_hosting)
        self._surely(lambda folder: folder.write_summary(summary))
        return summary

    @contextmanager
    def _stop_on_signals(self) -> Iterator[None]:
        """The first SIGINT or SIGTERM, or any SIGUSR1, ends the run after this step. A second one is not caught."""

        def restore(numbers: tuple[signal.Signals, ...]) -> None:
            for number in numbers:
                signal.signal(number, previous[number])

        def request_stop(*_: object) -> None:
            self._signalled = True
            restore((signal.SIGINT, signal.SIGTERM))

        is_main = threading.current_thread() is threading.main_thread()  # No other may catch signals.
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) if is_main else ()
        previous = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            restore(numbers)
