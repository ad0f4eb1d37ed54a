"""Whoever is rank 0 keeps the run folder. If that worker is lost, the next takes the folder over."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from es.core.errors import InputError, TrainingError, first_line
from es.core.protocols import Transport
from es.run.folder import RunFolder
from es.run.places import CURVES
from es.run.progress import Curves

_REMEMBERED = 16  # A lost keeper is at most one step behind, and so is each that is lost before it has taken over.
_TAKEOVER_SECONDS = 10.0  # for the lost keeper's lock to go


class Keeper:
    def __init__(self, path: Path, group: Transport, tensorboard: bool) -> None:
        self.path, self._group, self._tensorboard = path, group, tensorboard
        self._curves: Curves | None = None
        self._folder: RunFolder | None = None
        self._recent: deque[tuple[dict[str, Any], dict[str, Any] | None]] = deque(maxlen=_REMEMBERED)

    def make_new(self) -> None:
        """Make a folder that no other job has, by adding a number to the name if need be. A collective."""

        def make() -> bytes:
            path, numbers = self.path, itertools.count(2)
            while True:
                try:
                    path.mkdir(parents=True)
                    return os.fsencode(path)
                except OSError as error:
                    if not os.path.lexists(path):
                        raise InputError(f"cannot make the run folder {path}: {error.strerror}") from None
                path = Path(f"{self.path}-{next(numbers)}")

        self.path = Path(os.fsdecode(self._group.from_first(make)))

    def claim(self, check: Callable[[Path], None]) -> None:
        """Lock the folder, and let `check` refuse it. A collective."""
        workers = self._group.size

        def lock() -> bytes:
            self._folder = self._folder or RunFolder(self.path, _TAKEOVER_SECONDS * (self._group.size < workers))
            check(self.path)
            return b""

        self._group.from_first(lock)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Within it, a write that fails ends the run with the way to go on."""
        try:
            yield
        except OSError as error:
            cause = error.strerror or first_line(error)
            raise TrainingError(f"cannot write to {self.path}: {cause}. Mend that, and go on with --resume") from None

    def write(self, action: Callable[[RunFolder], object]) -> None:
        """Call `action` on rank 0 alone."""
        if self._group.rank == 0:
            with self.writing():
                action(self._folder or self._take_over())

    def log(self, row: dict[str, Any], entry: dict[str, Any] | None) -> None:
        self.write(lambda folder: folder.append(row, entry))
        self._recent.append((row, entry))
        if self._tensorboard:
            self.write(lambda _: self._draw(row))

    def cut(self, step: int) -> None:
        """The steps after this one will be logged again."""
        self.write(lambda folder: folder.cut(step))
        self._recent.clear()
        if self._curves is not None:
            self._curves.close()
            self._curves = None

    def _draw(self, row: dict[str, Any]) -> None:
        self._curves = self._curves or Curves(self.path / CURVES, row["step"])
        self._curves.add(row)

    def _take_over(self) -> RunFolder:
        self._folder = folder = RunFolder(self.path, _TAKEOVER_SECONDS)
        if self._recent:
            folder.cut(self._recent[0][0]["step"] - 1)
            for row, entry in self._recent:
                folder.append(row, entry)
        return folder

    def close(self) -> None:
        for opened in (self._curves, self._folder):
            if opened is not None:
                opened.close()
