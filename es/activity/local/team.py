"""Sharing one hop's probes among the workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from es.core.population import spans
from es.core.protocols import Exchange, Share, Work
from es.evaluation.calls import Caller

_TILE = {"cpu": 2**17, "accelerator": 2**27}  # elements at once. A CPU's should stay in its cache.
_LEAST_TILES = 16  # Less work than this is done sooner than sent.
_LEAST_WORK = 32  # elements for a score, likewise
_AUDIT_SLACK = 30.0  # A score is a difference over a short step, so honest workers round it far more than a loss.


def tile_for(tensor: Tensor) -> int:
    return _TILE["cpu" if tensor.is_cpu else "accelerator"]


class Task(NamedTuple):
    """Scores for `rows` rows, which do not depend on one another."""

    scores: Callable[[slice], Tensor]  # of some rows: [rows, size]
    rows: int
    size: int
    held: int  # elements that a row needs at once
    work: int  # elements that it needs in all


class Team:
    """`exchange` is None for a lone worker. The jobs follow from `min_chunks`, so the bits never follow the workers."""

    def __init__(self, caller: Caller, exchange: Exchange | None, compiles: bool = False) -> None:
        self.caller = caller
        self.compiles = compiles
        self.probes = 0  # so far
        self._exchange = exchange

    def scores(self, task: Task, like: Tensor) -> Tensor:
        """[rows, size], of the type, the device and the scale of `like`."""
        tile = tile_for(like)
        is_shared = task.rows * task.work >= _LEAST_TILES * tile and task.work >= _LEAST_WORK * task.size
        size = max(1, tile // task.held)
        if is_shared:
            size = max(1, min(size, task.rows // self.caller.min_chunks))
        jobs = [slice(span.start, span.stop) for span in spans(range(task.rows), size)]

        def run(chosen: range) -> Tensor:
            parts = [task.scores(jobs[job]) for job in chosen]
            return torch.cat(parts).to(like.dtype) if parts else like.new_empty(0)

        if self._exchange is None or not is_shared:
            return run(range(len(jobs)))
        rows = np.array([job.stop - job.start for job in jobs])
        edges = np.append(0, rows.cumsum()) * task.size
        work = Work(
            run=lambda chosen: Share(run(chosen).flatten().cpu().numpy()),
            edges=edges,
            costs=rows.astype(float),
            plan=None,
            typical_losses=np.array([_AUDIT_SLACK * float(like.abs().max())]),
        )
        return torch.tensor(self._exchange(work), device=like.device).view(task.rows, task.size)
