"""Holding back Ctrl-C while weights are half written."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps these calls in enums, at ten times the cost
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_NUMBERS = (int(signal.SIGINT), int(signal.SIGTERM))


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Python's handlers of SIGINT and SIGTERM, which may raise, run only at its end."""
    handlers = {}
    arrived: list[tuple[int, Any]] = []
    if threading.current_thread() is threading.main_thread():  # No other runs handlers.
        for number in _NUMBERS:
            if callable(_signal.getsignal(number)):
                handlers[number] = _signal.signal(number, lambda *call: arrived.append(call))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        for number, frame in dict(arrived).items():
            handlers[number](number, frame)
