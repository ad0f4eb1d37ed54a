"""Letting Ctrl-C through only between calls of the loss.

An exception at a random place can leave torch's stacks of modes and transforms out of order, or a member in the module.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps these calls in enums, at ten times the cost
import threading
from typing import Any, Self


class CtrlC:
    """Within it, Ctrl-C waits for `let_through` or the end. A second one does not, as the loss may hang."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._is_waiting = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread() and callable(_signal.getsignal(_signal.SIGINT)):
            self._handler = _signal.signal(_signal.SIGINT, self._arrive)
        return self

    def __exit__(self, *_: object) -> None:
        if _signal.getsignal(_signal.SIGINT) == self._arrive:
            _signal.signal(_signal.SIGINT, self._handler)
        if self._is_waiting:
            self._is_waiting = False
            _signal.raise_signal(_signal.SIGINT)

    def _arrive(self, *_: object) -> None:
        if self._is_waiting:
            self.__exit__()
            _signal.raise_signal(_signal.SIGINT)
        else:
            self._is_waiting = True

    def let_through(self) -> None:
        if self._is_waiting:
            self.__exit__()
            self.__enter__()
