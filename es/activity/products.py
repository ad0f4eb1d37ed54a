"""Hops over dense layers, convolutions and other products of matrices.

A probe gives a group of a row's inputs random signs, and goes forward through the layer. Its score is the dot product
of the layer's response with the output's credit. The group's credit is its signs times that score.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from es.activity import scores as responses
from es.activity.probes import MOST_PROBES, Groups, Probes
from es.activity.rules import Carried, Credits, Hop, Plain, Pointwise, Total
from es.activity.scores import Task, Team, stacked_scores
from es.activity.tape import Node, Operand, Tape, aten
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


class _Call(NamedTuple):
    """The arguments of torch's function. Probes leave the dropout out."""

    query: Operand
    key: Operand
    value: Operand
    attn_mask: Operand | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


class Attention(Hop):
    def __init__(self, node: Node, place: int, probes: Probes) -> None:
        super().__init__(node, place, probes)
        self._call = call = _Call(*node.args, **node.kwargs)
        tokens, channels = call.key.tensor.shape[-2:]
        self._scale = channels**-0.5 if call.scale is None else call.scale
        self._tokens = self.groups(tokens, least=MOST_PROBES * probes.number)
        self._channels = self.groups(channels, least=MOST_PROBES * probes.number)
        share = 1 / (self._tokens.width * self._channels.width)
        self.shares = {source: share for source in node.sources if source in call[:3]}

    @staticmethod
    def suits(node: Node) -> bool:
        return node.function is F.scaled_dot_product_attention

    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        call, batch = self._call, credit.shape[:-2]
        query, key, value = (self._by_head(operand, batch) for operand in call[:3])
        credit = credit.reshape(len(query), *credit.shape[-2:])
        # Values are mixed along their tokens, so theirs are the units that are grouped.
        probed = [(query, self._channels), (key, self._channels), (value.mT, self._tokens)]
        moves = [groups.split(self.signs(like, number)) for number, (like, groups) in enumerate(probed)]

        def scores(heads: slice) -> Tensor:
            mask = self._mask(heads, batch, query)
            logits = torch.baddbmm(mask, query[heads], key[heads].mT, alpha=self._scale)
            pattern, logits_credit = self._up_to_the_logits(logits, value[heads], credit[heads], heads.start, team)
            found = (
                stacked_scores(moves[0][heads], self._channels.split(key[heads]), logits_credit),
                stacked_scores(moves[1][heads], self._channels.split(query[heads]), logits_credit.mT),
                stacked_scores(moves[2][heads], self._tokens.split(pattern), credit[heads].mT),
            )
            return torch.cat([part.flatten(1) for part in found], 1)

        sizes = [move.shape[1] * move.shape[2] for move in moves]
        held = query.shape[1] * key.shape[1]
        work = held * 2 * (self._channels.number + value.shape[2] // self._tokens.width + 1)
        found = team.scores(Task(scores, len(query), sum(sizes), held, work), credit)
        team.probes += 2 * (self._channels.number + self._tokens.number)
        for operand, (like, _), move, part in zip(call[:3], probed, moves, found.split(sizes, 1), strict=True):
            if operand in wanted:
                each = Groups.credit(move, part, like.shape[2])
                yield operand, self._as_given(each.mT if operand is call.value else each, operand, batch)

    def _up_to_the_logits(
        self, logits: Tensor, value: Tensor, credit: Tensor, first_head: int, team: Team
    ) -> tuple[Tensor, Tensor]:
        """For some heads: the softmax of their logits, and the credit of the unscaled products of queries and keys."""
        with Tape([logits]) as tape:
            pattern = logits.softmax(2)
        moves = self._tokens.split(self.signs(pattern, 3, round=first_head))
        scores = stacked_scores(moves, self._tokens.split(value.mT), credit)
        credits = Credits()
        credits.add(Operand(pattern), Groups.credit(moves, scores, pattern.shape[2]), self._scale)
        uncounted = Team(team.caller, None)
        for node in reversed([node for node in tape.nodes if not node.is_view]):
            hop = next(kind for kind in (Plain, Total, Pointwise) if kind.suits(node))(node, 0, self.probes)
            for source, carried in hop.carry(credits.take(node), hop.shares, uncounted):
                credits.add(source, carried)
        return pattern.nan_to_num_(0), credits.of(Operand(logits)).nan_to_num_(0)  # A query may see no key at all.

    def _repeats(self, operand: Operand, batch: torch.Size) -> int:
        """How many heads of queries share each of the operand's."""
        return batch[-1] // operand.tensor.shape[-3] if self._call.enable_gqa else 1

    def _by_head(self, operand: Operand, batch: torch.Size) -> Tensor:
        """[all examples' heads, tokens, channels]."""
        x = widened(operand.value)
        if (repeats := self._repeats(operand, batch)) > 1:
            x = x.repeat_interleave(repeats, -3)
        return x.expand(*batch, -1, -1).reshape(-1, *x.shape[-2:])

    def _as_given(self, credit: Tensor, operand: Operand, batch: torch.Size) -> Tensor:
        credit = credit.reshape(*batch, *credit.shape[1:])
        if (repeats := self._repeats(operand, batch)) > 1:
            credit = credit.unflatten(-3, (-1, repeats)).sum(-3)
        return credit.sum_to_size(operand.tensor.shape)

    def _mask(self, heads: slice, batch: torch.Size, like: Tensor) -> Tensor:
        """What these heads add to their logits."""
        call = self._call
        shape = call.query.tensor.shape[-2], call.key.tensor.shape[-2]
        added = like.new_full(shape, -math.inf).triu_(1) if call.is_causal else like.new_zeros(shape)
        if call.attn_mask is None:
            return added
        places = torch.unravel_index(torch.arange(heads.start, heads.stop, device=like.device), batch or (1,))
        given = call.attn_mask.value.expand(*batch or (1,), *shape)[places]
        return added.where(given, -math.inf) if given.dtype == torch.bool else added + given
