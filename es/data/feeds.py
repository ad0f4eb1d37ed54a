"""A user's tensors, `Dataset` or `DataLoader`, as batches that follow from the seed and the step alone.

So all workers see the same batch, and a resumed run sees those that it would have seen.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, default_collate

from es.core.batches import copy_of, element_count, map_leaves, row_count, tensors_in
from es.core.errors import InputError
from es.core.noise.philox import Key, Stream
from es.core.scopes import seeded

_HELD_OUT_ROWS = 256  # that are evaluated at once, unless a loader says otherwise
_KEPT_ELEMENTS = 2**27  # of a held-out stream. A larger one is read anew each time.
_ARRAYS = (torch.Tensor, np.ndarray)
_END = object()


class Shuffled:
    """Row numbers in a new order for each epoch. A batch may span two epochs, so that all have the same size."""

    def __init__(self, count: int, seed: int) -> None:
        self._count = count
        self._seed = seed
        self._orders: dict[int, np.ndarray] = {}

    def batch(self, step: int, size: int) -> np.ndarray:
        size = min(size, self._count)
        epoch, start = divmod(step * size, self._count)
        rows = self._order(epoch)[start : start + size]
        return rows if len(rows) == size else np.concatenate([rows, self._order(epoch + 1)[: size - len(rows)]])

    def _order(self, epoch: int) -> np.ndarray:
        if epoch not in self._orders:
            self._orders = {known: order for known, order in self._orders.items() if known == epoch - 1}
            self._orders[epoch] = Key(self._seed, Stream.DATA, epoch, parameter=2).permutation(self._count)
        return self._orders[epoch]


class Feed(ABC):
    """A task's `batch`. The caller seeds the global generators for each step."""

    own_size: int | None = None  # of a batch, for a loader. It is 0 if the loader does not say.
    notice: str | None = None

    @abstractmethod
    def begin(self, seed: int) -> None: ...

    @abstractmethod
    def __call__(self, step: int, size: int) -> Any: ...

    @abstractmethod
    def steps_per_epoch(self, size: int) -> float: ...

    @abstractmethod
    def pieces(self) -> Iterator[tuple[Any, int]]:
        """All examples once, in pieces that `joined` takes, each with its number of examples."""

    @abstractmethod
    def joined(self, pieces: list[Any]) -> Any:
        """One batch. It may raise if there are several pieces, and they do not fit together."""


class _Rows(Feed):
    def __init__(self, count: int, take: Callable[[np.ndarray], Any]) -> None:
        self._count = count
        self._take = take
        self.begin(0)

    def begin(self, seed: int) -> None:
        self._shuffled = Shuffled(self._count, seed)

    def __call__(self, step: int, size: int) -> Any:
        return self._take(self._shuffled.batch(step, size))

    def steps_per_epoch(self, size: int) -> float:
        return max(1.0, self._count / size)

    def pieces(self) -> Iterator[tuple[Any, int]]:
        for start in range(0, self._count, _HELD_OUT_ROWS):
            rows = np.arange(start, min(start + _HELD_OUT_ROWS, self._count))
            yield rows, len(rows)

    def joined(self, pieces: list[Any]) -> Any:
        return self._take(np.concatenate(pieces))


