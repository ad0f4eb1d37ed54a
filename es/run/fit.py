"""`es.fit`: a whole training run in one call."""

from __future__ import annotations

import copy
import math
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from es.core import checkpoint, stages, tensor_files
from es.core.batches import copy_of, fingerprint, row_count
from es.core.errors import InputError, check_choice, check_number
from es.core.noise.philox import Key, Stream
from es.core.protocols import Loss, StepContext, as_objective, loss_in
from es.core.scopes import evaluating
from es.core.settings import Table, from_table, without
from es.data.feeds import Feed
from es.data.held_out import is_of_a_set
from es.data.task import LoadedTask, Task
from es.data.user import held_checksums
from es.distributed.mpi.transport import join
from es.distributed.swarm.transport import Swarm
from es.distributed.transport import Transport
from es.evaluation.unrolled import Unrolled
from es.run import changes, manifest
from es.run.command_line import Request, until_exit
from es.run.config import ES
from es.run.evolution import EsLearner
from es.run.gain import verdict_in_words
from es.run.hosting import HelpedRun
from es.run.loop import Run
from es.run.manifest import BEST, CONFIG, START
from es.run.resume import logged_rows
from es.run.settings import ALL, RunSettings, StrategySettings, TrainerSettings, WorkerSettings
from es.run.weights import tensors_of

_COMPONENTS = (RunSettings, WorkerSettings, StrategySettings, TrainerSettings)
_OPTIONS = ["seed", *(name for part in _COMPONENTS for name, one in part.declared().items() if one.has_flag)]
_OPTIONS.remove("workers")  # Only a command can start them.
_SET_BATCH = 512  # for a loss such as AUC, which says little on a few examples
_CHECKED_EXAMPLES = 4096
Weights = dict[str, torch.Tensor]


def fit(
    model: nn.Module,
    loss: Loss,
    data: Any = None,
    *,
    steps: int | None = None,
    epochs: float | None = None,
    seconds: float | None = None,
    validation: Any = None,
    metrics: Mapping[str, Loss] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    maximize: bool = False,
    overwrite: bool = False,
    progress: str = "bar",
    comm: Any = None,
    **options: Any,
) -> dict[str, Any]:
    """Train `model` in place, and return the run's summary. Under mpirun every rank makes the same call.

    The summary's "history" has each step's row of metrics. With `validation`, its "learning" says whether the gain over
    the start is beyond its error.

    Args:
        model: any module. It stays on its device.
        loss: `loss(model, batch)`, as for `Trainer`.
        data: a `DataLoader`, a `Dataset`, or a tensor or a tuple or dict of tensors with one row for each example.
            A loss that plays episodes needs none.
        steps: the budget, by default 1,000 steps. The learning rate falls to zero over it.
        epochs: the budget as passes over the data, in place of `steps`.
        seconds: the budget as training time.
        validation: data of the same forms. The model then ends with the weights that did best on it, which may be
            the start's. Without it, a trained model gets its start back if the training loss has got worse.
        metrics: further functions of `(model, batch)` by name, to be measured on `validation`.
        callback: is called on rank 0 with each step's row of metrics. The run stops if it returns true.
        seed: fixes the batches and the noise.
        out: a run folder. If it holds this run, that goes on.
        maximize: whether a higher `loss` is better.
        overwrite: replace the run in `out`. Without it, another run there is refused.
        progress: "bar", "lines" or "none".
        comm: the workers, as for `Trainer`.
        **options: those of `es train`, such as `method`, `population`, `batch_size` and `patience`. Sigma and the
            learning rate are "auto" unless they are given.
    """
    task = Task(model=model, loss=loss, data=data, validation=validation, maximize=maximize, metrics=metrics)
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of a row of metrics, not {type(callback).__name__}")
    feed = task.batch if isinstance(task.batch, Feed) else None
    makes_its_own = isinstance(loss, Unrolled) or "env_steps" in getattr(loss, "columns", ())
    if feed is None and (epochs is not None or not makes_its_own):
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
        script = Path(getattr(sys.modules.get("__main__"), "__file__", "")).resolve()
        checksum = fingerprint(sorted(held_checksums(task, [])))
        made = LoadedTask(task, "es.fit", checksum, sources=[script] if script.is_file() else [])
        if feed is not None:
            feed.begin(config["seed"])
            if not stored and "batch_size" not in given and transport.value_from_first(lambda: _needs_sets(task, feed)):
                config["batch_size"] = min(_SET_BATCH, made.rows_in(ALL))
            if epochs is not None:
                per_epoch = feed.steps_per_epoch(feed.own_size or made.rows_in(config.get("batch_size", 1)))
                config["steps"] = math.ceil(check_number("epochs", epochs) * per_epoch)
        request = Request(ES, config, folder, stored is not None, overwrite, progress, out is None)
        is_helped = isinstance(transport, Swarm) and transport.server.is_open
        run = (HelpedRun if is_helped else Run)(request, transport, made)
        history: list[Table] = []
        has_callback = transport.value_from_first(lambda: callback is not None)

        def after_step(row: Table) -> bool:
            if run.request.is_scratch:
                history.append(row)
            return has_callback and transport.value_from_first(lambda: bool(callback and callback(copy.deepcopy(row))))

        learner = EsLearner(run)
        start = None
        if task.evaluate is None and run.config.get("adapts") == "trained":
            start = _on_the_host(model) if run.is_fresh else _read(run, START)
        summary = run.train(learner, after_step)
        if summary["stop_reason"] == "signal":
            raise KeyboardInterrupt
        if "learning" in summary:
            stages.announce(verdict_in_words(summary["learning"]))
        summary["history"] = history or transport.value_from_first(lambda: list(logged_rows(folder).values()))
        if "best" in summary:
            model.load_state_dict(_read(run, BEST), strict=False)
        elif start is not None and transport.value_from_first(lambda: _has_got_worse(run, start)):
            model.load_state_dict(start, strict=False)
            summary["kept_start"] = True
            transport.notify(
                "on further training batches the model is worse than at its start, so it has those weights"
            )
    return summary


