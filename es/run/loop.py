"""A run: the budgeted loop around either trainer, with its schedule, validation, checkpoints and summary."""

from __future__ import annotations

import dataclasses
import fnmatch
import math
import re
import signal
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from es.core import checkpoint, hardware, journal, stages, tensor_files
from es.core.errors import InputError, NonFiniteError
from es.core.files import write_json
from es.core.settings import FORMAT, Table, without
from es.data.feeds import Feed
from es.data.task import LoadedTask
from es.distributed.mpi.transport import join
from es.distributed.transport import Status
from es.distributed.worker import is_crowded, pick_device, share_of_threads
from es.run import changes, manifest, resume, weights
from es.run.best import BestCheckpoint
from es.run.command_line import Request, until_exit
from es.run.kinds import GYM, kind_of, load_task
from es.run.learner import Learner
from es.run.manifest import CHECKPOINTS, HOSTING, JOURNAL, METRICS, PROVENANCE, START, SUMMARY
from es.run.progress import Progress, in_words
from es.run.resume import Totals
from es.run.settings import SCHEDULES, RunSettings, WorkerSettings
from es.run.writer import RunWriter

_SENT_AND_PEAK = struct.Struct("<qq")


class Run:
    """Every worker makes one, builds a `Learner` for its task, and calls `train`.

    Everything that can be refused is checked before the first file is written.
    """

    learner: Learner

    def __init__(self, request: Request, comm: Any = None, made: LoadedTask | None = None) -> None:
        self.request = request
        self.transport = join(comm)
        until_exit.enter_context(stages.shown(request.progress, lambda: self.transport.rank == 0))
        self.config: Table = request.config | {"workers": self.transport.size}
        self.kind = kind_of(self.config)
        self.name = Path(self.config["task"].removeprefix("gym:")).name
        self.task = load_task(self.config, self._take_resources(), made)
        self.record(precision=self.transport.value_from_first(self._usual_precision), **self.task.chosen)
        self._follow_the_loader()
        self.settings = RunSettings.of(self.config)
        _freeze(self.task.task.model, self.settings.freeze or ())
        for name, tensor in weights.tensors_of(self.task.task.model.state_dict()).items():
            tensor_files.check_storable(name, tensor)

        folder = request.out or Path("runs", re.split(r"[.:]", self.name)[0] + time.strftime("-%Y%m%d-%H%M%S"))
        self.writer = RunWriter(folder, self.transport, bool(self.settings.tensorboard))
        until_exit.enter_context(closing(self.writer))
        self.first_batch = self.batch(0)
        self._provenance = changes.survey(self.config, self.task, self.first_batch)
        if self.task.pretrained is not None:
            self._provenance.companions = changes.companion_checksums(self.task.pretrained)
        if self.kind.is_user_code:
            start = folder / START if request.resume else None
            self._provenance.losses = changes.trial_losses(self.task, self.first_batch, start)
        self._is_fresh = not (request.resume and self.writer.on_first(self._check_resumable))
        self.totals = Totals()
        self._validation: dict[str, float] = {}
        self._is_on_target = self._is_signalled = False
        self._bytes_sent = 0  # by this worker, not yet in the totals

    def record(self, **chosen: Any) -> None:
        """Add settings that could not be chosen sooner, unless the config has them. All workers must choose alike."""
        self.config |= {name: value for name, value in chosen.items() if value is not None and name not in self.config}

    def batch(self, step: int) -> Any:
        return self.task.batch(step, self.settings.batch_size or 0)

    def _take_resources(self) -> torch.device:
        """Set this worker's threads, time-out and device."""
        wanted = WorkerSettings.of(self.config)
        self.transport.timeout = wanted.timeout or self.transport.timeout
        local_rank, local_workers = self.transport.host_peers()
        threads = wanted.threads or share_of_threads(local_workers)
        torch.set_num_threads(threads)
        self.record(threads=threads)
        device = pick_device(wanted.device, local_rank)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._is_crowded = any(self.transport.gather(bytes([is_crowded(local_workers, threads, wanted.device)])))
        return device

    def _usual_precision(self) -> str:
        """bfloat16 keeps three digits. That is known to be enough only for the logits of a model that we load."""
        recipe = self.task.recipe
        gives_values = self.kind is GYM or (recipe is not None and recipe["classes"] is None)
        if self.kind.is_user_code or gives_values or self.task.device.type != "cuda":
            return "float32"
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"

    def _follow_the_loader(self) -> None:
        if not isinstance(feed := self.task.task.batch, Feed):
            return
        if feed.notice is not None:
            self.transport.notify(feed.notice)
        if feed.own_size is not None:
            if "batch_size" in self.config.get("given", ()) and feed.own_size != (
                size := self.config.get("batch_size")
            ):
                self.transport.notify(f"the DataLoader makes the batches, so the batch size {size} is not used")
            self.config = without(self.config, "batch_size")
            self.record(batch_size=feed.own_size or None)

    def _check_resumable(self) -> bool:
        """Whether the run in the folder has begun. This comes before a trainer takes the model over."""
        folder = self.writer.path
        manifest.check_resumable(folder)
        if not resume.has_begun(folder):
            return False
        for doubt in changes.check_unchanged(folder, self.config, self.task, self.first_batch, self._provenance):
            self.transport.notify(doubt)
        return True

    def _check_names(self) -> None:
        """Refuse a folder in which the run would replace a file of the user's."""
        base = self.task.pretrained
        needed = [PROVENANCE, METRICS, SUMMARY, weights.result_name(base), *self._provenance.companions]
        if self.learner.keeps_journal:
            needed += [JOURNAL, START] if base is None else [JOURNAL]
        if not self.request.resume:
            manifest.check_free(self.writer.path, self.request.overwrite)
        manifest.check_names(self.writer.path, [*needed, *self.learner.files])

    def train(self, learner: Learner) -> dict[str, Any]:
        """Train until there is a reason to stop, write the results, and return the summary."""
        self.learner = learner
        self.settings = settings = RunSettings.of(self.config)
        if not self._is_fresh:
            self.totals = resume.restore(self)
        if self.task.pretrained is not None:
            stages.announce("trying the loss on the first batch")
        about = learner.prepare(self.first_batch if self._is_fresh else self.batch(self.totals.steps))
        del self.first_batch
        if self._is_fresh or settings.target is not None or settings.patience is not None:
            self._validate()
        if settings.patience is not None:
            self._main_metric("--patience")
        self._begin(about)
        progress = Progress(self.request.progress, lambda: self.transport.rank == 0, self.task.task.maximize)
        with self._stopping_on_signals():
            try:
                with closing(progress):
                    while (reason := self._loop(progress)) is None:
                        pass
            except NonFiniteError:
                self._finish("nonfinite")
                raise
            return self._finish(reason)

    def _begin(self, about: str) -> None:
        """Make the folder ready for the next step."""
        writer, task = self.writer, self.task

        def prepare() -> None:
            self._check_names()
            if self._is_fresh:
                writer.clear()
            writer.remove_unfinished()
            writer.write_config(self.request.program.portable(self.config, writer.path), self._provenance)
            writer.cut(self.totals.steps)
            if self._is_fresh and self.learner.keeps_journal:
                if task.pretrained is None:
                    weights.write_weights(writer.claim(START), task.task.model.state_dict(), recipe=task.recipe)
                writer.append(None, {"step": 0, "format": journal.FORMAT, **self.learner.journal_header()})
            for name in self.learner.files:
                writer.claim(name)

        if self.request.out is None:
            writer.make_new()
        writer.on_first(prepare)
        if self.transport.rank == 0 and self.request.progress != "none":
            batch = f", batch {self.settings.batch_size}" if self.settings.batch_size else ""
            threads = f"{self.transport.size} x {self.config['threads']} threads on {task.device.type}"
            print(f"{self.name}: {task.about}\n{about}{batch}; {threads}", file=sys.stderr)
        self._best = BestCheckpoint(self)
        if self._is_fresh:
            if task.pretrained is not None:
                self.totals.before = self.with_model(LoadedTask.showing, writes=False)
            self._best.offer(self._validation)
            self._save()
        elif self.kind.is_user_code:
            self._best.validate_again()
        self.learner.begin(writer.path, self._is_fresh)

    def with_model(self, action: Callable[[LoadedTask], Any], writes: bool = True) -> Any:
        """Call `action` on rank 0, with the whole model. Its view decides, as metrics can differ on unlike hardware."""
        model = self.learner.model()

        def act() -> Any:
            assert model is not None
            return action(dataclasses.replace(self.task, task=dataclasses.replace(self.task.task, model=model)))

        return self.writer.on_first(act) if writes else self.transport.value_from_first(act)

    def _loop(self, progress: Progress) -> str | None:
        """Returns the reason to stop, or None if the run has had to go back."""
        settings, totals, transport = self.settings, self.totals, self.transport
        schedule = SCHEDULES[settings.lr_schedule or "constant"]
        transport.status = Status(totals.seconds)
        origin = 0.0
        transport.own_status = lambda: Status(time.perf_counter() - origin, self._is_signalled)
        extra = ""
        saved_at, first = totals.seconds, dataclasses.replace(totals)
        while True:
            reason = self._stop_reason()
            if (sound := self.learner.sound_steps(is_last=reason is not None)) is not None:
                self._go_back(sound)
                return None
            if reason is not None:
                return reason
            origin = time.perf_counter() - totals.seconds  # The clock stands still between steps.
            row = self.learner.step(self.batch(totals.steps), schedule(self._spent()))
            totals.seconds = max(time.perf_counter() - origin, transport.status.seconds)
            totals.count(row)
            self._bytes_sent += row["bytes_sent"]

            row = {"step": totals.steps, "train_seconds": totals.seconds, **row, "workers": transport.contributors}
            if totals.steps % settings.validate_every == 0 and self._validate():
                row["validation"] = self._validation
                self._best.offer(self._validation)
                extra = f", validation {in_words(without(self._validation, 'loss') or self._validation)}"
            self.writer.log(row, self.learner.entry())
            if transport.status.seconds - saved_at >= settings.checkpoint_seconds:
                saved_at = transport.status.seconds
                self._save()
            rate = (totals.evaluations - first.evaluations) / (totals.seconds - first.seconds)
            progress.update(totals.steps, totals.seconds, self._spent(), row["loss"], rate, extra)

    def _spent(self) -> float:
        """The share of the budget, by the agreed clock, so that it is the same on all workers."""
        by_steps = self.totals.steps / (self.settings.steps or math.inf)
        by_seconds = self.transport.status.seconds / (self.settings.seconds or math.inf)
        return min(1.0, max(by_steps, by_seconds))

    def _stop_reason(self) -> str | None:
        settings = self.settings
        if self._is_on_target:
            return "target"
        if self._best.steps_since() >= (settings.patience or math.inf) * settings.validate_every:
            return "patience"
        if self._spent() >= 1:
            return "steps" if self.totals.steps >= (settings.steps or math.inf) else "seconds"
        return "signal" if self.transport.status.stop else None

    def _validate(self) -> dict[str, float]:
        self._validation = metrics = self.with_model(lambda task: task.metrics("validation"), writes=False)
        if (target := self.settings.target) is not None:
            name, sign = self._main_metric("--target")
            self._is_on_target = sign * metrics[name] >= sign * target and not self.kind.breach(metrics)
            if self._is_on_target and (confirm := self.task.confirm) is not None:
                step = self.totals.steps
                self._is_on_target = self.with_model(lambda task: confirm(task.task.model, target, step), writes=False)
        return metrics

    def _main_metric(self, flag: str) -> tuple[str, int]:
        if (main := self.kind.main_metric(self._validation, self.task.task.maximize)) is None:
            raise InputError(f"{flag} needs a task whose evaluate reports one of: {', '.join(self.kind.main_metrics)}")
        return main

    def _save(self) -> int:
        """Write a checkpoint, and return the largest peak memory of any worker."""
        mine = _SENT_AND_PEAK.pack(self._bytes_sent, hardware.peak_memory(self.task.device))
        sent, peaks = zip(*_SENT_AND_PEAK.iter_unpack(self.transport.gather(mine)), strict=True)
        self.totals.bytes_sent += sum(sent) / len(sent)
        self._bytes_sent = 0
        run = {"totals": dataclasses.asdict(self.totals), "data_checksum": self.task.data_checksum}
        with self.writer.writing():
            state = self.learner.state(self.writer.path / CHECKPOINTS) | {"run": run}
        self.writer.on_first(lambda: self.writer.write_checkpoint(state))
        return int(max(peaks))

    def _go_back(self, step: int) -> None:
        """Make the run as it was after `step`. Only a lone worker, the host of a swarm, comes here."""
        rows = [row for number, row in resume.logged_rows(self.writer.path).items() if number <= step]
        if self._best.best is not None and self._best.best.step > step:
            self._best.find_again(rows)
        self.learner.revisit(step)
        self.totals = Totals(before=self.totals.before)
        for row in rows:
            self.totals.recount(row)
        self.totals.steps = step
        self._validation, self._is_on_target, self._bytes_sent = {}, False, 0
        for _ in range(checkpoint.KEPT):  # so that none is left of the wrong steps
            self._save()
        self.writer.on_first(lambda: self.writer.cut(step))

    def _finish(self, reason: str) -> dict[str, Any]:
        peak, totals, writer = self._save(), self.totals, self.writer
        summary = {
            "steps": totals.steps,
            "evaluations": totals.evaluations,
            "train_seconds": totals.seconds,
            "phase_seconds": totals.phase_seconds,
            "workers": self.transport.size,
            "bytes_per_step": totals.bytes_sent / max(totals.steps, 1),
            "peak_memory_bytes": peak,
            "stop_reason": reason,
            "crowded": self._is_crowded,
            "maximize": self.task.task.maximize,
            **self.learner.facts(),
            "hardware": hardware.describe(self.task.device),
            **({} if totals.before is None else {"before": totals.before}),
        }
        self.with_model(lambda task: writer.write_model(task.task.model, task.pretrained, task.recipe))
        summary |= self.with_model(lambda task: {"validation": task.metrics("validation"), **task.showing()}, False)
        if reason != "signal":  # A run that is resumed must find the same best as one that never stopped.
            self._best.offer(summary["validation"])
        summary |= self._best.figures(summary)
        if reason != "signal":
            self.learner.end()
            writer.on_first(lambda: writer.remove(*HOSTING))
        writer.on_first(lambda: write_json(writer.claim(SUMMARY), {"format": FORMAT, **summary}))
        return summary

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """The first SIGINT or SIGTERM, or any SIGUSR1, ends the run after this step. A second one is not caught."""

        def restore(numbers: tuple[signal.Signals, ...]) -> None:
            for number in numbers:
                signal.signal(number, previous[number])

        def request_stop(*_: object) -> None:
            self._is_signalled = True
            restore((signal.SIGINT, signal.SIGTERM))

        is_main = threading.current_thread() is threading.main_thread()  # No other may catch signals.
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) if is_main else ()
        previous = {number: signal.signal(number, request_stop) for number in numbers}
        try:
            yield
        finally:
            restore(numbers)


def _freeze(model: nn.Module, patterns: Iterable[str]) -> None:
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [p for name, p in named if fnmatch.fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")]
        if not matches:
            examples = ", ".join(name for name, _ in named[:4])
            raise InputError(f"--freeze {pattern!r} matches no parameter; their names are like {examples}")
        for parameter in matches:
            parameter.requires_grad_(False)
