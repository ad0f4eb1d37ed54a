"""Taking the provenance of a loaded task, and refusing to resume a run whose task has changed."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from es.core import hardware, journal, tensor_files
from es.core.batches import copy_of, fingerprint
from es.core.errors import InputError
from es.core.files import checksum
from es.core.members import refresh_copies
from es.core.noise.philox import Key, Stream
from es.core.protocols import StepContext, as_objective, loss_in
from es.core.scopes import seeded
from es.core.settings import Table
from es.data.feeds import Feed, steers_its_batches
from es.data.task import LoadedTask, Pretrained
from es.data.user import held_checksums
from es.run import provenance
from es.run.kinds import kind_of
from es.run.manifest import BEST, JOURNAL, MODEL, PROVENANCE, START
from es.run.provenance import Provenance
from es.run.results import is_finished, read_summary
from es.run.settings import LIMITS

_SMALL = 2**16  # elements. Larger parameters are not moved for a trial loss, and so need no copy.
_MOVE = 0.05
_REPEATS, _DEVIATIONS = 8, 10  # for a loss that has noise of its own


def survey(config: Table, task: LoadedTask, first_batch: Any) -> Provenance:
    """Of a task that has not been trained on yet."""
    found = Provenance(data=task.data_checksum, files={str(path): checksum(path) for path in task.sources})
    if kind_of(config).is_user_code:
        found.samples = sorted({fingerprint(first_batch), *held_checksums(task.task, task.sources)})
        found.machine = ", ".join(map(str, hardware.describe(task.device).values()))
    if (learned := Path(config.get("optimizer_weights", ""))).is_file():
        found.optimizer_weights = checksum(learned)
    return found


def companion_checksums(base: Pretrained) -> dict[str, int]:
    with tempfile.TemporaryDirectory(prefix="seedwise-") as folder:
        base.write_companions(Path(folder))
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): checksum(path) for path in files}


def check_unchanged(folder: Path, config: Table, task: LoadedTask, batch: Any, now: Provenance) -> Iterator[str]:
    """Refuse other data, weights or another loss than the run began with, and say what else has changed.

    `batch` is the first. The model must still have the weights that it was loaded with.
    """
    began, model, refusal = provenance.read(folder), task.task.model, f"cannot resume {folder}"
    rounding = began.loss_rounding(now)
    feed = task.task.batch
    varies = began.has_other_data(now) and isinstance(feed, Feed) and feed.varies_in_workers()
    if began.samples and (varies or fingerprint(task.batch(0, config.get("batch_size", 0))) not in now.samples):
        yield "the task's batch for a step is not the same each time, so its data cannot be checked"
        began.samples, began.losses = [], []
    missing = set(began.samples) - set(now.samples)
    if len(missing) == 1 and not began.losses and steers_its_batches(task.task.data):
        # A run that recorded no losses took its first batch without the loader's own loop, so it cannot be made again.
        began.samples.remove(*missing)
    if began.has_other_data(now):
        way_out = f", or remove {folder / PROVENANCE} to go on with these" if began.data == now.data else ""
        raise InputError(f"{refusal}: the task's data have changed since the run began: restore them{way_out}")
    if rounding is not None and _has_another_loss(began.losses, now.losses, task, batch, folder / START, rounding):
        raise InputError(
            f"{refusal}: the loss, the model or maximize has changed, as the first batch now has another "
            f"loss: restore it, start a new run, or remove {folder / PROVENANCE} to go on with this one"
        )
    # A script that sets no seed draws new weights each time, and must still be able to go on.
    if now.samples and (folder / START).is_file() and _has_ended(folder, began, config) and _is_new(model, folder):
        raise InputError(
            f"{refusal}: it has ended, and began from other weights than this model's. To train these, "
            "start a new run. For that run's result, seed torch as it did, or load its weights"
        )
    if began.optimizer_weights not in (None, now.optimizer_weights):
        raise InputError(f"{refusal}: {config['optimizer_weights']} has changed: restore it")
    base = task.pretrained
    if base is not None and Path(base.name).resolve() != folder.resolve():  # Else the run has replaced its own base.
        header = next(journal.read(folder / JOURNAL), None) or {}
        if "base" in header and header["base"]["sha256"] != journal.weights_hash(model):
            raise InputError(f"{refusal}: {base.name} does not have the weights that the run began from")
    yield from began.doubts(now)


def _has_ended(folder: Path, began: Provenance, config: Table) -> bool:
    """Whether the run in `folder` would take no step under this config."""
    if not (summary := read_summary(folder)):
        return False
    has_same_limits = all((began.settings or {}).get(name) == config.get(name) for name in LIMITS)
    return (has_same_limits and is_finished(summary)) or summary["steps"] >= config.get("steps", math.inf)


def _is_new(model: nn.Module, folder: Path) -> bool:
    """Whether the model is not the run's first, last or best, even allowing for the rounding of other hardware."""

    def are_its(weights: dict[str, torch.Tensor]) -> bool:
        pairs = ((weights.get(name), own) for name, own in model.named_parameters())
        return all(
            saved is not None and saved.shape == own.shape and torch.allclose(saved.to(own), own, 1e-4, 1e-6)
            for saved, own in pairs
        )

    files = (folder / name for name in (START, MODEL, BEST))
    return not any(are_its(tensor_files.load(file)) for file in files if file.is_file())


