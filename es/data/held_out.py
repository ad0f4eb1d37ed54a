"""The `evaluate` of a task that has held-out data in its place: metrics of the whole set, in bounded memory."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from es.core.batches import copy_of, element_count, lone_class, map_leaves, row_count, rows_of, tensors_in, to_device
from es.core.errors import InputError, first_line
from es.core.noise.philox import Key, Stream
from es.core.protocols import StepContext, as_objective, loss_in
from es.data import feeds
from es.data.prefetch import Fetcher, our_workers, start_epoch
from es.data.reach import state_of
from es.data.uncertainty import GROUPS, mean_of, of_a_set, parts_of, with_parts

_KEPT_ELEMENTS = 2**27  # of a stream. A larger one is read anew each time.
_ROOM = 2**30  # bytes, for the largest tensor that a loss makes of a part of the set
_TOLERANCE = 1e-5
_aten = torch.ops.aten


class _Pieces:
    """A held-out set, in pieces that can be joined into a batch. A piece comes with its number of examples.

    Where possible it is a list of indices or of examples, so that the loader's own function can collate any number.
    Otherwise it is a ready-made batch.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._are_lists = loader.batch_sampler is not None and not feeds.has_own_loop(loader)
        self._are_indices = self._are_lists and not feeds.is_stream(loader)
        self._kept: list[tuple[Any, int]] = []
        self._fetcher = Fetcher(loader)
        self._made: tuple[list[Any], object] = [], None  # by workers, with the state that the loader had
        self._counts: list[int] = []  # of the pieces' examples, when they were first read

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        if self._are_indices and not self._kept:
            with feeds.seeded_loader(self._loader, Key(0, Stream.HELD_OUT)):
                self._kept = [(indices, len(indices)) for indices in feeds.sample_epoch(self._loader)]
        return iter(self._kept or self._streamed())

    def with_batches(self) -> Iterator[tuple[tuple[Any, int], Any]]:
        if self._are_indices:
            return zip(self, self._batches(), strict=True)
        return ((piece, self.joined([piece[0]])) for piece in self)

    def _batches(self) -> Iterator[Any]:
        """Workers are slow to start, so what they make is kept if there is room, until the data are changed."""
        made, state = self._made
        if state is not None and state == state_of(self._loader):
            yield from map(copy_of, made)
            return
        requests = [(Key(0, Stream.HELD_OUT, number), indices) for number, (indices, _) in enumerate(self)]
        made, room = [], _KEPT_ELEMENTS if self._loader.num_workers else -1
        for batch in self._fetcher.fetch_all(requests):
            if room >= 0 and (room := room - element_count(batch)) >= 0:
                made.append(copy_of(batch))
            yield batch
        self._made = (made, state_of(self._loader)) if room >= 0 else ([], None)

    def _streamed(self) -> Iterator[tuple[Any, int]]:
        """They are kept if there is room, since the stream may not give them again."""
        loader = self._loader
        if self._are_lists:
            loader = copy.copy(loader)
            loader.collate_fn, loader._iterator = list, None  # The iterator is that of its persistent workers.
        kept, counts, elements = [], [], 0
        with feeds.seeded_loader(loader, Key(0, Stream.HELD_OUT)), our_workers(loader):
            batches = start_epoch(loader)  # Its draw would shift those of a noisy loss.
            first = list(islice(batches, 1))  # A loader's own loop starts its workers only now.
        for batch in chain(first, batches):
            piece = copy_of(batch), len(batch) if self._are_lists else row_count(batch) or 1
            counts.append(piece[1])
            elements += element_count(self._loader.collate_fn(batch) if self._are_lists else batch)
            if elements <= _KEPT_ELEMENTS:
                kept.append(piece)
            yield piece
        self._kept = kept if elements <= _KEPT_ELEMENTS else []
        self._counts = self._counts or counts
        if not counts or len(counts) != len(self._counts):
            raise InputError(f"held-out data gave {len(counts)} batches this time: they must give all each time")

    def joined(self, pieces: list[Any]) -> Any:
        """One batch. It may raise if there are several pieces, and they do not fit together."""
        if self._are_indices and self._loader.worker_init_fn is None:
            return self._fetcher.fetch(list(chain(*pieces)))
        if self._are_indices:  # Only a worker may be able to read them.
            return next(self._fetcher.fetch_all([(Key(0, Stream.HELD_OUT), list(chain(*pieces)))]))
        if self._are_lists:
            return self._loader.collate_fn(copy_of(list(chain(*pieces))))
        if len(pieces) > 1 and feeds.batch_size_of(self._loader) not in (0, self._counts[0]):
            raise ValueError("the first dimension of a batch is not that of its examples")
        return copy_of(pieces[0] if len(pieces) == 1 else _concatenated(pieces))