def _on_the_host(model: nn.Module) -> Weights:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors_of(model.state_dict()).items()}


def _read(run: Run, name: str) -> Weights:
    """Only rank 0 needs to see the folder."""
    data = run.transport.from_first(lambda: checkpoint.encode(tensor_files.load(run.writer.path / name)))
    return checkpoint.decode(data)


def _has_got_worse(run: Run, start: Weights) -> bool:
    """On the batches that would come next. They show drift, but only validation data can show overfitting."""
    task, steps = run.task.task, run.totals.steps
    model, objective = task.model, as_objective(task.loss)

    def loss(weights: Weights, batch: Any, step: int) -> float:
        model.load_state_dict(weights, strict=False)
        with evaluating(model, Key(run.task.seed, Stream.HELD_OUT, step), run.task.device):
            prepared = objective.precompute(model, objective.prepare(copy_of(batch)), StepContext(run.task.seed, step))
            return torch.as_tensor(loss_in(objective(model, prepared)), dtype=torch.float64).mean().item()

    rises, examples, end = list[float](), 0, _on_the_host(model)
    with suppress(InputError), changes.undone(model, list(model.parameters())):  # The data may run dry.
        while examples < _CHECKED_EXAMPLES and len(rises) < steps:
            batch = run.batch(step := steps + len(rises))
            rises.append(loss(end, batch, step) - loss(start, batch, step))
            examples += row_count(batch) or _CHECKED_EXAMPLES // 8
    return (-1 if task.maximize else 1) * math.fsum(filter(math.isfinite, rises)) > 0


def _needs_sets(task: Task, feed: Feed) -> bool:
    """Whether the run chooses the size of a batch, and the loss is one number for a set."""
    with suppress(Exception), evaluating(task.model, Key(0, Stream.HELD_OUT)):  # The trainer will name any fault.
        return bool(feed.examples) and is_of_a_set(task.loss, task.model, [feed(step, 32) for step in range(16)])
    return False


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
