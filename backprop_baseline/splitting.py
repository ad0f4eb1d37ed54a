"""Putting a batch's loss together from those of its parts, each of which is a mean over some count.

Parts with equal rows can have unequal counts: of tokens that are not padding, say, or of class weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MEAN = 1  # in torch's numbering of reductions
_KEEP_THE_COUNT = ("NegBackward0", "MulBackward0", "MulBackward1", "ToCopyBackward0", "CloneBackward0")
_SUMS = ("AddBackward0", "SubBackward0")
_DIVISIONS = ("DivBackward0", "DivBackward1")
_LIKELIHOODS = ("NllLossBackward0", "NllLoss2DBackward0")
_DEPTH = 32  # operations between a mean and the loss


def _divisors(node: Any, depth: int = _DEPTH) -> list[Any]:
    """What each term of a scalar was divided by, from its node in the autograd graph. A tensor stays on its device."""
    if node is None or depth == 0:
        return [1]
    name = node.name()
    inputs = [source for source, _ in node.next_functions if source is not None]
    if name == "MeanBackward0" and node._saved_self_sym_sizes:
        return [math.prod(node._saved_self_sym_sizes)]
    if name in _LIKELIHOODS and node._saved_reduction == _MEAN:
        return [node._saved_total_weight.detach()]
    if name in _DIVISIONS and inputs == [node.next_functions[0][0]]:
        return [abs(divisor * node._saved_other) for divisor in _divisors(inputs[0], depth - 1)]
    if name in _SUMS or name == "MeanBackward0" or (name in _KEEP_THE_COUNT and len(inputs) == 1):
        return [divisor for source in inputs for divisor in _divisors(source, depth - 1)]
    return [1]


class Part:
    """The loss of one worker's microbatch. Make it before the backward pass, which frees what it reads."""

    def __init__(self, loss: Tensor, alone: bool = False) -> None:
        self.loss = loss.detach()
        self._divisors = [1] if alone else _divisors(loss.grad_fn)

    def counts(self) -> list[float]:
        """One for each term of the loss."""
        return [float(divisor) for divisor in self._divisors]

    def count(self) -> float:
        counts = self.counts()
        return sum(counts) / len(counts)


class Tally(NamedTuple):
    """The parts of one worker, or of all."""

    parts: int = 0
    loss: float = 0.0  # their plain mean
    weighted: float = 0.0  # the sum of each loss times its count
    total: float = 0.0  # of the counts
    least: float = math.inf
    most: float = 0.0
    mixed: bool = False  # whether a loss has terms with different counts

    @property
    def uneven(self) -> bool:
        return self.least < self.most


def tally(parts: Sequence[Part]) -> Tally:
    if not parts:
        return Tally()
    losses = [part.loss.item() for part in parts]
    counts = [part.count() for part in parts]
    return Tally(
        parts=len(parts),
        loss=losses[0] if len(parts) == 1 else torch.stack([part.loss for part in parts]).mean().item(),
        weighted=sum(loss * count for loss, count in zip(losses, counts, strict=True) if count),
        total=sum(counts),
        least=min(counts),
        most=max(counts),
        mixed=any(len(set(part.counts())) > 1 for part in parts),
    )


def merged(tallies: Sequence[Tally]) -> Tally:
    losses = [one.loss for one in tallies if one.parts]
    return Tally(
        parts=sum(one.parts for one in tallies),
        loss=sum(losses) / len(losses),
        weighted=sum(one.weighted for one in tallies),
        total=sum(one.total for one in tallies),
        least=min(one.least for one in tallies),
        most=max(one.most for one in tallies),
        mixed=any(one.mixed for one in tallies),
    )