class _Loader(Feed):
    """A plain `DataLoader`. Its sampler orders the examples and its function collates them, but no others are read."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        if loader.num_workers:
            self.notice = "the DataLoader's num_workers is not used, so that each batch follows from the seed"
        self._loader = loader
        self.own_size = _batch_size(loader)
        self._seed = 0
        self._held_out: list[Any] = []
        self._rewind()

    def begin(self, seed: int) -> None:
        if seed != self._seed:  # A sampler may count its own epochs, so none is drawn twice without need.
            self._seed = seed
            self._rewind()

    def _rewind(self) -> None:
        self._epoch = -1
        self._steps = range(0)  # of that epoch
        self._indices: list[Any] = []

    def __call__(self, step: int, size: int) -> Any:
        self._reach(step)
        return self.joined([self._indices[step - self._steps.start]])

    def _reach(self, step: int) -> None:
        if step < self._steps.start:
            self._rewind()
        while step >= self._steps.stop:  # A sampler's epochs may differ in length.
            self._epoch += 1
            with _drawing(self._loader, Key(self._seed, Stream.DATA, self._epoch, parameter=2)):
                _set_epoch(self._loader, self._epoch)
                self._indices = self._sampled()
            self._steps = range(self._steps.stop, self._steps.stop + len(self._indices))

    def _sampled(self) -> list[Any]:
        loader = self._loader
        if loader.batch_sampler is None:
            indices = list(loader.sampler)
        else:
            indices = [list(rows) for rows in loader.batch_sampler]  # It may fill the same list again.
        if not indices:
            raise InputError(
                "the DataLoader gives no batch: its sampler must start anew for each epoch, "
                "and with drop_last its batch_size must fit the data"
            )
        return indices

    def steps_per_epoch(self, size: int) -> float:
        self._reach(0)
        return len(self._steps)

    def pieces(self) -> Iterator[tuple[Any, int]]:
        if not self._held_out:
            with _drawing(self._loader, Key(0, Stream.HELD_OUT)):
                self._held_out = self._sampled()
        for index in self._held_out:
            yield index, len(index) if isinstance(index, list) else row_count(self.joined([index])) or 1

    def joined(self, pieces: list[Any]) -> Any:
        loader = self._loader
        if loader.batch_sampler is None:
            return _concatenated([loader.collate_fn(loader.dataset[index]) for index in pieces])
        return loader.collate_fn(_examples(loader.dataset, list(chain(*pieces))))


class _Stream(Feed):
    """Data that can only be read from the start. To reach a step, all before it is read again."""

    def __init__(self, source: DataLoader[Any] | IterableDataset[Any]) -> None:
        self._source = source
        if isinstance(source, DataLoader):
            self.own_size = _batch_size(source)
        # Held-out examples are kept as they are if possible, so that the loader's function can collate any number.
        is_collated = isinstance(source, DataLoader) and self.own_size and not _has_own_loop(source)
        self._collate = self._loader(_HELD_OUT_ROWS).collate_fn if is_collated else None
        self._kept: list[tuple[Any, int]] = []
        self._counts: list[int] = []  # of the pieces' examples, when they were first read
        self.begin(0)

    def begin(self, seed: int) -> None:
        self._seed = seed
        self._step = self._epoch = -1
        self._batch: Any = None
        self._batches: Iterator[Any] = iter(())

    def _loader(self, size: int) -> DataLoader[Any]:
        return self._source if isinstance(self._source, DataLoader) else DataLoader(self._source, size)

    def __call__(self, step: int, size: int) -> Any:
        if step < self._step:
            self.begin(self._seed)
        while self._step < step:
            self._step += 1
            with _drawing(self._source, Key(self._seed, Stream.DATA, self._step)):
                if (batch := next(self._batches, _END)) is _END:
                    self._epoch += 1
                    _set_epoch(self._source, self._epoch)
                    self._batches = iter(self._loader(size))
                    batch = next(self._batches, _END)
            if batch is _END:
                raise InputError(f"the {type(self._source).__name__} gives nothing: it must start anew for each epoch")
            self._batch = batch
        return copy_of(self._batch)

    def steps_per_epoch(self, size: int) -> float:
        try:
            return len(self._loader(size))
        except TypeError:
            raise InputError("epochs needs data that have a length: give steps or seconds") from None

    def pieces(self) -> Iterator[tuple[Any, int]]:
        """They are kept if there is room, since the stream may not give them again."""
        if self._kept:
            yield from self._kept
            return
        kept, counts, elements = [], [], 0
        loader = self._loader(_HELD_OUT_ROWS)
        for batch in _uncollated(loader) if self._collate else loader:
            piece = copy_of(batch), len(batch) if self._collate else row_count(batch) or 1
            counts.append(piece[1])
            elements += element_count(self._collate(batch) if self._collate else batch)
            if elements <= _KEPT_ELEMENTS:
                kept.append(piece)
            yield piece
        self._kept = kept if elements <= _KEPT_ELEMENTS else []
        self._counts = self._counts or counts
        if not counts or len(counts) != len(self._counts):
            raise InputError(
                f"the held-out {type(self._source).__name__} gave {len(counts)} batches this time: "
                "its __iter__ must give all its examples each time"
            )

    def joined(self, pieces: list[Any]) -> Any:
        if self._collate:
            return self._collate(copy_of(list(chain(*pieces))))
        if len(pieces) > 1 and self.own_size and self._counts[0] != self.own_size:
            raise ValueError("the first dimension of a batch is not that of its examples")
        return copy_of(_concatenated(pieces))


def _parts(source: Any) -> list[Any]:
    """A loader or a data set, and whatever it draws on."""
    parts = [source]
    for part in parts:
        for name in ("dataset", "sampler", "batch_sampler"):
            if (inner := getattr(part, name, None)) is not None and all(inner is not known for known in parts):
                parts.append(inner)
    return parts


def _batch_size(loader: DataLoader[Any]) -> int:
    return loader.batch_size or getattr(loader.batch_sampler, "batch_size", 0)


def _uncollated(loader: DataLoader[Any]) -> DataLoader[Any]:
    """A copy whose batches are lists of examples."""
    loader = copy.copy(loader)
    loader.collate_fn = list
    loader._iterator = None  # of its persistent workers
    return loader


def _set_epoch(source: Any, epoch: int) -> None:
    for part in _parts(source):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


@contextmanager
def _drawing(source: Any, key: Key) -> Iterator[None]:
    """Seed the global generators, and those of a loader and its samplers, for a while."""
    owned = (getattr(part, "generator", None) for part in _parts(source) if not isinstance(part, Dataset))
    states = {generator: generator.get_state() for generator in owned if isinstance(generator, torch.Generator)}
    with seeded(key):
        for generator in states:
            generator.manual_seed(torch.initial_seed())
        try:
            yield
        finally:
            for generator, state in states.items():
                generator.set_state(state)


def _concatenated(batches: list[Any]) -> Any:
    """Arrays and lists of plain values go end to end. Anything else is taken from the first batch."""
    if len(batches) == 1:
        return batches[0]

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


def _examples(dataset: Any, indices: list[int]) -> Any:
    if many := getattr(dataset, "__getitems__", None):
        return many(indices)
    return [dataset[index] for index in indices]


def feed_of(data: Any, name: str, dtype: torch.dtype) -> Feed:
    """NumPy's floats become `dtype`."""
    if isinstance(data, DataLoader):
        if any(isinstance(part, DistributedSampler) and part.num_replicas > 1 for part in _parts(data)):
            raise InputError("every worker needs the whole batch: use shuffle=True in place of a DistributedSampler")
        return _Stream(data) if _has_own_loop(data) or isinstance(data.dataset, IterableDataset) else _Loader(data)
    if isinstance(data, IterableDataset):
        return _Stream(data)
    if isinstance(data, list) and data and all(isinstance(item, _ARRAYS) for item in data):
        data = _of_arrays(data, name)
    elif not isinstance(data, (*_ARRAYS, tuple, Mapping)):
        return _of_examples(data, name)
    columns = map_leaves(partial(_as_tensor, name, dtype), data)
    counts = sorted({len(column) for column in tensors_in(columns)})
    if len(counts) != 1 or not counts[0]:
        raise InputError(f"the tensors of {name} must have the same number of rows, and some, not {counts}")
    return _Rows(counts[0], lambda rows: map_leaves(lambda column: column[torch.from_numpy(rows)], columns))


