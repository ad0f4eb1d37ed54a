"""Running probes forward through a matrix, and scoring its responses.

The layer is linear, so a response needs neither the clean input nor the weights of the groups that did not move.
Throughout, `moves` are [rows, groups, width], `weights` [groups, width, outputs], `credit` [rows, outputs], and
scores [rows, groups].
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from es.core.population import spans
from es.core.protocols import Exchange, Share, Work
from es.evaluation.calls import Caller
from es.evaluation.compile.compiler import compile_function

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


_LEAST_ROWS = 8  # that meet a block of weights while it is in the cache
_FEW_OUTPUTS = 32  # Along fewer, a kernel could not use its vectors.
_MOST_FUSED_WIDTH = 8  # For wider groups a product of matrices is quicker.
_FUSED_ROWS = 16  # times as many at once, as a fused kernel stores no responses


def task(moves: Tensor, weights: Tensor, credit: Tensor, team: Team) -> Task:
    groups, width, outputs = weights.shape
    is_compiled = team.compiles and width <= _MOST_FUSED_WIDTH
    score = partial(_compiled_scores, caller=team.caller) if is_compiled else _scores
    size = min(groups, max(1, tile_for(credit) // (_LEAST_ROWS * outputs)))  # of a block of groups
    if width == 1 and outputs < _FEW_OUTPUTS and not is_compiled:
        blocks = weights.permute(2, 1, 0).contiguous().permute(2, 1, 0).split(size)
    else:
        blocks = weights.contiguous().split(size)
    credit = credit.contiguous()

    def scores(rows: slice) -> Tensor:
        if len(blocks) == 1:
            return score(moves[rows], blocks[0], credit[rows])
        own = credit[rows]
        return torch.cat([score(*pair, own) for pair in zip(moves[rows].split(size, 1), blocks, strict=True)], 1)

    held = min(size * outputs, tile_for(credit) // _LEAST_ROWS)
    return Task(scores, len(moves), groups, -(-held // _FUSED_ROWS) if is_compiled else held, work=groups * outputs)


def _scores(moves: Tensor, weights: Tensor, credit: Tensor) -> Tensor:
    if moves.shape[2] > 1:
        responses = torch.bmm(moves.transpose(0, 1), weights).permute(1, 2, 0)
    elif weights.stride(0) == 1:
        responses = moves.mT * weights[:, 0].T
    else:
        responses = (moves * weights[:, 0]).mT
    return torch.bmm(credit.unsqueeze(1), responses).squeeze(1)


def stacked_scores(moves: Tensor, matrices: Tensor, credit: Tensor) -> Tensor:
    """For a stack of products, each with a matrix of its own: [stack, outputs, groups, width]. All gain that axis."""
    stack, rows, groups, width = moves.shape
    outputs = credit.shape[2]
    if width > 1 or outputs > groups:  # The longer axis is the inner one.
        matrices = matrices.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    else:
        matrices = matrices.contiguous()
    credit = credit.contiguous()
    rows_at_once = max(1, tile_for(credit) // (groups * outputs))
    stack_at_once = max(1, rows_at_once // rows)
    found = credit.new_empty(stack, rows, groups)
    for first, row in itertools.product(range(0, stack, stack_at_once), range(0, rows, rows_at_once)):
        part = slice(first, first + stack_at_once), slice(row, row + rows_at_once)
        own = matrices[part[0]]
        if width > 1:
            responses = (moves[part].transpose(1, 2) @ own.permute(0, 2, 3, 1)).permute(0, 2, 3, 1)
        elif outputs > groups:
            responses = (moves[part] * own.permute(0, 3, 2, 1)).mT
        else:
            responses = moves[part].mT * own.permute(0, 3, 1, 2)
        found[part] = (credit[part].unsqueeze(2) @ responses).squeeze(2)
    return found


def _fusable_scores(moves: Tensor, weights: Tensor, credit: Tensor) -> Tensor:
    """The same, in a form that compiles to one loop."""
    terms = [moves[:, :, unit, None] * weights[:, unit] for unit in range(moves.shape[2])]
    return (sum(terms[1:], terms[0]) * credit.unsqueeze(1)).sum(2)


def _compiled_scores(moves: Tensor, weights: Tensor, credit: Tensor, caller: Caller) -> Tensor:
    """Rows are padded to a power of two, so that batches of many sizes need few kernels."""
    rows = len(moves)
    missing = (1 << (rows - 1).bit_length()) - rows
    arguments = F.pad(moves, (0, 0, 0, 0, 0, missing)), weights, F.pad(credit, (0, 0, 0, missing))
    kernel = compile_function(_fusable_scores, arguments, caller)
    return kernel(*arguments)[0][:rows]