def trial_losses(task: LoadedTask, batch: Any, start: Path | None) -> list[float]:
    """The loss at the start weights and at a fixed point nearby, by which a user's loss and model are known again.

    The weights are those in the file `start` if there is one, as a script may draw others. Rewards are negated.
    The list is empty if the loss cannot be called so. If that is a fault, the trainer will name it.
    """
    model, objective = task.task.model, as_objective(task.task.loss)
    saved = tensor_files.load(start) if start is not None and start.is_file() else {}

    def loss() -> float:
        with seeded(Key(task.seed, Stream.HELD_OUT), task.device):
            prepared = objective.precompute(model, objective.prepare(copy_of(batch)), StepContext(task.seed, 0))
            value = torch.as_tensor(loss_in(objective(model, prepared))).double().mean().nan_to_num(0, 0, 0).item()
        return -value if task.task.maximize else value

    try:
        small = [p for p in model.parameters() if p.is_floating_point() and p.numel() <= _SMALL]
        with undone(model, list(model.parameters()) if saved else small):
            if saved:
                model.load_state_dict(saved, strict=False)
            refresh_copies()
            at_the_start = loss()
            for parameter in small:
                parameter.add_(_MOVE * torch.arange(parameter.numel()).cos().view(parameter.shape).to(parameter))
            return [at_the_start, loss()]
    except Exception:
        return []


def _has_another_loss(
    began: list[float], now: list[float], task: LoadedTask, batch: Any, start: Path, rounding: float
) -> bool:
    """Whether they differ by more than `rounding`, as a share of their size, and by more than they vary."""
    found = [now]
    while began and found[-1] and not np.allclose(found[-1], began, rounding, 0):
        if len(found) == _REPEATS:
            return not np.allclose(np.mean(found, 0), began, rounding, _DEVIATIONS * np.std(found, 0))
        found.append(trial_losses(task, batch, start))
    return False


@contextmanager
def undone(model: nn.Module, parameters: list[nn.Parameter]) -> Iterator[None]:
    """At its end these parameters, and the model's buffers and attributes, are as they were."""
    tensors = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in [*parameters, *model.buffers()]]
    tables = [(table, dict(table)) for part in model.modules() for table in (vars(part), part._buffers)]
    try:
        with torch.no_grad():
            yield
    finally:
        for table, saved in tables:
            table.update(saved)
        for tensor, values in tensors:
            if not torch.equal(tensor.cpu(), values):  # An expanded or read-only buffer cannot be written.
                tensor.detach().copy_(values)
