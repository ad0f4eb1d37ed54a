"""Hops over dense layers and convolutions.

A probe gives a group of a row's inputs random signs, and goes forward through the layer. Its score is the dot product
of the layer's response with the output's credit. The group's credit is its signs times that score.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection

import torch
from torch import Tensor

from es.activity.local.hop import Carried, Groups, Hop
from es.activity.local.team import Task, Team
from es.activity.local.unitwise import Pointwise
from es.activity.probes import MOST_PROBES, Probes
from es.activity.tape import Node, Operand


class Dense(Hop):
    gate: Pointwise | None = None  # the hop of the call that made the input

    def __init__(self, node: Node, place: int, probes: Probes) -> None:
        super().__init__(node, place, probes)
        assert node.layer is not None
        self._layer = node.layer
        self._matrix = node.layer.matrix.flatten(1)
        outputs, inputs = self._matrix.shape
        # A probe costs as much as the layer has outputs, so one that narrows can have more.
        self._groups = Groups.of(inputs, MOST_PROBES * probes.number * max(inputs, outputs) // outputs)
        self.shares = {source: 1 / self._groups.width for source in node.sources if source is node.input}

    @staticmethod
    def suits(node: Node) -> bool:
        return node.layer is not None and node.layer.dense and node.layer.matrix.numel() > 0

    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        (source,) = wanted
        signs = self.signs(credit.new_empty(()).expand(source.tensor.shape))
        if (live := self._live(source)) is not None:
            signs.mul_(live)
        found = self._probe(signs.reshape(-1, signs.shape[-1]), credit.reshape(-1, credit.shape[-1]), team)
        yield source, found.reshape(source.tensor.shape)

    def _live(self, source: Operand) -> Tensor | None:
        """0 for the inputs that the call before does not pass on, as behind a ReLU. They would only add noise."""
        if self.gate is None or self._groups.width == 1 or len(self.gate.shares) != 1:
            return None
        made = self.gate.node.outputs[0].tensor
        if (made.shape, made.stride()) != (source.tensor.shape, source.tensor.stride()):
            return None
        return self.gate.response(*self.gate.shares).sign().abs_()

    def _probe(self, signs: Tensor, credit: Tensor, team: Team) -> Tensor:
        """From [rows, inputs] and [rows, outputs] to the inputs' credit. It runs in the precision of the clean pass."""
        dtype = self.node.outputs[0].tensor.dtype
        grouped = self._groups.split(signs)
        moves = grouped.to(dtype)
        weights = self._groups.split(self._matrix).permute(1, 2, 0).to(dtype).contiguous()
        rounded = credit.to(dtype).contiguous()

        def scores(rows: slice) -> Tensor:
            return scores_of(moves[rows], weights, rounded[rows])

        count, work = self._groups.number, self._groups.number * credit.shape[1]
        found = team.scores(Task(scores, len(signs), count, held=work, work=work), credit)
        team.probes += count
        return grouped.mul_(found.unsqueeze(2)).flatten(1)[:, : signs.shape[1]]


def scores_of(moves: Tensor, weights: Tensor, credit: Tensor) -> Tensor:
    """[rows, groups] from `moves` [rows, groups, width], `weights` [groups, width, outputs] and [rows, outputs].

    The layer is linear, so its response needs neither the clean input nor the weights of the other groups.
    """
    if moves.shape[2] == 1:
        responses = moves * weights.squeeze(1)
    else:
        responses = torch.bmm(moves.transpose(0, 1), weights).transpose(0, 1)
    return torch.bmm(credit.unsqueeze(1), responses.mT).squeeze(1)


class Convolution(Dense):
    """A dense layer on patches. An input's credit is the sum over the patches that it is in."""

    @staticmethod
    def suits(node: Node) -> bool:
        return node.layer is not None and node.layer.windows is not None

    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        (source,) = wanted
        windows = self._layer.windows
        assert windows is not None
        totals = windows.padded(torch.zeros_like(source.tensor, dtype=credit.dtype))
        patches = windows.patches(totals)  # a view: [examples, *places, channels, *kernel]
        signs = self.signs(patches)
        if (live := self._live(source)) is not None:
            signs.mul_(windows.patches(windows.padded(live)))
        rows = credit.movedim(1, -1).reshape(-1, credit.shape[1])
        found = self._probe(signs.reshape(len(rows), -1), rows, team).view(patches.shape)
        for offset in itertools.product(*map(range, windows.kernel)):
            patches[(..., *offset)] += found[(..., *offset)]
        yield source, windows.unpadded(totals)
