"""`es.fit`: a whole training run in one call."""

from __future__ import annotations

import math
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from es.core import checkpoint, tensor_files
from es.core.batches import fingerprint
from es.core.errors import InputError, check_choice, check_number
from es.core.protocols import Loss, Transport
from es.core.settings import tables
from es.data.feeds import Feed
from es.data.held import held_checksums
from es.data.task import Built, Task
from es.distributed.join import join
from es.run import config as saved_settings
from es.run import manifest as ownership
from es.run import progress as curves
from es.run.command_line import Request, until_exit
from es.run.evolution import EsLearner
from es.run.fitted import PREFIX
from es.run.job import Job
from es.run.places import BEST, CONFIG
from es.run.presets import with_defaults
from es.run.settings import EsSettings
from es.run.setup import set_up

_OF_THE_COMMAND = ("task", "model", "data", "workers", "listen", "advertise", "measured")


def fit(
    model: nn.Module,
    loss: Loss,
    data: Any,
    *,
    steps: int | None = None,
    epochs: float | None = None,
    seconds: float | None = None,
    validation: Any = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    maximize: bool = False,
    overwrite: bool = False,
    progress: str = "bar",
    comm: Any = None,
    **options: Any,
) -> dict[str, Any]:
    """Train `model` in place, and return the run's summary. Under mpirun every rank makes the same call.

    Args:
        loss: `loss(model, batch)`, as for `Trainer`.
        data: a `DataLoader`, a `Dataset`, or a tensor or a tuple or dict of tensors with one row an example.
        steps, epochs, seconds: the budget, by default 1,000 steps. The rate falls to zero over it.
        validation: likewise. The model then ends with the weights that did best on it, which may be the start's.
        out: a run folder. If it holds this run, that goes on. Another is refused, unless `overwrite` is set.
        progress: "bar", "lines" or "none".
        options: those of `es train`, such as `method`, `population`, `batch_size` and `patience`. Sigma and the rate
            are "auto" unless they are given.
    """
    task = Task(model=model, loss=loss, data=data, validation=validation, maximize=maximize)
    if not isinstance(task.batch, Feed):
        raise InputError("fit needs data: for a loss that takes none, use es.Trainer")
    if validation is None and (needy := [name for name in ("patience", "target") if options.get(name) is not None]):
        raise InputError(f"{needy[0]} needs validation data")
    check_choice("progress", progress, ("bar", "lines", "none"))
    group = join(comm)
    given = _given(model, group, options | {"steps": steps, "seconds": seconds, "seed": seed})
    threads = torch.get_num_threads()

    with tempfile.TemporaryDirectory(prefix="seedwise-") as scratch, until_exit:
        until_exit.callback(torch.set_num_threads, threads)
        folder = Path(scratch if out is None else out)
        given, resumes = _in_folder(folder, given, overwrite, group)
        if epochs is not None:
            given = _with_epochs(given, task.batch, epochs, steps, seconds)
        if out is None:
            given |= EsSettings(checkpoint_seconds=1e9)
        request = Request(with_defaults(given), folder, resumes, overwrite, progress, given.given)
        job = Job(request, group, Built(task, "es.fit", fingerprint(sorted(held_checksums(task, [])))))
        summary = job.train(EsLearner(set_up(job), job.task, job.settings))
        if summary["stop_reason"] == "signal":
            raise KeyboardInterrupt
        if "best" in summary:
            best = group.from_first(lambda: checkpoint.encode(tensor_files.load(folder / BEST)))
            model.load_state_dict(checkpoint.decode(best), strict=False)
    return summary


def _given(model: nn.Module, group: Transport, options: dict[str, Any]) -> EsSettings:
    """The model stays on its device, and a script that runs alone keeps its threads."""
    device = next(model.parameters(), torch.empty(0)).device
    values = {"device": str(device), "threads": torch.get_num_threads() if group.size == 1 else None} | options
    values = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
    known = {setting.name: setting for setting in EsSettings.declared() if setting.name not in _OF_THE_COMMAND}
    checked = {
        name: known[check_choice("option", name, known)].read(name, value)
        for name, value in values.items()
        if value is not None
    }
    if checked.get("tensorboard"):
        curves.check_installed()
    return EsSettings(task=PREFIX + type(model).__name__, **checked)


def _in_folder(folder: Path, given: EsSettings, overwrite: bool, group: Transport) -> tuple[EsSettings, bool]:
    """With the settings of the run that is there, and whether one is. Only rank 0 needs to see the folder."""

    def saved() -> dict[str, Any] | None:
        if overwrite or not (folder / CONFIG).is_file():
            ownership.check_new(folder, overwrite)
            return None
        return saved_settings.resumed(folder, given).table()

    if (table := group.value_from_first(saved)) is None:
        return given, False
    group.notify(f"going on with the run in {folder}: for a new one, pass overwrite=True or another out")
    stored = EsSettings(**tables.checked_values(table, EsSettings.declared(), folder))
    # Rank 0's device is not every rank's, and other workers need another share of the cores.
    kept = stored.without("threads") if stored.workers != group.size else stored
    return kept | EsSettings(device=given.device, threads=given.threads), True


def _with_epochs(given: EsSettings, feed: Feed, epochs: float, steps: int | None, seconds: float | None) -> EsSettings:
    if steps is not None:
        raise InputError("give steps or epochs, and not both")
    feed.begin(given.seed)
    per_epoch = feed.steps_per_epoch(with_defaults(given).batch_size or 1)
    budget = EsSettings(steps=math.ceil(check_number("epochs", epochs) * per_epoch))
    return (given.without("seconds") if seconds is None else given) | budget
