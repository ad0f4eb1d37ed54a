"""The hop over scaled dot-product attention: two products and a softmax, probed in turn for a few heads at a time.

So no layer's attention to all its tokens is kept, and workers send only the scores of queries, keys and values.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from es.activity.local.credits import Credits
from es.activity.local.hop import Carried, Hop
from es.activity.local.responses import stacked_scores
from es.activity.local.team import Task, Team
from es.activity.local.unitwise import Plain, Pointwise, Total
from es.activity.probes import MOST_PROBES, Groups, Probes
from es.activity.tape import Node, Operand, Tape
from es.evaluation.precision import widened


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
