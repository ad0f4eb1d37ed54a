"""The hop over a norm layer, in a few probes however wide it is."""

from __future__ import annotations

from collections.abc import Collection
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from es.activity.layers import NORMS
from es.activity.local.hop import Carried, Hop
from es.activity.local.team import Team
from es.activity.probes import Probes
from es.activity.tape import Node, Operand
from es.evaluation.precision import widened

_LEAST_MOVE = 1e-2  # A unit that the probe moved by less than this share of its step is not judged by it.
_SMALL_SET = 32


class Norm(Hop):
    """A norm ties a set of units together only by their mean and their spread. In a batch norm the set is a channel.

    One probe moves all units and keeps both of those, so each unit is scored by its own output. One shifts each set,
    and one stretches it: these two are scored by the whole set.
    """

    def __init__(self, node: Node, place: int, probes: Probes) -> None:
        super().__init__(node, place, probes)
        self.shares = {source: 1.0 for source in node.sources if source is node.input}

    @staticmethod
    def suits(node: Node) -> bool:
        return node.layer is not None and node.function in NORMS

    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        (source,) = wanted
        shape, axes = self._sets(source.tensor.shape)
        x = widened(source.value).reshape(shape)
        credit = credit.reshape(shape)

        def mean(values: Tensor) -> Tensor:
            return values.mean(axes, keepdim=True)

        def output(x: Tensor) -> Tensor:
            return self.node.moved(source, x.reshape(source.tensor.shape)).reshape(shape)

        centred = x - mean(x)
        spread = mean(centred.square()).sqrt_()
        stretch = centred.div_(spread).nan_to_num_(0, 0, 0)
        step = torch.where(spread > 0, spread, 1).mul_(self.smooth_step)
        clean = output(x)

        def scores(direction: Tensor) -> Tensor:
            return output(torch.addcmul(x, direction, step)).sub_(clean).mul_(credit)

        def neither_shifting_nor_stretching(values: Tensor) -> Tensor:
            return torch.addcmul(values - mean(values), stretch, mean(values * stretch), value=-1)

        # In a small set, one pattern may be little but a stretch.
        periods = (1, 2) if x.numel() < _SMALL_SET * step.numel() else (1,)
        moves = [neither_shifting_nor_stretching(_chequered(x, axes, period)) for period in periods]
        team.probes += len(moves) + 2
        fits = reduce(torch.add, (scores(move).mul_(move) for move in moves))
        each = fits.div_(reduce(torch.add, map(torch.square, moves)).clamp_(min=_LEAST_MOVE**2))
        found = neither_shifting_nor_stretching(each)
        found.add_(mean(scores(torch.ones_like(step)))).addcmul_(stretch, mean(scores(stretch)))
        yield source, found.div_(step).reshape(source.tensor.shape)

    def _sets(self, shape: torch.Size) -> tuple[list[int], list[int]]:
        """A shape for the input, and the axes of it along which a set lies."""
        function, args = self.node.function, self.node.args
        if function is F.group_norm:
            return [shape[0], args[1], -1], [2]
        if function is F.batch_norm:
            return list(shape), [0, *range(2, len(shape))]
        first = 2 if function is F.instance_norm else len(shape) - len(args[1])
        return list(shape), list(range(first, len(shape)))


def _chequered(like: Tensor, axes: list[int], period: int) -> Tensor:
    """Signs that change after `period` units, along each of the axes."""
    signs = like.new_ones([1] * like.ndim)
    for axis in axes:
        alternating = 1 - 2 * (torch.arange(like.shape[axis], device=like.device) // period % 2)
        signs = signs * alternating.view(-1, *[1] * (like.ndim - 1 - axis))
    return signs