def _concatenated(batches: list[Any]) -> Any:
    """Arrays and lists of plain values go end to end. Anything else is taken from the first batch."""

    def is_column(value: Any) -> bool:
        return isinstance(value, list | tuple) and row_count(value) is None

    leaves: list[list[Any]] = [[] for _ in batches]
    for batch, own in zip(batches, leaves, strict=True):
        map_leaves(own.append, batch, is_column)
    columns = zip(*leaves, strict=True)

    def join(first: Any) -> Any:
        parts = next(columns)
        if is_column(first):
            return list(chain(*parts))
        if not getattr(first, "ndim", 0):
            return first
        return torch.cat(parts) if isinstance(first, torch.Tensor) else np.concatenate(parts)

    return map_leaves(join, batches[0], is_column)


class _Watch(TorchDispatchMode):
    """Notes the largest tensor that a loss makes, and the last count by which it divides a sum."""

    supports_higher_order_operators = True
    largest, count = 0, 1.0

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
    by_example: torch.Tensor | None = None  # if the loss gives a value for each
    piece: Any = None


def _mean(scores: list[_Score]) -> float:
    total = sum(score.weight for score in scores)
    return sum(score.value * score.weight for score in scores if score.weight) / total if total else math.nan


def _is_near(value: float, parts: list[_Score]) -> bool:
    return math.isclose(value, _mean(parts), rel_tol=_TOLERANCE, abs_tol=_tolerance(parts))


def _tolerance(parts: list[_Score]) -> float:
    return _TOLERANCE * max((abs(part.value) for part in parts if part.weight), default=0)


