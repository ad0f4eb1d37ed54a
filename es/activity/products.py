"""Rules for dense layers, convolutions, attention and other products of matrices.

A probe gives a group of a row's inputs random signs, and goes forward through the product. The group's gradient is
its signs times the probe's score.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from es.activity.layers import Layer, Node, Operand
from es.activity.probes import MOST_PROBES, Groups, Probes
from es.activity.rules import SMOOTH_STEP, ElementwiseRule, Gradients, LocalRule, is_elementwise
from es.activity.scores import Scorer, stacked_scores
from es.activity.tape import aten
from es.evaluation.precision import widened

_PROBES_FOR_ALL = 16  # With this many, every unit has a probe of its own.
_FIRST_SIGNS = 2**32 + 1  # Lower numbers are those of layers, and of the trials.


def _groups(units: int, probes: Probes, more: float = 1) -> Groups:
    """Wider layers get more probes, as noise that grew with the width would soon drown the gradient."""
    return Groups.of(units, max(int(MOST_PROBES * probes.number * more), -(-units * probes.number // _PROBES_FOR_ALL)))


def _signs(rule: LocalRule, like: Tensor, operand: int = 0, round: int = 0) -> Tensor:
    return rule.probes.signs(_FIRST_SIGNS + 4 * rule.node.place + operand, round, like)


def product_rule_for(node: Node) -> type[LocalRule] | None:
    if isinstance(node, Layer) and node.windows is not None:
        return ConvolutionRule
    if isinstance(node, Layer) and node.dense and node.matrix.numel():
        return DenseRule
    if node.function in (aten.mm.default, aten.bmm.default) and node.args[0].tensor.numel():
        return ProductRule
    return AttentionRule if node.function is F.scaled_dot_product_attention else None


class DenseRule(LocalRule):
    node: Layer

    def __init__(self, layer: Layer, probes: Probes) -> None:
        super().__init__(layer, probes)
        # A probe costs as much as the layer has outputs, so one that narrows can have more.
        self._groups = _groups(layer.fan_in, probes, more=max(1, layer.fan_in / layer.units))
        self.signal = 1 / self._groups.width

    def reaches(self, source: Operand) -> bool:
        return source is self.node.operand

    def backward(self, gradient: Tensor, wanted: list[Operand], scorer: Scorer) -> Gradients:
        (source,) = wanted
        signs = _signs(self, gradient.new_empty(()).expand(source.tensor.shape))
        if (live := self._live(source)) is not None:
            signs.mul_(live)
        yield source, self._probe(signs, gradient, scorer)

    def _live(self, source: Operand) -> Tensor | None:
        """0 for the inputs that the call before does not pass on, as behind a ReLU. They would only add noise."""
        before = self.node.after
        if self._groups.width == 1 or before is None or isinstance(before, Layer) or len(before.sources) != 1:
            return None
        if not (is_elementwise(before) and before.outputs[0].tensor.is_set_to(source.tensor)):
            return None
        return ElementwiseRule(before, self.probes).slopes(before.sources[0]).sign_().abs_()

    def _probe(self, signs: Tensor, gradient: Tensor, scorer: Scorer) -> Tensor:
        """From the `gradient` [..., outputs] to that of the inputs, which has the shape of their `signs`."""
        layer = self.node
        moves = self._groups.split(signs.reshape(-1, layer.fan_in))
        matrix = layer.matrix.movedim(1, -1).flatten(1)  # A convolution's channels come last.
        weights = self._groups.split(matrix).permute(1, 2, 0)
        scores = scorer.dense(moves.to(layer.output.dtype), weights, gradient.reshape(-1, layer.units))
        scorer.probes += self._groups.number
        return Groups.gradient(moves, scores, layer.fan_in).reshape(signs.shape)


class ConvolutionRule(DenseRule):
    """A dense layer on patches. An input's gradient is the sum over the patches that it is in."""

    def backward(self, gradient: Tensor, wanted: list[Operand], scorer: Scorer) -> Gradients:
        (source,) = wanted
        windows = self.node.windows
        assert windows is not None

        def padded(images: Tensor) -> Tensor:
            """With the channels last in memory."""
            return windows.padded(images).movedim(1, -1).contiguous().movedim(-1, 1)

        def patches_of(images: Tensor) -> Tensor:
            """A view: [examples, *places, *kernel, channels]."""
            return windows.patches(images).movedim(1 + len(windows.kernel), -1)

        totals = padded(gradient.new_zeros(source.tensor.shape))
        patches = patches_of(totals)
        signs = _signs(self, patches)
        if (live := self._live(source)) is not None:
            signs.mul_(patches_of(padded(live)))
        found = self._probe(signs, gradient.movedim(1, -1), scorer)
        for offset in itertools.product(*map(range, windows.kernel)):
            place: Any = (..., *offset, slice(None))
            patches[place].add_(found[place])
        yield source, windows.unpadded(totals)


