"""Running local probes forward through a matrix, scoring its responses, and sharing that work among the workers.

A probe's *score* is the dot product of the matrix's response with the gradient of its output. A response needs neither
the clean input nor the weights of the groups that did not move. Throughout, `moves` are [rows, groups, width],
`weights` [groups, width, outputs], `gradient` [rows, outputs], and scores [rows, groups].
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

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
_LEAST_ROWS = 8  # that meet a block of weights while it is in the cache
_MOST_FUSED_WIDTH = 8  # For wider groups a product of matrices is quicker.
_FUSED_ROWS = 16  # times as many at once, as a fused kernel stores no responses


class Scorer:
    """`exchange` is None for a lone worker. The jobs follow from `min_chunks`, so the bits never follow the workers."""

    def __init__(self, caller: Caller, exchange: Exchange | None, compiles: bool) -> None:
        self.probes = 0  # that the rules have made so far
        self._caller = caller
        self._exchange = exchange
        self._compiles = compiles

    def shared(self, scores: Callable[[slice], Tensor], like: Tensor, size: int, held: int, work: int) -> Tensor:
        """`size` scores for each row of the gradient `like`, given a function for some rows: [rows, size].

        A row needs `held` elements at once, and `work` in all. Every worker must call.
        """
        rows, tile = len(like), _tile_for(like)
        is_shared = rows * work >= _LEAST_TILES * tile and work >= _LEAST_WORK * size
        at_once = min(tile // held, rows // self._caller.min_chunks) if is_shared else tile // held
        jobs = [slice(span.start, span.stop) for span in spans(range(rows), max(1, at_once))]

        def run(chosen: range) -> Tensor:
            parts = [scores(jobs[job]) for job in chosen]
            return torch.cat(parts).to(like.dtype) if parts else like.new_empty(0)

        if self._exchange is None or not is_shared:
            return run(range(len(jobs)))
        edges = np.array([0, *(job.stop for job in jobs)]) * size
        task = Work(
            run=lambda chosen: Share(run(chosen).flatten().cpu().numpy()),
            edges=edges,
            costs=np.diff(edges).astype(float),
            plan=None,
            typical_losses=np.array([_AUDIT_SLACK * float(like.abs().max())]),
        )
        return torch.tensor(self._exchange(task), device=like.device).view(rows, size)

    def dense(self, moves: Tensor, weights: Tensor, gradient: Tensor) -> Tensor:
        """The scores of a dense layer's probes, computed in the type of `moves`. Every worker must call."""
        groups, width, outputs = weights.shape
        is_compiled = self._compiles and width <= _MOST_FUSED_WIDTH
        score = self._compiled_scores if is_compiled else _scores
        tile = _tile_for(gradient) // _LEAST_ROWS
        size = min(groups, max(1, tile // outputs))  # of a block of groups
        blocks = weights.to(moves.dtype).contiguous().split(size)
        rounded = gradient.to(moves.dtype).contiguous()

        def scores(rows: slice) -> Tensor:
            if len(blocks) == 1:
                return score(moves[rows], blocks[0], rounded[rows])
            own = rounded[rows]
            return torch.cat([score(*pair, own) for pair in zip(moves[rows].split(size, 1), blocks, strict=True)], 1)

        held = min(size * outputs, tile)
        return self.shared(scores, gradient, groups, -(-held // _FUSED_ROWS) if is_compiled else held, groups * outputs)

    def _compiled_scores(self, moves: Tensor, weights: Tensor, gradient: Tensor) -> Tensor:
        """Rows are padded to a power of two, so that batches of many sizes need few kernels."""
        rows = len(moves)
        missing = (1 << (rows - 1).bit_length()) - rows
        arguments = F.pad(moves, (0, 0, 0, 0, 0, missing)), weights, F.pad(gradient, (0, 0, 0, missing))
        return compile_function(_fusable_scores, arguments, self._caller)(*arguments)[0][:rows]


def stacked_scores(moves: Tensor, matrices: Tensor, gradient: Tensor) -> Tensor:
    """For a stack of products, each with a matrix of its own: [stack, outputs, groups, width]. All gain that axis."""
    stack, rows, groups, width = moves.shape
    weights, gradient = matrices.movedim(1, -1).contiguous(), gradient.contiguous()
    rows_at_once = max(1, _tile_for(gradient) // (groups * gradient.shape[2]))
    stack_at_once = max(1, rows_at_once // rows)
    found = gradient.new_empty(stack, rows, groups)
    for first, row in itertools.product(range(0, stack, stack_at_once), range(0, rows, rows_at_once)):
        part = slice(first, first + stack_at_once), slice(row, row + rows_at_once)
        own = weights[part[0]]
        if width > 1:
            responses = (moves[part].transpose(1, 2) @ own).transpose(1, 2)
        else:
            responses = moves[part] * own.transpose(1, 2)
        found[part] = (gradient[part].unsqueeze(2) @ responses.mT).squeeze(2)
    return found


def _scores(moves: Tensor, weights: Tensor, gradient: Tensor) -> Tensor:
    if moves.shape[2] > 1:
        responses = torch.bmm(moves.transpose(0, 1), weights).permute(1, 2, 0)
    else:
        responses = (moves * weights[:, 0]).mT
    return torch.bmm(gradient.unsqueeze(1), responses).squeeze(1)


def _fusable_scores(moves: Tensor, weights: Tensor, gradient: Tensor) -> Tensor:
    """The same, in a form that compiles to one loop."""
    terms = [moves[:, :, unit, None] * weights[:, unit] for unit in range(moves.shape[2])]
    return (sum(terms[1:], terms[0]) * gradient.unsqueeze(1)).sum(2)


def _tile_for(tensor: Tensor) -> int:
    return _TILE["cpu" if tensor.is_cpu else "accelerator"]
