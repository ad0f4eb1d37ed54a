"""The hop over scaled dot-product attention. All heads are probed at once, and each is scored at its own output."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from es.activity.local.hop import Carried, Hop
from es.activity.local.team import Task, Team
from es.activity.probes import Probes
from es.activity.tape import Node, Operand
from es.evaluation.arithmetic import widened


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


class _Heads:
    """Some heads' attention, written out so that a probe repeats only what it changes. All are [heads, tokens, ...]."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, credit: Tensor) -> None:
        self.query = query
        self.key = key
        self._value = value
        self._credit = credit
        self._logits = torch.baddbmm(mask, query, key.mT)
        self._pattern = self._logits.softmax(2).nan_to_num_(0)  # A query may see no key at all.
        self._clean = (self._pattern @ value).mul_(credit).sum(2, keepdim=True)

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[heads, queries, groups]. For each group, the logits gain the products of [heads, tokens, groups, n]."""
        pairs = zip(queries.permute(2, 0, 1, 3).contiguous(), keys.permute(2, 0, 3, 1).contiguous(), strict=True)
        found = torch.stack([_scores(self._logits, *pair, self._value, self._credit) for pair in pairs], 2)
        return found.sub_(self._clean).nan_to_num_(0)

    def patterns(self, stride: int) -> Tensor:
        """The attention to each set of tokens that are `stride` apart: [heads, stride, queries, tokens of a set]."""
        return _in_sets(self._pattern.mT, stride).mT.contiguous()

    def value_scores(self, patterns: Tensor, moves: Tensor) -> Tensor:
        """Channels of values do not mix, so each is scored apart: [heads, sets, queries, channels]."""
        return (patterns @ moves).mul_(self._credit.unsqueeze(1))


def _scores(logits: Tensor, queries: Tensor, keys: Tensor, value: Tensor, credit: Tensor) -> Tensor:
    moved = torch.addcmul(logits, queries, keys) if keys.shape[1] == 1 else torch.baddbmm(logits, queries, keys)
    return torch.bmm(moved.softmax(2), value).mul_(credit).sum(2)


def _in_sets(values: Tensor, stride: int) -> Tensor:
    """[heads, tokens, n] as [heads, stride, tokens of a set, n], with zeros for any tokens that are missing."""
    if missing := -values.shape[1] % stride:
        values = F.pad(values, (0, 0, 0, missing))
    return values.unflatten(1, (-1, stride)).transpose(1, 2)


def _blamed(scores: Tensor, patterns: Tensor, tokens: int) -> Tensor:
    """From each set's scores [heads, sets, queries, n] to those of its tokens: [heads, tokens, n].

    A query's score is divided among the tokens that moved as its attention is. That is exact if it sees only one.
    """
    parts = (patterns / patterns.sum(3, keepdim=True)).nan_to_num_(0)
    found = parts.mT @ scores
    return found.transpose(1, 2).flatten(1, 2)[:, :tokens]


class Attention(Hop):
    """A query is scored by its own token's output. Keys and values are scored by the tokens that attend to them.

    A probe of queries moves a group of channels. One of values moves every n-th token, and one of keys some of both.
    """

    def __init__(self, node: Node, place: int, probes: Probes) -> None:
        super().__init__(node, place, probes)
        self._call = call = _Call(*node.args, **node.kwargs)
        tokens, channels = call.key.tensor.shape[-2:]
        self._groups = self.groups(channels, least=probes.number)
        self._key_stride = min(tokens, max(1, probes.number // channels))
        self._value_stride = min(tokens, probes.number)
        self.shares = {source: 1 / self._groups.width for source in node.sources if source in call[:3]}

    @staticmethod
    def suits(node: Node) -> bool:
        return node.function is F.scaled_dot_product_attention

    def carry(self, credit: Tensor, wanted: Collection[Operand], team: Team) -> Carried:
        call, groups, batch = self._call, self._groups, credit.shape[:-2]
        scale = call.query.tensor.shape[-1] ** -0.5 if call.scale is None else call.scale
        query, key, value = (self._by_head(operand, batch) for operand in call[:3])
        query = query * scale
        credit = credit.reshape(len(query), *credit.shape[-2:])
        signs = [self.signs(like, number) for number, like in enumerate((query, key, value))]
        query_moves = groups.split(signs[0] * (self.smooth_step * scale))
        key_moves = groups.split(signs[1] * self.smooth_step)
        shapes = [(query.shape[1], groups.number), (key.shape[1], groups.number), value.shape[1:]]

        def scores(rows: slice) -> Tensor:
            heads = _Heads(query[rows], key[rows], value[rows], self._mask(rows, batch, query), credit[rows])
            found = (
                heads.scores(query_moves[rows], groups.split(heads.key)) / self.smooth_step,
                self._of_keys(heads, key_moves[rows]) / self.smooth_step,
                self._of_values(heads, signs[2][rows]),
            )
            return torch.cat([part.flatten(1) for part in found], 1)

        sizes = [math.prod(shape) for shape in shapes]
        held = query.shape[1] * key.shape[1]
        passes = groups.number * (1 + self._key_stride)
        found = team.scores(Task(scores, len(query), sum(sizes), held, work=3 * passes * held), credit)
        team.probes += passes + self._value_stride
        for operand, direction, part, shape in zip(call[:3], signs, found.split(sizes, 1), shapes, strict=True):
            if operand in wanted:
                each = part.reshape(-1, *shape)
                if operand is not call.value:
                    each = each.repeat_interleave(groups.width, 2)[..., : direction.shape[2]]
                yield operand, self._as_given(direction * each, operand, batch)

    def _of_keys(self, heads: _Heads, moves: Tensor) -> Tensor:
        queries, stride = self._groups.split(heads.query), self._key_stride
        sets = torch.arange(moves.shape[1], device=moves.device)[:, None, None] % stride
        scores = [heads.scores(queries, moves * (sets == number)) for number in range(stride)]
        return _blamed(torch.stack(scores, 1), heads.patterns(stride), moves.shape[1])

    def _of_values(self, heads: _Heads, moves: Tensor) -> Tensor:
        patterns = heads.patterns(self._value_stride)
        scores = heads.value_scores(patterns, _in_sets(moves, self._value_stride))
        return _blamed(scores, patterns, moves.shape[1])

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
        credit = credit.view(*batch, *credit.shape[1:])
        if (repeats := self._repeats(operand, batch)) > 1:
            credit = credit.unflatten(-3, (-1, repeats)).sum(-3)
        return credit.sum_to_size(operand.tensor.shape)

    def _mask(self, rows: slice, batch: torch.Size, like: Tensor) -> Tensor:
        """What these heads add to their logits."""
        call = self._call
        shape = call.query.tensor.shape[-2], call.key.tensor.shape[-2]
        added = like.new_full(shape, -math.inf).triu_(1) if call.is_causal else like.new_zeros(shape)
        if call.attn_mask is None:
            return added
        places = torch.unravel_index(torch.arange(rows.start, rows.stop, device=like.device), batch or (1,))
        given = call.attn_mask.value.expand(*batch or (1,), *shape)[places]
        return added.where(given, -math.inf) if given.dtype == torch.bool else added + given


def _every(stride: int) -> list[slice]:
    return [slice(first, None, stride) for first in range(stride)]
