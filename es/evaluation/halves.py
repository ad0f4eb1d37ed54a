"""Members' losses on two halves of a batch, from which the signal is measured. The halves take examples in turn."""

from __future__ import annotations

import dataclasses
import math
import warnings
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from es.core.batches import row_count, rows_of
from es.core.noise.signs import upload
from es.core.population import Population, spans
from es.evaluation.calls import Caller, outcome
from es.evaluation.dispatcher import Dispatcher, Plan

MEMBERS = 64  # whose halves travel, whatever the population
# A loss that is one number needs a call for each half, which doubles a member's cost. So that is seldom done.
_CALLED_EVERY, _CALLED_MEMBERS = 64, 256


@lru_cache(8)
def first_half(values: int, examples: int) -> np.ndarray:
    """Weights [values] that give the first half's mean. The second's is twice the whole mean, less that.

    If the halves differ in size, they are blended a little, so that noise alone still leaves them uncorrelated.
    """
    is_first = np.arange(values) * min(examples or values, values) // values % 2 == 0
    share = np.count_nonzero(is_first) / values
    return (1 + math.sqrt(share * (1 - share)) * np.where(is_first, 1 / share, -1 / (1 - share))) / values


class Halves:
    """In one generation, each of the first `members` has `width` more numbers in its row.

    They are its loss on the first half, and if calls are due, the mean of its losses on both. Where a loss has no
    halves, the first is the whole loss.
    """

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        uncompiled = dataclasses.replace(caller.options, compile=False)  # A compiled pass has one size of batch.
        self._dispatcher = Dispatcher(Caller(caller.space, caller.objective, uncompiled, lambda _: None))
        self._weights: tuple[object, Tensor] = None, torch.empty(0)

    def size(self, population: Population, batch: Any) -> tuple[int, int, int]:
        """`members`, `width`, and the examples, which are 0 if the batch does not say."""
        if (examples := self._caller.objective.count_examples(batch) or row_count(batch) or 0) == 1:
            return 0, 0, 1
        is_due = population.generation % _CALLED_EVERY == 0 and (row_count(batch) or 0) > 1
        return min(len(population), _CALLED_MEMBERS if is_due else MEMBERS), 1 + is_due, examples

    def reduce(self, examples: int, values: Tensor) -> Tensor:
        """From [..., values], to their mean and the first half's. For one value, to that alone."""
        if (count := values.shape[-1]) == 1:
            return values.clone()
        if self._weights[0] != (form := (count, examples, values.device)):
            self._weights = form, upload(first_half(count, examples), values.device).to(values.dtype)
        return torch.stack([values.mean(-1), (values * self._weights[1]).sum(-1)], -1)

    def of(
        self, reduced: np.ndarray, width: int, population: Population, span: range, batch: Any, plan: Plan
    ) -> np.ndarray:
        """[len(span), width], given what `reduce` made of these members' losses."""
        if reduced.shape[1] == 2:
            return reduced[:, ::-1][:, :width]
        if width == 1:
            return reduced
        self._dispatcher.plan = plan
        chunks = list(spans(span, plan.chunk_size))
        first, second = (torch.cat([self._called(population, one, batch, half) for one in chunks]) for half in (0, 1))
        return torch.column_stack([first, (first + second) / 2]).numpy()

    def _called(self, population: Population, chunk: range, batch: Any, half: int) -> Tensor:
        """A loss may well fail on half a batch. The halves get different random numbers."""
        caller, key = (
            self._dispatcher.caller,
            SimpleNamespace(seed=population.seed, generation=population.generation + half),
        )

        def attempt() -> Tensor:
            part = rows_of(batch, slice(half, None, 2), row_count(batch) or 0)
            with warnings.catch_warnings(action="ignore"), caller.isolated(key) as calls:
                return self._dispatcher.losses(calls, population, chunk, part, caller.mean)

        found = outcome(attempt)
        return found if isinstance(found, Tensor) else torch.full([len(chunk)], math.nan, dtype=caller.space.loss_dtype)
