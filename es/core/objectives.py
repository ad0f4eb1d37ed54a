"""Calling a loss or a model outside a population: plain functions as objectives, and eval mode for a measurement."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from es.core.errors import InputError
from es.core.noise.philox import Key
from es.core.protocols import Loss, Objective
from es.core.scopes import seeded
from es.core.space.unperturbed import refresh_copies


class Function(Objective):
    """`loss(model, batch)`."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss

    def __call__(self, model: Any, batch: Any) -> Any:
        return self._loss(model, batch)


def as_objective(loss: Loss) -> Objective:
    if isinstance(loss, Objective):
        return loss
    if not callable(loss):
        raise InputError(f"loss must be a function of (model, batch), not {type(loss).__name__}")
    return Function(loss)


@contextmanager
def evaluating(model: nn.Module, key: Key, device: torch.device | None = None) -> Iterator[None]:
    """Eval mode, no autograd and seeded generators, all for this stretch only."""
    modes = [(part, part.training) for part in model.modules()]
    try:
        with torch.no_grad(), seeded(key, device):
            model.eval()
            refresh_copies()
            yield
    finally:
        for part, training in modes:
            part.training = training
