"""A trainer whose steps can be written to a journal, and taken again from it."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np

from es.evaluation.evaluator import Plan
from es.observations import Tally
from es.trainer import Trainer


class JournallingTrainer(Trainer):
    def entry(self) -> dict[str, Any]:
        """The journal's line for the last step: all that its update read. See docs/formats.md."""
        (losses, observed), plan = self._read, self._evaluator.plan
        entry: dict[str, Any] = {"step": self.strategy.generation, **self.strategy.controls()}
        if losses is not None and plan is not None:
            entry |= {losses.dtype.name: _to_text(losses.astype(losses.dtype.newbyteorder("<")).tobytes())}
            entry |= {"plan": list(vars(plan).values())} | ({"observed": _to_text(observed)} if observed else {})
        return entry

    def redo(self, entry: dict[str, Any], batch: Any = ...) -> None:
        """Take a step again from its `entry`. Without the `batch`, running statistics stay as they are.

        `ActivityES` journals no returns, which are many, and so has to evaluate again.
        """
        for name in self.strategy.controls():
            setattr(self.strategy, name, entry[name])
        if self._prober is not None:
            self.step(batch)
            return
        population, kind = self.strategy.ask(), "float32" if "float32" in entry else "float64"
        self._evaluator.adopt(Plan(*entry["plan"]))
        if batch is not ...:
            self._evaluator.advance_buffers(population, batch)
        Tally(self.strategy.space.module).absorb(base64.b64decode(entry.get("observed", "")))
        self.strategy.tell(population, np.frombuffer(base64.b64decode(entry[kind]), np.dtype(kind).newbyteorder("<")))


def _to_text(data: bytes) -> str:
    return base64.b64encode(data).decode()
