"""Progress on standard error: a bar for a terminal, and a plain line now and then for a log."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Mapping

from tqdm import tqdm

_LINE_SECONDS = 5.0


def in_words(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())


class Progress:
    """`style` is "bar", "lines" or "none". Only the worker for which `speaks()` holds shows anything."""

    def __init__(self, style: str, speaks: Callable[[], bool], maximize: bool) -> None:
        self._style, self._speaks, self._word = style, speaks, "reward" if maximize else "loss"
        self._bar: tqdm | None = None
        self._first: tuple[float, float] | None = None  # (seconds, spent) at the first update
        self._line, self._printed_at = "", -_LINE_SECONDS

    def update(self, step: int, seconds: float, spent: float, loss: float, rate: float, extra: str) -> None:
        """`spent` is the share of the budget, and `rate` is in evaluations a second."""
        if self._style == "none" or not self._speaks():
            return
        self._first = self._first or (seconds, spent)
        gained = spent - self._first[1]
        left = tqdm.format_interval((1 - spent) * (seconds - self._first[0]) / gained) if gained > 0 else "?"
        self._line = f"step {step}, {self._word} {loss:.4g}, {rate:,.0f} evaluations/s, {left} left{extra}"
        if self._style == "bar":
            if self._bar is None:
                columns = shutil.get_terminal_size().columns - 1  # under mpirun our own stream is a pipe
                self._bar = tqdm(total=1.0, ncols=columns, miniters=0, bar_format="{percentage:3.0f}%|{bar}| {desc}")
            self._bar.set_description_str(self._line, refresh=False)
            self._bar.update(min(spent, 1.0) - self._bar.n)
        elif seconds - self._printed_at >= _LINE_SECONDS:
            self._printed_at = seconds
            self._print()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._print()

    def _print(self) -> None:
        if self._style == "lines" and self._line:
            print(self._line, file=sys.stderr, flush=True)
        self._line = ""