class ProductRule(LocalRule):
    """Any other product, as in attention that is written by hand. To each factor, the other is a dense layer."""

    def __init__(self, node: Node, probes: Probes) -> None:
        super().__init__(node, probes)
        self._groups = _groups(node.args[0].tensor.shape[-1], probes)
        self.signal = 1 / self._groups.width

    def backward(self, gradient: Tensor, wanted: list[Operand], scorer: Scorer) -> Gradients:
        left, right = (_stacked(widened(operand.value)) for operand in self.node.args)
        for source in wanted:
            if source is self.node.args[0]:
                found = self._probe(_signs(self, left), right.mT, _stacked(gradient), scorer)
            else:
                found = self._probe(_signs(self, right.mT, 1), left, _stacked(gradient).mT, scorer).mT
            yield source, found.reshape(source.tensor.shape)

    def _probe(self, signs: Tensor, matrices: Tensor, gradient: Tensor, scorer: Scorer) -> Tensor:
        """From [stack, rows, inputs], [stack, outputs, inputs] and [stack, rows, outputs] to the inputs' gradient."""
        moves, matrices = self._groups.split(signs), self._groups.split(matrices)

        def scores(part: slice) -> Tensor:
            return stacked_scores(moves[part], matrices[part], gradient[part]).flatten(1)

        size = moves.shape[1] * moves.shape[2]
        found = scorer.shared(scores, gradient, size, held=size, work=size * gradient.shape[2])
        scorer.probes += self._groups.number
        return Groups.gradient(moves, found, signs.shape[2])


def _stacked(matrices: Tensor) -> Tensor:
    return matrices.reshape(-1, *matrices.shape[-2:])


class _AttentionCall(NamedTuple):
    """The arguments of torch's function. Probes leave the dropout out."""

    query: Operand
    key: Operand
    value: Operand
    attn_mask: Operand | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


class AttentionRule(LocalRule):
    """Two products and a softmax, probed in turn for a few heads at a time.

    So no layer's attention to all its tokens is kept, and workers send only the scores of queries, keys and values.
    """

    def __init__(self, node: Node, probes: Probes) -> None:
        super().__init__(node, probes)
        self._call = call = _AttentionCall(*node.args, **node.kwargs)
        tokens, channels = call.key.tensor.shape[-2:]
        self._scale = channels**-0.5 if call.scale is None else call.scale
        self._tokens, self._channels = _groups(tokens, probes), _groups(channels, probes)
        self.signal = 1 / (self._tokens.width * self._channels.width)

    def reaches(self, source: Operand) -> bool:
        return source is not self._call.attn_mask

    def backward(self, gradient: Tensor, wanted: list[Operand], scorer: Scorer) -> Gradients:
        call, batch = self._call, gradient.shape[:-2]
        query, key, value = (self._by_head(operand, batch) for operand in call[:3])
        gradient = _stacked(gradient)
        # Values are mixed along their tokens, so theirs are the units that are grouped.
        probed = [(query, self._channels), (key, self._channels), (value.mT, self._tokens)]
        moves = [groups.split(_signs(self, like, number)) for number, (like, groups) in enumerate(probed)]

        def scores(heads: slice) -> Tensor:
            logits = torch.baddbmm(self._mask(heads, batch, query), query[heads], key[heads].mT, alpha=self._scale)
            weights, at_logits = self._through_the_softmax(logits, value[heads], gradient[heads], heads.start)
            found = (
                stacked_scores(moves[0][heads], self._channels.split(key[heads]), at_logits),
                stacked_scores(moves[1][heads], self._channels.split(query[heads]), at_logits.mT),
                stacked_scores(moves[2][heads], self._tokens.split(weights), gradient[heads].mT),
            )
            return torch.cat([part.flatten(1) for part in found], 1)

        sizes = [move.shape[1] * move.shape[2] for move in moves]
        held = query.shape[1] * key.shape[1]
        work = held * 2 * (self._channels.number + value.shape[2] // self._tokens.width + 1)
        found = scorer.shared(scores, gradient, sum(sizes), held, work)
        scorer.probes += 2 * (self._channels.number + self._tokens.number)
        for operand, (like, _), move, part in zip(call[:3], probed, moves, found.split(sizes, 1), strict=True):
            if operand in wanted:
                each = Groups.gradient(move, part, like.shape[2])
                yield operand, self._as_given(each.mT if operand is call.value else each, operand, batch)

    def _through_the_softmax(self, logits: Tensor, value: Tensor, gradient: Tensor, head: int) -> tuple[Tensor, Tensor]:
        """For some heads: the attention weights, and the gradient at the unscaled products of queries and keys.

        Each logit is moved up and down while the weights' total is held. A shift of all logits changes nothing, so
        what these moves add up to is then taken back from each, in proportion to its weight.
        """
        moves = self._tokens.split(_signs(self, logits, 3, round=head))
        scores = stacked_scores(moves, self._tokens.split(value.mT), gradient)
        logs = logits.log_softmax(2).nan_to_num_(-math.inf, neginf=-math.inf)  # A query may see no key at all.
        slopes = (logs + SMOOTH_STEP).exp_().sub_((logs - SMOOTH_STEP).exp_()).mul_(self._scale / (2 * SMOOTH_STEP))
        weights, own = logs.exp_(), slopes.mul_(Groups.gradient(moves, scores, logits.shape[2]))
        return weights, own.addcmul_(weights, own.sum(2, keepdim=True), value=-1)

    def _repeats(self, operand: Operand, batch: torch.Size) -> int:
        """How many heads of queries share each of the operand's."""
        return batch[-1] // operand.tensor.shape[-3] if self._call.enable_gqa else 1

    def _by_head(self, operand: Operand, batch: torch.Size) -> Tensor:
        """[all examples' heads, tokens, channels]."""
        x = widened(operand.value)
        if (repeats := self._repeats(operand, batch)) > 1:
            x = x.repeat_interleave(repeats, -3)
        return _stacked(x.expand(*batch, -1, -1))

    def _as_given(self, gradient: Tensor, operand: Operand, batch: torch.Size) -> Tensor:
        gradient = gradient.reshape(*batch, *gradient.shape[1:])
        if (repeats := self._repeats(operand, batch)) > 1:
            gradient = gradient.unflatten(-3, (-1, repeats)).sum(-3)
        return gradient.sum_to_size(operand.tensor.shape)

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
