"""Pools of workers, each of which takes a new point as soon as it is free. An asynchronous search evaluates on one."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from es.core import errors
from es.core.errors import InputError, TrainingError, first_line
from es.search.folder import Evaluate, Outcome

if TYPE_CHECKING:
    from es.distributed.transport import Transport


class Pool:
    """This class has one worker, which evaluates while it is waited for."""

    size = 1

    def __init__(self, evaluate: Evaluate) -> None:
        self._evaluate = evaluate
        self.running: dict[Any, np.ndarray] = {}  # the points that have been started and not yet collected

    def start(self, row: np.ndarray) -> None:
        """Call it only while fewer than `size` are running."""
        self.running[0] = row

    def collect(self) -> tuple[np.ndarray, Outcome]:
        """Wait for any point to end."""
        row = self.running.pop(0)
        return row, self._outcome(row)

    def close(self) -> None:
        """Give up on the points that are running."""

    def _outcome(self, row: np.ndarray) -> Outcome:
        return dict(self._evaluate(row[None], range(1)))[0]


class Ranks(Pool):
    """The ranks of an MPI job. Each evaluates in its main thread, and a second thread of rank 0 runs the search.

    That thread sends each rank its points and the search's news. A rank answers a point with its outcome, and with
    whether its callback has asked to stop.
    """

    def __init__(self, evaluate: Evaluate, transport: Transport) -> None:
        super().__init__(evaluate)
        self.size, self.is_called_off = transport.size, False
        self._rank = transport.rank
        self._orders, self._answers = transport.mailbox(), transport.mailbox()

    def start(self, row: np.ndarray) -> None:
        rank = max(set(range(self.size)) - self.running.keys())
        self.running[rank] = row
        self._orders.send(rank, ["point", row.tolist()])

    def collect(self) -> tuple[np.ndarray, Outcome]:
        rank, (kind, content) = self._answers.receive()
        _raise_if_error(kind, content)
        is_called_off, numbers, *rest = content
        self.is_called_off |= is_called_off
        return self.running.pop(rank), Outcome(np.array(numbers), *rest)

    def announce(self, kind: str, content: Any) -> None:
        """Tell every rank, and wait for none."""
        for rank in range(self.size):
            self._orders.send(rank, [kind, content])

    def serve(self, search: Callable[[], Any], on_news: Callable[[Any], Any]) -> Any:
        """All ranks must call. Returns what `search` does on rank 0, by way of JSON."""
        leader = threading.Thread(target=self._lead, args=[search], daemon=True)
        if self._rank == 0:
            leader.start()
        try:
            return self._follow(on_news)
        finally:
            if self._rank == 0:
                leader.join()

    def _lead(self, search: Callable[[], Any]) -> None:
        try:
            self.announce("end", search())
        except Exception as error:
            self.announce("error", _described(error))
        else:
            self._orders.flush()

    def _follow(self, on_news: Callable[[Any], Any]) -> Any:
        is_called_off = False
        try:
            for kind, content in iter(lambda: self._orders.receive()[1], None):
                if kind == "news":
                    is_called_off = is_called_off or bool(on_news(content))
                elif kind == "point":
                    numbers, *rest = self._outcome(np.array(content))
                    self._answers.send(0, ["outcome", [is_called_off, numbers.tolist(), *rest]])
                else:
                    break
        except BaseException as error:
            self._answers.send(0, ["error", _described(error)])
            raise
        _raise_if_error(kind, content)
        return content


def _described(error: BaseException) -> list[str]:
    """The name of the error that all ranks raise, and its words."""
    if type(error).__module__ == errors.__name__:
        return [type(error).__name__, str(error)]
    return [TrainingError.__name__, f"a worker has raised {type(error).__name__}: {first_line(error)}"]


def _raise_if_error(kind: str, content: Any) -> None:
    if kind == "error":
        raise getattr(errors, content[0], InputError)(content[1])
