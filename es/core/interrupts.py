"""Holding back Ctrl-C. An exception at a random place can leave weights half written, or torch's modes out of order."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps these calls in enums, at ten times the cost
import threading
from typing import Any, Self


class Uninterrupted:
    """Within it, Python's handlers of SIGINT and SIGTERM, which may raise, wait for `let_through` or the end.

    Around code that `may_hang`, such as a user's loss, a second signal does not wait.
    """

    def __init__(self, may_hang: bool = False) -> None:
        self._may_hang = may_hang
        self._handlers: dict[int, Any] = {}
        self._waiting: list[int] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other runs handlers.
            for number in (_signal.SIGINT, _signal.SIGTERM):
                if callable(_signal.getsignal(number)):
                    self._handlers[number] = _signal.signal(number, self._arrive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._arrive:
                _signal.signal(number, handler)
        waiting, self._waiting = self._waiting, []
        for number in waiting:
            _signal.raise_signal(number)

    def _arrive(self, number: int, frame: object) -> None:
        self._waiting.append(number)
        if self._may_hang and len(self._waiting) > 1:
            self.__exit__()

    def let_through(self) -> None:
        if self._waiting:
            self.__exit__()
            self.__enter__()
