"""Whether `es train` compiles when the user has not said.

The choice changes a run's last bits. So it follows from a rough model of the run's length, and never from a clock or
from the number of workers.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from es.core.batches import tensors_in
from es.evaluation.compile.watch import Watch
from es.run.settings import EsSettings
from es.strategies.base import Strategy

_WORTHWHILE_SECONDS = {"cpu": 300.0, "cuda": 120.0}  # Compiling takes up to about a minute.
_OPERATIONS_PER_SECOND = {"cpu": 5e10, "cuda": 1e14}
_SECONDS_PER_MODULE = 5e-4  # of Python's, in an uncompiled generation
_TOKENS_PER_PROMPT = 64
_PASSES_OF_HOPS = 20  # A step of ActivityES's local estimator takes about as long as so many forward passes.


def compiles_by_default(settings: EsSettings, strategy: Strategy[Any], loss: Any, batch: Any) -> bool:
    """Only a loss of plain code and values, where every change is seen. Of `Completions` only the model is traced."""
    traced = [] if getattr(loss, "repeats_itself", False) else [loss, batch]
    return _pays_to_compile(settings, strategy, loss, batch) and Watch([strategy.space.module, *traced]).is_complete


def _pays_to_compile(settings: EsSettings, strategy: Strategy[Any], loss: Any, batch: Any) -> bool:
    space = strategy.space
    has_hops = settings.estimator == "local"
    if space.module is None or getattr(loss, "runs_outside_torch", False):
        return False
    if strategy.engine != "population" and not has_hops:
        return False
    passes = _PASSES_OF_HOPS if has_hops else settings.population or 0
    kind = "cuda" if space.device.type == "cuda" else "cpu"
    operations = 2 * _weights(space.module) * passes * _rows(batch)
    step_seconds = operations / _OPERATIONS_PER_SECOND[kind] + _SECONDS_PER_MODULE * len(list(space.module.modules()))
    budgets = [settings.seconds, settings.steps and settings.steps * step_seconds]
    return min(budget for budget in budgets if budget is not None) >= _WORTHWHILE_SECONDS[kind]


def _weights(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _rows(batch: Any) -> int:
    """Examples, or tokens."""
    first = next(tensors_in(batch), None)
    if first is None:
        return len(batch) * _TOKENS_PER_PROMPT if isinstance(batch, list) else 1
    if first.dtype in (torch.int32, torch.int64) or first.ndim == 0:
        return first.numel()
    return len(first)
