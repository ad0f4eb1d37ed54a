"""Taking the provenance of a loaded task, and comparing it with the one that a run began from."""

from __future__ import annotations

import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from es.core import hardware, tensor_files
from es.core.batches import copy_of, fingerprint
from es.core.files import checksum
from es.core.generators import seeded
from es.core.noise.philox import Key, Stream
from es.core.objectives import as_objective
from es.core.protocols import Occasion
from es.core.settings.common import RunSettings
from es.core.space.unperturbed import refresh_copies
from es.data.feeds import steers_its_batches
from es.data.held import held_checksums
from es.data.task import LoadedTask, Pretrained
from es.run.kinds import kind_of
from es.run.places import ADAPTER_CONFIG, BEST, MODEL, START, SUMMARY
from es.run.provenance import Provenance, edited_files

_LIMITS = ("steps", "seconds", "patience", "target")


def survey(settings: RunSettings, task: LoadedTask, first_batch: Any) -> Provenance:
    """Of a task that has not been trained on yet."""
    kind = kind_of(settings.task)
    files = kind.input_files(settings.seen_as(kind.settings))
    found = Provenance(data=task.data_checksum)
    if kind.is_user_code:
        found.samples = sorted({fingerprint(first_batch), *held_checksums(task.task, files)})
        found.machine = ", ".join(map(str, hardware.describe(task.device).values()))
    found.files = {str(path): checksum(path) for path in files}
    if settings.optimizer_file is not None and Path(settings.optimizer_file).is_file():
        found.optimizer_weights = checksum(Path(settings.optimizer_file))
    return found


def companion_checksums(base: Pretrained) -> dict[str, int]:
    with tempfile.TemporaryDirectory(prefix="seedwise-") as folder:
        base.write_companions(Path(folder))
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): checksum(path) for path in files}


def drop_bypassed_batch(began: Provenance, now: Provenance, task: LoadedTask, first_batch: Any) -> None:
    """A folder that has no losses took its first batch without a loader's own loop and `set_epoch`.

    That batch cannot be made again, so it is not checked. The data that the task holds still are.
    """
    if began.losses or not steers_its_batches(task.task.data) or fingerprint(first_batch) in began.samples:
        return
    if len(missing := set(began.samples) - set(now.samples)) == 1:
        began.samples.remove(*missing)


def data_have_changed(began: Provenance, now: Provenance) -> bool:
    return began.data not in (None, now.data) or (_samples_differ(began, now) and began.machine == now.machine)


def _samples_differ(began: Provenance, now: Provenance) -> bool:
    """Edited code may hold more than it did."""
    return not set(began.samples) <= set(now.samples)


def loss_rounding(began: Provenance, now: Provenance) -> float | None:
    """The share by which one loss may differ between the two. None if it may differ by any, and nothing is suspect.

    Other hardware draws other dropout, and can lead a simulation elsewhere.
    """

    def hardware_of(provenance: Provenance) -> list[str]:
        parts = provenance.machine.rsplit(", ", 4)
        return parts[:1] + parts[3:]  # without the cores and the threads

    if began.machine == now.machine:
        return 1e-6
    is_suspect = bool(edited_files(began, now)) or _samples_differ(began, now)
    return 1e-3 if is_suspect or hardware_of(began) == hardware_of(now) else None


def doubts(began: Provenance, now: Provenance) -> Iterator[str]:
    """In words, the changes that may be harmless."""
    for name in edited_files(began, now):
        yield f"{name} has changed since the run last used it"
    if _samples_differ(began, now) and began.machine != now.machine:
        yield "the task's data are not those that the run began with, if only by rounding on other hardware or threads"
    for name, crc in now.companions.items():
        if name != ADAPTER_CONFIG and began.companions.get(name, crc) != crc:  # That one says where the base is.
            yield f"the base model's {name} has changed since the run last used it"


def has_ended(folder: Path, began: Provenance, settings: RunSettings) -> bool:
    """Whether the run in `folder` would take no step under these settings."""
    if not (folder / SUMMARY).is_file():
        return False
    summary = json.loads((folder / SUMMARY).read_bytes())
    has_same_limits = all((began.settings or {}).get(name) == getattr(settings, name) for name in _LIMITS)
    return (has_same_limits and summary["stop_reason"] != "signal") or summary["steps"] >= (settings.steps or math.inf)


def has_had_weights(folder: Path, model: nn.Module) -> bool:
    """Whether the model is the run's first, last or best, but for the rounding of other hardware."""

    def are_its(weights: dict[str, torch.Tensor]) -> bool:
        pairs = ((weights.get(name), own) for name, own in model.named_parameters())
        return all(
            saved is not None and saved.shape == own.shape and torch.allclose(saved.to(own), own, 1e-4, 1e-6)
            for saved, own in pairs
        )

    return any(are_its(tensor_files.load(folder / name)) for name in (START, MODEL, BEST) if (folder / name).is_file())


_SMALL = 2**16  # elements. Larger parameters are not moved, and so need no copy.
_MOVE = 0.05
_REPEATS, _DEVIATIONS = 8, 10  # for a loss that has noise of its own


def measure(task: LoadedTask, batch: Any, start: Path | None) -> list[float]:
    """The loss at the weights in `start`, or else at the model's own, and at a fixed point nearby. Rewards are negated.

    It is empty if the loss cannot be called so. If that is a fault, the trainer will name it.
    """
    model = task.task.model
    try:
        small = [p for p in model.parameters() if p.is_floating_point() and p.numel() <= _SMALL]
        with undone(model, small if start is None else list(model.parameters())):
            if start is not None:
                model.load_state_dict(tensor_files.load(start), strict=False)
            refresh_copies()
            losses = [_loss(task, batch)]
            for parameter in small:
                parameter.add_(_MOVE * torch.arange(parameter.numel()).cos().view(parameter.shape).to(parameter))
            losses.append(_loss(task, batch))
    except Exception:
        return []
    return losses


def have_changed(began: list[float], task: LoadedTask, batch: Any, start: Path | None, rounding: float) -> bool:
    """Whether they differ by more than `rounding`, as a share of their size, and by more than they vary."""
    found = []
    for _ in range(_REPEATS):
        found.append(measure(task, batch, start))
        if not (began and found[-1]) or np.allclose(found[-1], began, rounding, 0):
            return False
    return not np.allclose(np.mean(found, 0), began, rounding, _DEVIATIONS * np.std(found, 0))


def _loss(task: LoadedTask, batch: Any) -> float:
    model, objective = task.task.model, as_objective(task.task.loss)
    with seeded(Key(task.seed, Stream.HELD_OUT), task.device):
        prepared = objective.precompute(model, objective.prepare(copy_of(batch)), Occasion(task.seed, 0))
        loss = torch.as_tensor(objective(model, prepared)).double().mean().nan_to_num(0, 0, 0).item()
    return -loss if task.task.maximize else loss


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
