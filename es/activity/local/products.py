"""Hops over dense layers, convolutions and other products of matrices.

A probe gives a group of a row's inputs random signs, and goes forward through the layer. Its score is the dot product
of the layer's response with the output's credit. The group's credit is its signs times that score.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

from torch import Tensor

from es.activity.local import responses
from es.activity.local.hop import Carried, Hop
from es.activity.local.team import Task, Team
from es.activity.local.unitwise import Pointwise
from es.activity.probes import MOST_PROBES, Groups, Probes
from es.activity.tape import Node, Operand, aten
from es.evaluation.precision import widened


class Dense(Hop):
    gate: Pointwise | None = None  # the hop of the call that made the input, if that has no parameters

    def __init__(self, node: Node, place: int, probes: Probes) -> None:
        super().__init__(node, place, probes)
        assert node.layer is not None
        self._layer = node.layer
        outputs, inputs = len(node.layer.matrix), node.layer.fan_in
        # A probe costs as much as the layer has outputs, so one that narrows can have more.
        self._groups = self.groups(inputs, least=MOST_PROBES * probes.number * max(inputs, outputs) // outputs)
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
        if not self.gate.node.outputs[0].tensor.is_set_to(source.tensor):
            return None
        return self.gate.response(*self.gate.shares).sign().abs_()

    def _probe(self, signs: Tensor, credit: Tensor, team: Team) -> Tensor:
        """From [rows, inputs] and [rows, outputs] to the inputs' credit. It runs in the precision of the clean pass."""
        dtype = self.node.outputs[0].tensor.dtype
        grouped = self._groups.split(signs)
        matrix = self._layer.matrix.movedim(1, -1).flatten(1)  # A convolution's channels come last.
        weights = self._groups.split(matrix).permute(1, 2, 0)
        task = responses.task(grouped.to(dtype), weights.to(dtype), credit.to(dtype), team)
        team.probes += self._groups.number
        return Groups.credit(grouped, team.scores(task, credit), signs.shape[1])


class Convolution(Dense):
    """A dense layer on patches. An input's credit is the sum over the patches that it is in."""

    @staticmethod
    def suits(node: Node) -> bool:
        return node.layer is not None and node.layer.windows is not None

    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        (source,) = wanted
        windows = self._layer.windows
        assert windows is not None

        def patches_of(padded: Tensor) -> Tensor:
            """A view: [examples, *places, *kernel, channels]."""
            return windows.patches(padded).movedim(1 + len(windows.kernel), -1)

        totals = _channels_last(windows.padded(credit.new_zeros(source.tensor.shape)))
        patches = patches_of(totals)
        signs = self.signs(patches)
        if (live := self._live(source)) is not None:
            signs.mul_(patches_of(_channels_last(windows.padded(live))))
        rows = credit.movedim(1, -1).reshape(-1, credit.shape[1])
        found = self._probe(signs.reshape(len(rows), -1), rows, team).view(patches.shape)
        for offset in itertools.product(*map(range, windows.kernel)):
            place: Any = (..., *offset, slice(None))
            patches[place].add_(found[place])
        yield source, windows.unpadded(totals)


class Product(Hop):
    """Any other product, as in attention that is written out. To each factor, the other is a dense layer."""

    def __init__(self, node: Node, place: int, probes: Probes) -> None:
        super().__init__(node, place, probes)
        self._groups = self.groups(node.args[0].tensor.shape[-1], least=MOST_PROBES * probes.number)
        self.shares = {source: 1 / self._groups.width for source in node.sources if source.tensor.is_floating_point()}

    @staticmethod
    def suits(node: Node) -> bool:
        return node.function in (aten.mm.default, aten.bmm.default) and node.args[0].tensor.numel() > 0

    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        left, right = (_stacked(widened(operand.value)) for operand in self.node.args)
        for source in wanted:
            if source is self.node.args[0]:
                found = self._probe(self.signs(left), right.mT, _stacked(credit), team)
            else:
                found = self._probe(self.signs(right.mT, 1), left, _stacked(credit).mT, team).mT
            yield source, found.reshape(source.tensor.shape)

    def _probe(self, signs: Tensor, matrices: Tensor, credit: Tensor, team: Team) -> Tensor:
        """From [stack, rows, inputs], [stack, outputs, inputs] and [stack, rows, outputs] to the inputs' credit."""
        moves = self._groups.split(signs)
        matrices = self._groups.split(matrices)

        def scores(part: slice) -> Tensor:
            return responses.stacked_scores(moves[part], matrices[part], credit[part]).flatten(1)

        size = moves.shape[1] * moves.shape[2]
        found = team.scores(Task(scores, len(moves), size, held=size, work=size * credit.shape[2]), credit)
        team.probes += self._groups.number
        return Groups.credit(moves, found, signs.shape[2])


def _stacked(matrices: Tensor) -> Tensor:
    return matrices if matrices.ndim == 3 else matrices.unsqueeze(0)


def _channels_last(images: Tensor) -> Tensor:
    return images.movedim(1, -1).contiguous().movedim(-1, 1)
