"""Making a loader's batches from their indices: in this process, or ahead of time in the loader's workers."""

from __future__ import annotations

import fcntl
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import tee
from multiprocessing import reduction, resource_tracker
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate, get_worker_info

from es.core.batches import to_device
from es.core.noise.philox import Key
from es.core.scopes import seeded
from es.data.settings import USER_MODULE, run_user_file

Request = tuple[Key, Any]  # for a batch: the generators' key, and its indices
_OPTIONS = ("num_workers", "prefetch_factor", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context")
_STOPS = {signal.SIGINT, signal.SIGUSR1, *([signal.SIGTERM] if sys.platform == "linux" else [])}


class Fetcher(Dataset[Any]):
    """A loader without its samplers. An item is a whole batch."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        self._have_workers_failed = False

    def __getstate__(self) -> dict[str, Any]:
        """For a worker that is spawned. It runs the user's files first, and can then find the classes in them."""
        files = [_UserFile(sys.modules[name].__file__) for name in sys.modules if name.startswith(USER_MODULE)]
        size = None if self.loader.batch_sampler is None else 1
        return {"files": files, "loader": DataLoader(self.loader.dataset, size, collate_fn=self.loader.collate_fn)}

    def __getitem__(self, request: Request) -> Any:
        key, indices = request
        with seeded(key):
            return self.fetch(indices)

    def fetch(self, indices: Any) -> Any:
        """The batch that the loader would make of these."""
        dataset: Any = self.loader.dataset
        collate: Any = self.loader.collate_fn
        if self.loader.batch_sampler is None:
            return collate(dataset[indices])
        if type(dataset) is TensorDataset and collate is default_collate:
            return [rows_at(column, np.array(indices, np.int64)) for column in dataset.tensors]
        many = getattr(dataset, "__getitems__", None)
        return collate(many(indices) if many else [dataset[index] for index in indices])

    def fetch_all(self, requests: Iterable[Request]) -> Generator[Any]:
        """In order. Workers read the `requests` ahead, and end when this is closed. If they fail, it does without."""
        ahead, wanted = tee(requests)
        with closing(self._from_workers(ahead)) as batches:
            while self.loader.num_workers and not self._have_workers_failed and (request := next(wanted, None)):
                try:
                    batch = next(batches)
                except Exception as error:
                    batch = self[request]  # If the data are at fault, this raises too.
                    self._have_workers_failed = True
                    cause = str(error).strip().rpartition("\n")[2]  # It ends a worker's traceback.
                    logging.getLogger("seedwise").warning("seedwise: the loader's workers are not used: %s", cause)
                yield batch
        del ahead  # It would keep all later requests.
        yield from map(self.__getitem__, wanted)

    def _from_workers(self, requests: Iterable[Request]) -> Generator[Any]:
        options = {name: getattr(self.loader, name) for name in _OPTIONS}
        if multiprocessing.get_start_method(allow_none=True) in (None, multiprocessing.get_all_start_methods()[0]):
            options["multiprocessing_context"] = self.loader.multiprocessing_context or "fork"  # It needs no guard.
        loader = DataLoader(self, None, sampler=requests, collate_fn=_Pickled, **options)
        with our_workers(loader):
            batches: Any = start_epoch(loader)
        try:
            yield from batches
        finally:
            batches._shutdown_workers()  # Torch waits for the last reference to go, and a traceback holds one.


class _UserFile(str):
    def __reduce__(self) -> tuple[Any, ...]:
        return run_user_file, (Path(self),)


class _Pickled:
    """It arrives as the batch. Torch pickles in a thread whose errors nobody hears, and would wait for ever."""

    def __init__(self, batch: Any) -> None:
        self._data = bytes(reduction.ForkingPickler.dumps(batch))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


def rows_at(column: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """`column[rows]`. Whole rows that lie together are copied four times as fast by `index_select`."""
    index = to_device(torch.from_numpy(rows), column.device)
    return column.index_select(0, index) if column.ndim > 1 and column.is_contiguous() else column[index]


@contextmanager
def our_workers(loader: DataLoader[Any]) -> Iterator[None]:
    """Workers that the loader starts within it keep the batches in order, and live as long as the run."""
    usual = loader.in_order, loader.worker_init_fn
    loader.in_order, loader.worker_init_fn = True, partial(_start_worker, loader.worker_init_fn)
    try:
        yield
    finally:
        loader.in_order, loader.worker_init_fn = usual


def start_epoch(loader: DataLoader[Any]) -> Iterator[Any]:
    """`iter(loader)`. Its workers inherit blocked signals, which a fork server would pass on to the user's too."""
    method = loader.num_workers and (loader.multiprocessing_context or multiprocessing).get_start_method()
    if method == "spawn":
        resource_tracker.ensure_running()  # Its start unblocks them.
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS if method in ("fork", "spawn") else ())
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)


def _start_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    """Terminals and schedulers signal every process, and a run that is asked to stop may need another batch."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    if sys.platform == "linux":
        _reopen_files()
        threading.Thread(target=_end_with_parent, daemon=True).start()
    info: Any = get_worker_info()
    if isinstance(info.dataset, Fetcher):
        object.__setattr__(info, "dataset", info.dataset.loader.dataset)  # The user's code looks for its own there.
    if users_own is not None:
        users_own(number)


def _reopen_files() -> None:
    """Forked processes share their place in each open file, and would read one another's examples."""
    for link in list(Path("/proc/self/fd").glob("*")):
        with suppress(OSError):
            shared = int(link.name)
            mode = fcntl.fcntl(shared, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            if shared > 2 and link.is_file() and not mode & os.O_WRONLY:
                own = os.open(link, mode)
                os.lseek(own, os.lseek(shared, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, shared, os.get_inheritable(shared))
                os.close(own)


def _end_with_parent() -> None:
    """Or at its SIGTERM. Torch's own watch takes seconds, in which a worker would hold a killed run's folder."""
    parent: Any = multiprocessing.parent_process()
    while parent.is_alive():
        if (sent := signal.sigtimedwait([signal.SIGTERM], 0.1)) and sent.si_pid == parent.pid:
            break
    os._exit(0)