class _SetLoss:
    """A loss is averaged over pieces if that gives the set's value. Else it gets the whole set at once.

    The average is tried with each piece weighted by its examples, and then by what the loss divides by, such as tokens.
    """

    def __init__(self, loss: Any, name: str, pieces: _Pieces) -> None:
        self._objective = as_objective(loss)
        self._name = name
        self._pieces = pieces
        self._ways = [False, True]  # to weigh pieces, that have not failed yet: whether by the loss's own count
        self._fitting = 1  # so many pieces at once are known to need little memory

    def loss(self, model: nn.Module, with_error: bool) -> float:
        if (scores := self.of_pieces(model)) is not None:
            return self._with_error(model, scores) if with_error else _mean(scores)
        pieces: list[Any] = []
        for piece, _ in self._pieces:
            if len(pieces) == 2 * self._fitting:
                self._check_room(model, pieces)
            pieces.append(piece)
        batch = self._joined(pieces)
        value = self._score(model, copy_of(batch)).value
        if math.isnan(value) and (cause := lone_class(batch)):
            raise InputError(f"a metric of the {self._name} set is NaN: {cause}: give it examples of every class")
        return self._of_a_set(model, batch, value) if with_error else value

    def of_pieces(self, model: nn.Module) -> list[_Score] | None:
        """None if the loss is no mean of them."""
        while self._ways:
            if (scores := self._averaged(model)) is not None:
                return scores
            self._ways.pop(0)
        return None

    def _with_error(self, model: nn.Module, scores: list[_Score]) -> float:
        """If there are few pieces, and each gives one number, they are cut into more."""
        value = _mean(scores)
        if all(score.by_example is not None for score in scores):
            values: Any = [score.by_example for score in scores]
            weights = np.repeat([score.weight / len(score.by_example) for score in scores], [*map(len, values)])  # type: ignore[arg-type]
            return with_parts(value, parts_of(mean_of(torch.cat(values), weights)))
        if len(scores) < GROUPS:
            count, batches = math.ceil(GROUPS / len(scores)), self._pieces.with_batches()
            cut = [part for _, batch in batches for part in self._cut(model, batch, count)]
            if _is_near(value, cut):
                scores = cut
            elif len(scores) == 1:
                return self._of_a_set(model, next(self._pieces.with_batches())[1], value)
        parts = parts_of(mean_of([score.value for score in scores], [score.weight for score in scores], GROUPS))
        return with_parts(value, parts)

    def _of_a_set(self, model: nn.Module, batch: Any, value: float) -> float:
        count = row_count(batch) or 1
        return of_a_set(value, count, lambda rows: self._of_rows(model, batch, rows, count).value)

    def _of_rows(self, model: nn.Module, batch: Any, rows: np.ndarray, count: int) -> _Score:
        """NaN if the loss cannot take those alone. Its warnings would be about examples that the user never gave it."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return self._score(model, copy_of(rows_of(batch, rows, count)), len(rows))
        except Exception:
            return _Score(math.nan, len(rows))

    def _score(self, model: nn.Module, batch: Any, rows: int = 1) -> _Score:
        objective = self._objective
        batch = to_device(batch, next(model.parameters()).device)
        prepared = objective.precompute(model, objective.prepare(batch), StepContext(0, 0))
        with _Watch() if self._ways and self._ways[0] else nullcontext() as watch:
            values = torch.as_tensor(loss_in(objective(model, prepared)))
        weight = values.numel() if values.numel() != 1 else rows
        by_example = values.double().reshape(rows, -1).mean(1) if values.shape[:1] == (rows,) else None
        return _Score(values.double().mean().item(), watch.count if watch else weight, by_example)

    def _tried(self, model: nn.Module, batch: Any, rows: int = 1) -> _Score:
        try:
            return self._score(model, batch, rows)
        except (ValueError, ZeroDivisionError):  # A piece may lack a class. Other causes come up again for the set.
            return _Score(math.nan, rows)

    def _averaged(self, model: nn.Module) -> list[_Score] | None:
        """None if pieces that are joined do not give their average. The lowest and the highest show that best."""
        scores: list[_Score] = []
        samples: dict[str, _Score] = {}
        for (piece, rows), batch in self._pieces.with_batches():
            scores.append(self._tried(model, batch, rows))
            score = scores[-1]._replace(piece=piece)
            samples.setdefault("first", score)
            samples["lowest"] = min(samples.get("lowest", score), score, key=lambda one: one.value)
            samples["highest"] = max(samples.get("highest", score), score, key=lambda one: one.value)
            samples["last"] = score
        if all(score.by_example is not None for score in scores):
            return scores
        distinct = {id(score): score for score in samples.values()}.values()
        holds = not math.isnan(_mean(scores)) and all(self._holds_for(model, *pair) for pair in pairwise(distinct))
        return scores if holds else None

    def _holds_for(self, model: nn.Module, one: _Score, other: _Score) -> bool:
        """Two pieces are joined. If they cannot be, as when each is padded to its own length, they are cut in two."""
        try:
            batch = self._joined([one.piece, other.piece])
        except InputError:
            return all(self._is_mean(model, self._pieces.joined([score.piece])) for score in (one, other))
        return self._is_mean(model, batch, [one, other])

    def _is_mean(self, model: nn.Module, batch: Any, parts: list[_Score] | None = None) -> bool:
        """Whether the batch's loss is the mean of its `parts`, or else of its halves."""
        try:
            parts = parts or self._halves(model, batch)
            together = self._score(model, copy_of(batch)).value
        except Exception:  # The loss needs one size of batch, so the mean over those is its only value for the set.
            return True
        if _is_near(together, parts):
            return True
        return abs(self._score(model, batch).value - together) > _tolerance(parts)  # Noise hides the rest.

    def _cut(self, model: nn.Module, batch: Any, parts: int) -> list[_Score]:
        count = row_count(batch) or 1
        return [
            self._of_rows(model, batch, np.arange(first, count, parts), count) for first in range(min(parts, count))
        ]

    def _halves(self, model: nn.Module, batch: Any) -> list[_Score]:
        count = row_count(batch) or 1
        cuts = [slice(start, stop) for start, stop in pairwise((0, count // 2, count)) if stop > start]
        return [self._tried(model, copy_of(rows_of(batch, cut, count)), cut.stop - cut.start) for cut in cuts]

    def _joined(self, pieces: list[Any]) -> Any:
        try:
            return self._pieces.joined(pieces)
        except Exception as error:  # A user's collate_fn may raise anything.
            raise self._refusal(f"its batches cannot be joined ({first_line(error):.80})") from error

    def _check_room(self, model: nn.Module, pieces: list[Any]) -> None:
        with _Watch() as watch:
            self._tried(model, self._joined(pieces))
        if watch.largest > _ROOM:
            raise self._refusal(f"a part of it already makes a tensor of {watch.largest / 1e9:.1f} GB")
        self._fitting = len(pieces)

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"the loss is no mean over examples, so it needs the whole {self._name} set at once, but {cause}: "
            "return one value an example, give the set as a loader of one batch, or give a Task an evaluate function"
        )


class HeldOut:
    """`evaluate(model, split)`. Each metric is a function like a loss. Those of the validation set have errors."""

    def __init__(self, metrics: Mapping[str, Any], splits: Mapping[str, DataLoader[Any]]) -> None:
        self._splits = {
            split: {name: _SetLoss(metric, split, pieces) for name, metric in metrics.items()}
            for split, pieces in zip(splits, map(_Pieces, splits.values()), strict=True)
        }

    def __call__(self, model: nn.Module, split: str) -> dict[str, float]:
        return {name: one.loss(model, split == "validation") for name, one in self._splits.get(split, {}).items()}


def is_of_a_set(loss: Any, model: nn.Module, batches: list[Any]) -> bool:
    """Whether these batches show the loss to be one number for a set, such as AUC, and no mean over its examples."""
    loader: DataLoader[Any] = DataLoader(batches, batch_size=None, collate_fn=copy_of)  # type: ignore[arg-type]
    with warnings.catch_warnings(action="ignore"):
        return _SetLoss(loss, "training", _Pieces(loader)).of_pieces(model) is None
