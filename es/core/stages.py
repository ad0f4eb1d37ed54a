"""Progress through the long waits that are not training steps, such as loading and validating.

A command turns it on with `shown`. A library call shows nothing.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
_QUIET_SECONDS = 1.0  # A shorter stage is not shown.
_LINE_SECONDS = 5.0
_styles: list[Callable[[], str]] = [lambda: "none"]


@contextmanager
def shown(style: str, speaks: Callable[[], bool]) -> Iterator[None]:
    """`style` is "bar", "lines" or "none". Only the worker for which `speaks()` holds shows anything."""
    _styles.append(lambda: style if speaks() else "none")
    try:
        yield
    finally:
        _styles.pop()


def shown_alone() -> AbstractContextManager[None]:
    """For a command that has no workers and no --progress."""
    return shown("bar" if sys.stderr.isatty() else "lines", lambda: True)


def announce(stage: str) -> None:
    """For a wait that has no parts to count."""
    if _styles[-1]() != "none":
        tqdm.write(stage, file=sys.stderr)


def counted(stage: str, parts: Collection[T]) -> Iterator[T]:
    """The parts, with a bar or a line now and then."""
    style = _styles[-1]()
    if style == "bar":
        yield from tqdm(parts, desc=stage, leave=False, delay=_QUIET_SECONDS)
        return
    due = time.monotonic() + _QUIET_SECONDS
    for done, part in enumerate(parts):
        if style == "lines" and time.monotonic() >= due:
            due = time.monotonic() + _LINE_SECONDS
            print(f"{stage}: {done / len(parts):.0%}", file=sys.stderr, flush=True)
        yield part
