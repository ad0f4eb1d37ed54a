"""A `train` command as every worker runs it: take resources, load the task, start or resume, train, and report."""

from __future__ import annotations

import fnmatch
import re
import sys
import time
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, Generic

import torch
from torch import nn

from es.core import checkpoint, journal, stages, stored, tensor_files
from es.core.batches import fingerprint
from es.core.errors import InputError
from es.core.settings.common import RunSettings
from es.data.feeds import Feed
from es.data.task import Built
from es.distributed.join import join
from es.distributed.resources import is_crowded, pick_device, share_of_threads
from es.run import changes as inputs
from es.run import changes as trial_losses
from es.run import manifest as ownership
from es.run import provenance
from es.run.command_line import INTERRUPTED, Request, S, until_exit
from es.run.folder import logged_steps, rows_after
from es.run.kinds import kind_of
from es.run.learner import Learner
from es.run.load import load_task
from es.run.loop import Run, Totals
from es.run.places import CHECKPOINTS, JOURNAL, METRICS, PROVENANCE, START
from es.run.progress import Progress, in_words
from es.run.writer import Keeper


class Job(Generic[S]):
    """Everything that can be refused is checked before the first file is written."""

    def __init__(self, request: Request[S], comm: Any = None, built: Built | None = None) -> None:
        self._request = request
        self.resumes = request.resume
        self.group = join(comm)
        until_exit.enter_context(stages.shown(request.progress, lambda: self.group.rank == 0))
        self.settings: S = request.settings | RunSettings(workers=self.group.size)
        if self.settings.timeout is not None:
            self.group.timeout = self.settings.timeout
        kind = kind_of(self.settings.task)
        self.record(kind.recorded)
        device = self._take_resources()
        self.task = load_task(self.settings, device, built)
        self.record(RunSettings(precision=self.group.value_from_first(self._usual_precision)))
        self._follow_the_loader()
        _freeze(self.task.task.model, self.settings.freeze or ())
        for name, value in self.task.task.model.state_dict().items():
            if isinstance(value, torch.Tensor):
                tensor_files.check_storable(name, value)
        self.name = kind.short_name(self.settings.task)
        default = re.split(r"[.:]", self.name)[0] + time.strftime("-%Y%m%d-%H%M%S")
        self._out = request.out or Path("runs", default)
        self.first_batch = self._batch(0)
        self._provenance = inputs.survey(self.settings, self.task, self.first_batch)
        if self.task.pretrained is not None:
            self._provenance.companions = inputs.companion_checksums(self.task.pretrained)
        self._has_another_loss = False
        if kind.is_user_code:
            self._try_the_loss()

    def record(self, defaults: RunSettings) -> None:
        """Fill in settings that could not be chosen sooner. All workers must choose alike.

        They are stored with the run. What the user gave, or a resumed run has stored, stays as it is.
        """
        self.settings = self.settings.over(defaults)

    def _try_the_loss(self) -> None:
        """Before a trainer takes the model over. The start weights are the run's, as a script may draw others."""
        start = self._out / START if self.resumes and (self._out / START).is_file() else None
        trial = self.task, self.first_batch, start
        self._provenance.losses = trial_losses.measure(*trial)

        def has_changed() -> bool:
            began = provenance.read(self._out)
            rounding = inputs.loss_rounding(began, self._provenance)
            return rounding is not None and trial_losses.have_changed(began.losses, *trial, rounding)

        self._has_another_loss = self.resumes and self.group.value_from_first(has_changed)

    def _follow_the_loader(self) -> None:
        feed = self.task.task.batch
        if not isinstance(feed, Feed):
            return
        if feed.notice is not None:
            self.group.notify(feed.notice)
        if feed.own_size is None:
            return
        if "batch_size" in self._request.given and feed.own_size != self.settings.batch_size:
            self.group.notify(
                f"the DataLoader makes the batches, so the batch size {self.settings.batch_size} is not used"
            )
        self.settings = self.settings.without("batch_size") | RunSettings(batch_size=feed.own_size or None)

    def _batch(self, step: int) -> Any:
        return self.task.batch(step, self.settings.batch_size or 0)

    def _take_resources(self) -> torch.device:
        """Set this worker's threads and device, and record the choices."""
        local_rank, local_workers = self.group.host_peers()
        threads = self.settings.threads or share_of_threads(local_workers)
        torch.set_num_threads(threads)
        device = pick_device(self.settings.device, local_rank)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        crowded = is_crowded(local_workers, threads, self.settings.device)
        self._crowded = any(self.group.gather(bytes([crowded])))
        self.record(RunSettings(threads=threads))
        return device

    def _usual_precision(self) -> str:
        """bfloat16 keeps three digits. That is known to be enough only for the logits of a model that we load."""
        kind, task = kind_of(self.settings.task), self.task
        gives_values = kind.plays_episodes or (task.recipe is not None and task.recipe["classes"] is None)
        if kind.is_user_code or gives_values or task.device.type != "cuda":
            return "float32"
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"

    def train(self, learner: Learner) -> dict[str, Any]:
        """Returns the summary."""
        request = self._request
        settings = self.settings
        group = self.group
        task = self.task
        with closing(Keeper(self._out, group, bool(settings.tensorboard))) as keeper:
            totals = None
            if request.resume:
                keeper.claim(ownership.check_resumable)
                totals = self._restore(learner)
            run = Run(settings, task, learner, group, keeper, totals or Totals())
            if task.pretrained is not None:
                stages.announce("trying the loss on the first batch")
            about = learner.prepare(self._batch(totals.steps) if totals else self.first_batch)
            del self.first_batch
            if settings.patience is not None:
                task.require_main_metric(run.validate(), "--patience")
            elif settings.target is not None or totals is None:
                run.validate()
            if request.out is None:
                keeper.make_new()
                self._out = keeper.path
            if not request.resume:
                keeper.claim(self._check_free)
            if group.rank == 0 and request.progress != "none":
                batch = f", batch {settings.batch_size}" if settings.batch_size else ""
                threads = f"{group.size} x {settings.threads} threads on {task.device.type}"
                print(f"{self.name}: {task.about}\n{about}{batch}; {threads}", file=sys.stderr)
            run.begin(totals is None, self._provenance)
            learner.begin(self._out, totals is None)
            return run.train(Progress(request.progress, lambda: group.rank == 0, task.task.maximize), self._crowded)

    def run(self, learner: Learner) -> int:
        """Train, and tell the user the result. Returns the exit status."""
        summary = self.train(learner)
        interrupted = summary["stop_reason"] == "signal"
        if self.group.rank == 0:
            print(f"{summary['steps']} steps in {summary['train_seconds']:.1f} s, stopped by {summary['stop_reason']}")
            if before := summary.get("before"):
                for old, new in zip(before["samples"], summary["samples"], strict=True):
                    print(f"{new['prompt']!r:.200}\n  before: {old['text']!r:.200}\n  after:  {new['text']!r:.200}")
                print(f"test before: {in_words(before['test'])}")
            if summary["test"]:
                print(f"test: {in_words(summary['test'])}")
            if (best := summary.get("best")) and best["step"] != summary["steps"]:
                split = "test" if best["test"] else "validation"
                print(f"best, at step {best['step']}: {split}: {in_words(best[split])}")
            if self.task.breach(summary.get("best", summary)["test"]):
                self.group.notify("the cost limit is broken in some of the test's episodes")
            print(f"saved in {self._out}" + (": add --resume to go on" if interrupted else ""), flush=True)
        return INTERRUPTED if interrupted else 0

    def _check_free(self, out: Path) -> None:
        ownership.check_new(out, self._request.overwrite)
        ownership.check_companions(out, self._provenance.companions)

    def _check_unchanged(self) -> None:
        """Refuse other data or weights than the run began with, and name what else has changed. Only rank 0 calls."""
        out, now = self._out, self._provenance
        began = provenance.read(out)
        if began.samples and fingerprint(self._batch(0)) not in now.samples:
            self.group.notify("the task's batch for a step is not the same each time, so its data cannot be checked")
            began.samples = []
        inputs.drop_bypassed_batch(began, now, self.task, self.first_batch)
        if inputs.data_have_changed(began, now):
            way_out = f", or remove {out / PROVENANCE} to go on with these" if began.data == now.data else ""
            raise InputError(
                f"cannot resume {out}: the task's data have changed since the run began: restore them{way_out}"
            )
        if self._has_another_loss:
            raise InputError(
                f"cannot resume {out}: the loss, the model or maximize has changed, as the first batch now has another "
                f"loss: restore it, start a new run, or remove {out / PROVENANCE} to go on with this one"
            )
        # A script that sets no seed draws new weights each time, and must still be able to go on.
        is_idle = bool(now.samples) and (out / START).is_file() and inputs.has_ended(out, began, self.settings)
        if is_idle and not inputs.has_had_weights(out, self.task.task.model):
            raise InputError(
                f"cannot resume {out}: it has ended, and began from other weights than this model's. To train these, "
                "start a new run. For that run's result, seed torch as it did, or load its weights"
            )
        if began.optimizer_weights not in (None, now.optimizer_weights):
            raise InputError(f"cannot resume {out}: {self.settings.optimizer_file} has changed: restore it")
        base = self.task.pretrained
        if base is not None and Path(base.name).resolve() != out.resolve():  # Else the run has replaced its own base.
            header = next(journal.scan(out / JOURNAL), (None,))[0] or {}
            if "base" in header and header["base"]["sha256"] != journal.weights_hash(self.task.task.model):
                raise InputError(f"cannot resume {out}: {base.name} does not have the weights that the run began from")
        for doubt in inputs.doubts(began, now):
            self.group.notify(doubt)

    def _name_gaps(self, steps: int, journalled: bool) -> None:
        """Say which of the `steps` up to the checkpoint the logs have lost. Only rank 0 calls."""
        logs = {METRICS: logged_steps(self._out)}
        if journalled:
            logs[JOURNAL] = {entry["step"] for entry, _ in journal.scan(self._out / JOURNAL) if entry}
        for name, present in logs.items():
            if lost := set(range(1, steps + 1)) - present:
                self.group.notify(
                    f"{self._out / name} has lost {len(lost)} of its {steps} steps, from step {min(lost)}: "
                    "training is not affected, but the gap stays"
                )

    def _restore(self, learner: Learner) -> Totals | None:
        """Load the last checkpoint, and redo the steps that the journal has after it. None if the run never began."""
        group, out = self.group, self._out

        def newest() -> bytes:
            has_result = (out / ownership.weights_name(out)).exists()
            begun = bool(stored.checkpoints(out / CHECKPOINTS) or has_result or logged_steps(out))
            begun = begun or any(entry and entry["step"] for entry, _ in journal.scan(out / JOURNAL))
            if not begun or (out / PROVENANCE).exists():  # Without it, a run's companions are not all known.
                ownership.check_companions(out, self._provenance.companions)
            if not begun:
                return b""
            self._check_unchanged()
            return checkpoint.read(out / CHECKPOINTS, group.notify)

        if not (data := group.from_first(newest)):
            return None
        state = checkpoint.decode(data)
        if not isinstance(state, dict) or "run" not in state:
            raise InputError(f"cannot resume {out}: its checkpoint is from Trainer.save, so read it with Trainer.load")
        if state["run"]["data_checksum"] != self.task.data_checksum:
            raise InputError(f"cannot resume {out}: the task's data have changed since the run began: restore them")
        if (seed := state.get("strategy", {}).get("seed", self.settings.seed)) != self.settings.seed:
            raise InputError(f"cannot resume with another seed: it was {seed} and is now {self.settings.seed}")
        learner.restore(state, out / CHECKPOINTS)
        totals = Totals(**state["run"]["totals"])
        del data, state

        def later() -> list[Any]:
            self._name_gaps(totals.steps, journalled=learner.keeps_journal)
            entries, dropped = journal.following(out / JOURNAL, totals.steps)
            steps = list(zip(entries, rows_after(out, totals.steps), strict=False))
            if dropped:
                group.notify(
                    f"{out / JOURNAL} is torn or damaged after step {totals.steps + len(entries)}: the rest is dropped"
                )
            return steps

        for entry, row in group.value_from_first(later):
            learner.redo(entry, self._batch(totals.steps))
            totals.recount(row)
        return totals


def _freeze(model: nn.Module, patterns: Iterable[str]) -> None:
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [p for name, p in named if fnmatch.fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")]
        if not matches:
            examples = ", ".join(name for name, _ in named[:4])
            raise InputError(f"--freeze {pattern!r} matches no parameter; their names are like {examples}")
        for parameter in matches:
            parameter.requires_grad_(False)
