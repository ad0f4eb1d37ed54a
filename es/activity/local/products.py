"""Hops over dense layers and convolutions.

A probe gives a group of a row's inputs random signs, and goes forward through the layer. Its score is the dot product
of the layer's response with the output's credit. The group's credit is its signs times that score.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from es.activity.local.hop import Carried, Groups, Hop
from es.activity.local.team import Task, Team
from es.activity.local.unitwise import Pointwise
from es.activity.probes import MOST_PROBES, Probes
from es.activity.tape import Node, Operand
from es.evaluation.backends.graph.compiler import compile_function
from es.evaluation.calls import Caller

_MOST_FUSED_WIDTH = 8  # For wider groups a product of matrices is quicker.
_FUSED_TILES = 16  # A fused kernel stores no responses, so it takes more rows at once.


class Dense(Hop):
    gate: Pointwise | None = None  # the hop of the call that made the input

    def __init__(self, node: Node, place: int, probes: Probes) -> None:
        super().__init__(node, place, probes)
        assert node.layer is not None
        self._layer = node.layer
        self._matrix = node.layer.matrix.movedim(1, -1).flatten(1)  # A convolution's channels come last.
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
        weights = self._groups.split(self._matrix).to(dtype)
        is_compiled = team.caller.options.compile and self._groups.width <= _MOST_FUSED_WIDTH
        if is_compiled or self._groups.width > 1:  # The kernels then run along the outputs.
            weights = weights.permute(1, 2, 0).contiguous().permute(2, 0, 1)
        rounded = credit.to(dtype).contiguous()

        count, work = self._groups.number, self._groups.number * credit.shape[1]

        def scores(rows: slice) -> Tensor:
            if is_compiled:
                return _compiled_scores(moves[rows], weights, rounded[rows], team.caller)
            return _scores(moves[rows], weights, rounded[rows])

        held = max(work // _FUSED_TILES, 1) if is_compiled else work
        found = team.scores(Task(scores, len(signs), count, held, work), credit)
        team.probes += count
        return grouped.mul_(found.unsqueeze(2)).flatten(1)[:, : signs.shape[1]]


def _scores(moves: Tensor, weights: Tensor, credit: Tensor) -> Tensor:
    """[rows, groups] from `moves` [rows, groups, width], `weights` [outputs, groups, width] and [rows, outputs].

    The layer is linear, so its response needs neither the clean input nor the weights of the other groups.
    """
    if moves.shape[2] == 1:
        responses = moves.mT * weights.squeeze(2)
    else:
        responses = torch.bmm(moves.transpose(0, 1), weights.permute(1, 2, 0)).permute(1, 2, 0)
    return torch.bmm(credit.unsqueeze(1), responses).squeeze(1)


def _fusable_scores(moves: Tensor, weights: Tensor, credit: Tensor) -> Tensor:
    """The same from `weights` [groups, width, outputs], in a form that compiles to one loop."""
    terms = [moves[:, :, unit, None] * weights[:, unit] for unit in range(moves.shape[2])]
    return (sum(terms[1:], terms[0]) * credit.unsqueeze(1)).sum(2)


def _compiled_scores(moves: Tensor, weights: Tensor, credit: Tensor, caller: Caller) -> Tensor:
    """Rows are padded to a power of two, so that batches of many sizes need few kernels."""
    rows = len(moves)
    missing = (1 << (rows - 1).bit_length()) - rows
    arguments = F.pad(moves, (0, 0, 0, 0, 0, missing)), weights.permute(1, 2, 0), F.pad(credit, (0, 0, 0, missing))
    kernel = compile_function(_fusable_scores, arguments, caller)
    return _scores(moves, weights, credit) if kernel is None else kernel(*arguments)[0][:rows]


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
            patches[..., *offset, :].add_(found[..., *offset, :])
        yield source, windows.unpadded(totals)


def _channels_last(images: Tensor) -> Tensor:
    return images.movedim(1, -1).contiguous().movedim(-1, 1)
