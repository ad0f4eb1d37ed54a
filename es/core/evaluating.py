"""Running a model for a measurement, not for training."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from es.core.generators import seeded
from es.core.noise.philox import Key
from es.core.space.unperturbed import refresh_copies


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
