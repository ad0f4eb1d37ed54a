"""Racing: score a pair of members on more of the batch only while neither is clearly ahead."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from es.core.batches import row_count, rows_of
from es.core.errors import InputError
from es.core.population import Population, spans
from es.evaluation.calls import Calls
from es.evaluation.engine import PopulationEngine
from es.evaluation.evaluator import Plan

_FIRST_LAP = 16  # examples; each later lap doubles those seen


class RaceEngine(PopulationEngine):
    scores_every_example = False

    def _plan(self, population: Population, batch: Any) -> Plan:
        plan = super()._plan(population, batch)
        plan.chunk_size += plan.chunk_size % 2  # a pair must stay together
        return plan

    def _losses(self, calls: Calls, population: Population, share: range, batch: Any) -> torch.Tensor:
        def score(field: Population, rows: Any) -> torch.Tensor:
            return self._evaluator.losses(calls, field, range(len(field)), rows, self._caller.values)

        assert self.chunk_size is not None
        return torch.cat([race(population, chunk, batch, score) for chunk in spans(share, self.chunk_size)])


class _Field(Population):
    """The members of a chunk that are still running. They are made once, for all laps."""

    def __init__(self, population: Population, rows: Sequence[torch.Tensor]) -> None:
        super().__init__(population.space, len(rows[0]), population.seed, population.generation)
        self.rows = rows

    def _unrounded(self, parameter: int, span: range) -> torch.Tensor:
        return self.rows[parameter][span.start : span.stop].clone()


def race(
    population: Population, span: range, batch: Any, score: Callable[[Population, Any], torch.Tensor]
) -> torch.Tensor:
    """Each member's mean loss on the examples that its pair needed: [len(span)], on the host.

    `score(members, batch)` gives [members, values]. The test is a paired t-test on the examples so far, made after
    each lap with no correction for the repeats, so `confidence` holds for each look and not for the whole race.
    """
    from scipy.special import stdtrit

    assert population.race is not None
    count = row_count(batch)
    if count is None:
        raise InputError("racing needs a batch of tensors with a row for each example: pass one, or confidence=None")
    edges = [
        0,
        *itertools.takewhile(lambda edge: edge < count, (_FIRST_LAP << lap for lap in itertools.count())),
        count,
    ]
    field = _Field(population, [population.members(i, span) for i in range(len(population.space.tensors))])
    running, seen = np.arange(len(span)), np.empty((len(span), 0))
    means = np.empty(len(span))
    for start, stop in itertools.pairwise(edges):
        values = score(field, rows_of(batch, slice(start, stop), count)).cpu().double().numpy()
        if values.shape[1] % (stop - start):
            raise InputError(
                "racing needs a loss that gives one value an example: return those, or set confidence=None"
            )
        with np.errstate(invalid="ignore", over="ignore"):  # a failed member loses at once
            seen = np.concatenate([seen, values.reshape(len(values), stop - start, -1).mean(2)], axis=1)
            means[running] = seen.mean(1)
            if stop == count:
                break
            gaps = seen[0::2] - seen[1::2]
            bar = stdtrit(stop - 1, population.race.confidence) * gaps.std(1, ddof=1) / np.sqrt(stop)
            close = np.repeat(np.abs(gaps.mean(1)) <= bar, 2)
        if not close.any():
            break
        running, seen = running[close], seen[close]
        field = _Field(population, [rows[torch.from_numpy(close)] for rows in field.rows])
    return torch.from_numpy(means).to(population.space.loss_dtype)
