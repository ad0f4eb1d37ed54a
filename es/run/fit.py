"""`es.fit`: a whole training run in one call."""

from __future__ import annotations

import math
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from es.core import checkpoint, tensor_files
from es.core.batches import fingerprint
from es.core.errors import InputError, check_choice, check_number
from es.core.protocols import Loss
from es.core.settings import Table, from_table, without
from es.data.feeds import Feed
from es.data.task import LoadedTask, Task
from es.data.user import held_checksums
from es.distributed.mpi.transport import join
from es.distributed.swarm.transport import Swarm
from es.distributed.transport import Transport
from es.run import manifest
from es.run.command_line import Request, until_exit
from es.run.config import ES
from es.run.evolution import EsLearner
from es.run.hosting import HelpedRun
from es.run.loop import Run
from es.run.manifest import BEST, CONFIG
from es.run.settings import RunSettings, StrategySettings, TrainerSettings, WorkerSettings

_COMPONENTS = (RunSettings, WorkerSettings, StrategySettings, TrainerSettings)
_OPTIONS = ["seed", *(name for part in _COMPONENTS for name, one in part.declared().items() if one.has_flag)]
_OPTIONS.remove("workers")  # Only a command can start them.


def fit(
    model: nn.Module,
    loss: Loss,
    data: Any = None,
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
        model: any module. It stays on its device.
        loss: `loss(model, batch)`, as for `Trainer`.
        data: a `DataLoader`, a `Dataset`, or a tensor or a tuple or dict of tensors with one row for each example.
            A loss that plays episodes needs none.
        steps: the budget, by default 1,000 steps. The learning rate falls to zero over it.
        epochs: the budget as passes over the data, in place of `steps`.
        seconds: the budget as training time.
        validation: data of the same forms. The model then ends with the weights that did best on it, which may be
            the start's.
        seed: fixes the batches and the noise.
        out: a run folder. If it holds this run, that goes on.
        maximize: whether a higher `loss` is better.
        overwrite: replace the run in `out`. Without it, another run there is refused.
        progress: "bar", "lines" or "none".
        comm: the workers, as for `Trainer`.
        **options: those of `es train`, such as `method`, `population`, `batch_size` and `patience`. Sigma and the
            learning rate are "auto" unless they are given.
    """
    task = Task(model=model, loss=loss, data=data, validation=validation, maximize=maximize)
    feed = task.batch if isinstance(task.batch, Feed) else None
    if feed is None and (epochs is not None or "env_steps" not in getattr(loss, "columns", ())):
        raise InputError("fit needs data: for a loss that takes none, use es.Trainer")
    if task.evaluate is None and (needy := [name for name in ("patience", "target") if options.get(name) is not None]):
        raise InputError(f"{needy[0]} needs validation data")
    check_choice("progress", progress, ("bar", "lines", "none"))
    transport = join(comm)
    given = _given(model, transport, options | {"steps": steps, "seconds": seconds, "seed": seed})
    if epochs is not None:
        if steps is not None:
            raise InputError("give steps or epochs, and not both")
        given["steps"] = 1  # until the batch size is known

    with tempfile.TemporaryDirectory(prefix="seedwise-") as scratch, until_exit:
        until_exit.callback(torch.set_num_threads, torch.get_num_threads())
        folder = Path(scratch if out is None else out)
        stored = _stored_config(folder, given, overwrite, transport)
        config = stored or ES.resolve(given)
        if epochs is not None and feed is not None:
            feed.begin(config["seed"])
            per_epoch = feed.steps_per_epoch(config.get("batch_size", 1))
            config["steps"] = math.ceil(check_number("epochs", epochs) * per_epoch)
        script = Path(getattr(sys.modules.get("__main__"), "__file__", "")).resolve()
        checksum = fingerprint(sorted(held_checksums(task, [])))
        made = LoadedTask(task, "es.fit", checksum, sources=[script] if script.is_file() else [])
        request = Request(ES, config, folder, stored is not None, overwrite, progress, out is None)
        is_helped = isinstance(transport, Swarm) and transport.server.is_open
        run = (HelpedRun if is_helped else Run)(request, transport, made)
        summary = run.train(EsLearner(run))
        if summary["stop_reason"] == "signal":
            raise KeyboardInterrupt
        if "best" in summary:
            best = transport.from_first(lambda: checkpoint.encode(tensor_files.load(folder / BEST)))
            model.load_state_dict(checkpoint.decode(best), strict=False)
    return summary


def _given(model: nn.Module, transport: Transport, options: Table) -> Table:
    """The model stays on its device, and a script that runs alone keeps its threads."""
    device = next(model.parameters(), torch.empty(0)).device
    values = {"device": str(device), "threads": torch.get_num_threads() if transport.size == 1 else None} | options
    values = {check_choice("option", name, _OPTIONS): value for name, value in values.items() if value is not None}
    return {"task": f"fit:{type(model).__name__}", **from_table(values, ES.settings, Path.cwd())}


def _stored_config(folder: Path, given: Table, overwrite: bool, transport: Transport) -> Table | None:
    """That of the run which goes on, if there is one. Only rank 0 needs to see the folder."""

    def read() -> Table | None:
        if overwrite or not (folder / CONFIG).is_file():
            manifest.check_free(folder, overwrite)
            return None
        return ES.resumed(folder, given)

    if (table := transport.value_from_first(read)) is None:
        return None
    transport.notify(f"going on with the run in {folder}: for a new one, pass overwrite=True or another out")
    config = from_table(table, ES.settings, folder)
    if config.get("workers") != transport.size:  # Other workers need another share of the cores.
        config = without(config, "threads")
    return config | WorkerSettings.keywords(given)  # Rank 0's device is not every rank's.
