"""The `evaluate` of a task that has held-out data in its place: the loss of the whole set, in bounded memory."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from es.batches import tensors_in, to_device
from es.objectives.function import as_objective
from es.protocols import Objective, Occasion
from es.tasks.feeds import Feed

_ROOM = 2**28  # bytes. A group of pieces is doubled while its largest tensor is within this.
_TOLERANCE = 1e-5
_UNDEFINED = (ValueError, ZeroDivisionError)  # what a metric may raise for a piece that lacks a class
_aten = torch.ops.aten


class _Watch(TorchDispatchMode):
    """Notes the largest tensor that a loss makes, and the last count by which it divides a sum."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.largest = 0
        self.count = 1.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not getattr(func, "is_view", False):
            self.largest = max([self.largest, *(made.numel() * made.itemsize for made in tensors_in(result))])
        if func in (_aten.nll_loss_forward.default, _aten.nll_loss2d_forward.default):
            self.count = float(result[1])
        elif func is _aten.div.Tensor and result.ndim == 0:
            self.count = float(args[1])
        elif func is _aten.mean.default and args[0].ndim:
            self.count = args[0].numel()
        return result


class _Score(NamedTuple):
    value: float
    weight: float
    has_one_an_example: bool
    pieces: list[Any]


def _mean(scores: list[_Score]) -> float:
    total = sum(score.weight for score in scores)
    return sum(score.value * score.weight for score in scores if score.weight) / total if total else math.nan


class _Split:
    """A loss is averaged over pieces if that gives the set's value. Else it gets as many at once as there is room for.

    The average is tried with each piece weighted by its examples, and then by what the loss divides by, such as tokens.
    """

    def __init__(self, objective: Objective, name: str, feed: Feed) -> None:
        self._objective = objective
        self._name = name
        self._feed = feed
        self._ways = [False, True]  # to weigh pieces, that have not failed yet: whether by the loss's own count
        self._group = 0  # pieces at once, when no way is left

    def loss(self, model: nn.Module) -> float:
        while self._ways:
            if (value := self._averaged(model, by_count=self._ways[0])) is not None:
                return value
            self._ways.pop(0)
        self._group = self._group or self._largest_group(model)
        groups = self._groups(self._group)
        return _mean([self._score(model, group)._replace(weight=rows, pieces=[]) for group, rows in groups])

    def _score(self, model: nn.Module, pieces: list[Any], rows: int = 1, by_count: bool = False) -> _Score:
        objective = self._objective
        batch = to_device(self._feed.joined(pieces), next(model.parameters()).device)
        prepared = objective.precompute(model, objective.prepare(batch), Occasion(0, 0))
        with _Watch() if by_count else nullcontext() as watch:
            values = torch.as_tensor(objective(model, prepared))
        weight = values.numel() if values.numel() != 1 else rows
        mean = values.double().mean().item()
        return _Score(mean, watch.count if watch else weight, values.shape[:1] == (rows,), pieces)

    def _tried(self, model: nn.Module, pieces: list[Any], rows: int = 1, by_count: bool = False) -> _Score:
        try:
            return self._score(model, pieces, rows, by_count)
        except _UNDEFINED:  # Any other cause is raised again for the whole set.
            return _Score(math.nan, rows, False, pieces)

    def _averaged(self, model: nn.Module, by_count: bool) -> float | None:
        """None if pieces that are joined do not give their average. The lowest and the highest show that best."""
        scores: list[_Score] = []
        samples: dict[str, _Score] = {}
        for piece, rows in self._feed.pieces():
            score = self._tried(model, [piece], rows, by_count)
            scores.append(score._replace(pieces=[]))
            samples.setdefault("first", score)
            samples["lowest"] = min(samples.get("lowest", score), score, key=lambda one: one.value)
            samples["highest"] = max(samples.get("highest", score), score, key=lambda one: one.value)
            samples["last"] = score
        value = _mean(scores)
        if all(score.has_one_an_example for score in scores):
            return value
        distinct = {id(score): score for score in samples.values()}.values()
        holds = [self._is_average(model, *pair) for pair in pairwise(distinct)]
        return value if all(holds) and not math.isnan(value) else None

    def _is_average(self, model: nn.Module, one: _Score, other: _Score) -> bool:
        tolerance = _TOLERANCE * max(abs(one.value), abs(other.value))
        try:
            together = self._score(model, one.pieces + other.pieces).value
        except Exception as error:  # Batches of unlike shapes, say, or a loss that needs one size of batch.
            self._settle(1, f"two of its batches cannot be taken as one ({error!r:.80})")
            return False
        if math.isclose(together, _mean([one, other]), rel_tol=_TOLERANCE, abs_tol=tolerance):
            return True
        return abs(self._score(model, one.pieces + other.pieces).value - together) > tolerance  # Noise hides the rest.

    def _groups(self, size: int) -> Iterator[tuple[list[Any], int]]:
        pieces = self._feed.pieces()
        while group := list(islice(pieces, size)):
            yield [piece for piece, _ in group], sum(rows for _, rows in group)

    def _largest_group(self, model: nn.Module) -> int:
        count, size = sum(1 for _ in self._feed.pieces()), 2
        while size < count:
            with _Watch() as watch:
                self._tried(model, next(self._groups(size))[0])
            if watch.largest > _ROOM:
                return self._settle(size, "all of it at once would take too much memory")
            size *= 2
        return size

    def _settle(self, group: int, why: str) -> int:
        if not self._group:
            logging.getLogger("seedwise").warning(
                "seedwise: the %s loss is a mean over parts of the set, as %s. For a figure of the whole set that is "
                "no mean over examples, give a Task an evaluate function",
                self._name,
                why,
            )
        self._group = group
        return group


class MeanLoss:
    """`evaluate(model, split)`, with one metric."""

    def __init__(self, loss: Any, name: str, splits: Mapping[str, Feed]) -> None:
        objective = as_objective(loss)
        self._name = name
        self._splits = {split: _Split(objective, split, feed) for split, feed in splits.items()}

    def __call__(self, model: nn.Module, split: str) -> dict[str, float]:
        return {self._name: self._splits[split].loss(model)} if split in self._splits else {}