def _has_own_loop(loader: DataLoader[Any]) -> bool:
    """Whether its batches may be other than what its sampler, its data set and its `collate_fn` make."""
    methods = ("__iter__", "_get_iterator", "_index_sampler")
    return any(getattr(type(loader), name) is not getattr(DataLoader, name) for name in methods)


def steers_its_batches(data: Any) -> bool:
    """Whether they depend on a loader's own loop, or on `set_epoch`."""
    if isinstance(data, DataLoader) and _has_own_loop(data):
        return True
    return any(hasattr(part, "set_epoch") for part in _parts(data))


def _of_examples(data: Any, name: str) -> Feed:
    if not (isinstance(data, Sized) and hasattr(data, "__getitem__")) or isinstance(data, str) or hasattr(data, "iloc"):
        raise InputError(f"{name} must be tensors, a Dataset or a DataLoader, not a {type(data).__name__}")
    if not len(data):
        raise InputError(f"{name} has no examples")
    return _Rows(len(data), lambda rows: default_collate(_examples(data, rows.tolist())))


def _of_arrays(arrays: list[Any], name: str) -> Any:
    """They are examples, and are stacked. If they are too unlike for that, they are columns, as in a tuple."""
    if len({(array.shape, array.dtype) for array in arrays}) > 1:
        return arrays
    if len(arrays) in (2, 3) and arrays[0].ndim:
        raise InputError(
            f"{name} is a list of {len(arrays)} arrays of one shape, which could be examples or columns: "
            "stack examples into one tensor, or put columns in a tuple, as in (x, y)"
        )
    return torch.stack(arrays) if isinstance(arrays[0], torch.Tensor) else np.stack(arrays)


def _as_tensor(name: str, dtype: torch.dtype, column: Any) -> torch.Tensor:
    if isinstance(column, np.ndarray) and column.dtype.kind in "buif":
        column = torch.tensor(np.ascontiguousarray(column), dtype=dtype if column.dtype.kind == "f" else None)
    if not isinstance(column, torch.Tensor) or column.ndim == 0:
        raise InputError(f"each part of {name} must be a tensor or an array of numbers with rows, not {column!r:.60}")
    return column.detach()
