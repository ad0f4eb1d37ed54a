"""Knowing a user's loss and model again, by what they give on the run's first batch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from es.core import tensor_files
from es.core.batches import copy_of
from es.core.generators import seeded
from es.core.noise.philox import Key, Stream
from es.core.objectives import as_objective
from es.core.protocols import Occasion
from es.core.space.unperturbed import refresh_copies
from es.data.task import LoadedTask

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
