"""Making a loader's batches from their indices: in this process, or ahead of time in the loader's workers."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate, get_worker_info

from es.core.batches import to_device
from es.core.noise.philox import Key
from es.core.scopes import seeded
from es.data.settings import USER_MODULE, run_user_file

_WORKER_OPTIONS = ("num_workers", "prefetch_factor", "pin_memory", "timeout", "multiprocessing_context")


class Fetcher(Dataset[Any]):
    """A loader without its samplers. An item is a whole batch, asked for by the generators' key and its indices."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        # A worker that is spawned unpickles these first, and can then find the classes in them.
        self._files = [_UserFile(sys.modules[name].__file__) for name in sys.modules if name.startswith(USER_MODULE)]
        self.dataset: Any = loader.dataset
        self._collate: Any = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None

    def __getitem__(self, request: tuple[Key, Any]) -> Any:
        key, indices = request
        with seeded(key):
            return self.fetch(indices)

    def fetch(self, indices: Any) -> Any:
        """The batch that the loader would make of these."""
        if not self._is_batched:
            return self._collate(self.dataset[indices])
        if type(self.dataset) is TensorDataset and self._collate is default_collate:
            return [rows_at(column, np.array(indices, np.int64)) for column in self.dataset.tensors]
        many = getattr(self.dataset, "__getitems__", None)
        return self._collate(many(indices) if many else [self.dataset[index] for index in indices])


class _UserFile(str):
    def __reduce__(self) -> tuple[Any, ...]:
        return run_user_file, (Path(self),)


def rows_at(column: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """`column[rows]`. Whole rows that lie together are copied four times as fast by `index_select`."""
    index = to_device(torch.from_numpy(rows), column.device)
    return column.index_select(0, index) if column.ndim > 1 and column.is_contiguous() else column[index]


def fetch_all(loader: DataLoader[Any], requests: Iterable[tuple[Key, Any]]) -> Generator[Any]:
    """The `Fetcher`'s items, in order. Workers read the `requests` ahead, and end when this is closed."""
    if not loader.num_workers:
        yield from map(Fetcher(loader).__getitem__, requests)
        return
    options = {name: getattr(loader, name) for name in _WORKER_OPTIONS}
    start = partial(start_worker, loader.worker_init_fn)
    batches: Any = iter(
        DataLoader(Fetcher(loader), None, sampler=requests, collate_fn=as_it_is, worker_init_fn=start, **options)
    )
    try:
        yield from batches
    finally:
        batches._shutdown_workers()  # Torch waits for the last reference to go, and a traceback holds one.


def as_it_is(batch: Any) -> Any:
    return batch


def start_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    """A `worker_init_fn`. A run that is asked to stop may need another batch, so its signals must not end a worker."""
    os.setpgid(0, 0)  # Terminals and mpirun signal a whole group,
    for stop in (signal.SIGINT, signal.SIGUSR1):  # and Slurm every process.
        signal.signal(stop, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    info: Any = get_worker_info()
    if isinstance(info.dataset, Fetcher):
        object.__setattr__(info, "dataset", info.dataset.dataset)  # The user's code looks for its own there.
    if users_own is not None:
        users_own(number)


def _end_with_parent() -> None:
    """Torch's own watch takes seconds, in which the worker would hold the lock of a killed run's folder."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(0)
