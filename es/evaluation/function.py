"""A function of a vector. It needs none of the isolation that a module's members do, and is too quick to pay for it."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from es.core.objectives import PointFunction
from es.core.population import Population, as_losses, spans
from es.evaluation.calls import Backend, Caller, Calls, Reduce

_CALLS_TO_SHARE = 8  # of a batched function, in a generation
_HELD_ELEMENTS = 2**20


class FunctionBackend(Backend):
    def __init__(self, caller: Caller) -> None:
        super().__init__(caller)
        assert isinstance(caller.objective, PointFunction)
        self._function = caller.objective

    @classmethod
    def suits(cls, caller: Caller) -> bool:
        return isinstance(caller.objective, PointFunction)

    def plan(self, population: Population, batch: Any, wanted: int | None) -> int:
        return wanted or (math.ceil(len(population) / _CALLS_TO_SHARE) if self._function.batched else 1)

    def isolated(self, population: Population) -> AbstractContextManager[Calls]:
        return nullcontext(Calls(self.caller, reset=lambda: None, rewind=lambda: None))

    def losses(self, calls: Calls, population: Population, span: range, batch: Any, reduce: Reduce) -> torch.Tensor:
        space = population.space
        rows = self.caller.chunk_size if self._function.batched else max(1, _HELD_ELEMENTS // space.size)
        losses = np.full(len(span), np.nan)
        for part in spans(range(span.start, min(span.stop, self._function.allowed)), rows):
            values = self._function(space.export(population.members(0, part)))
            losses[part.start - span.start : part.stop - span.start] = as_losses(values, len(part))
        return torch.from_numpy(losses)
