"""A trainer whose steps can be written to a journal, and taken again from it."""

from __future__ import annotations

from typing import Any

from es.strategies.auto.measure import Outlook
from es.trainer import Trainer


class JournallingTrainer(Trainer):
    def measure(self, batch: Any, outlook: Outlook) -> None:
        self._measure(batch, outlook)

    def entry(self) -> dict[str, Any]:
        """The journal's line for the last step. See docs/formats.md."""
        return {"step": self.strategy.generation, **self.strategy.controls(), **self._engine.entry()}

    def checkpoint_state(self, with_frozen: bool) -> dict[str, Any]:
        return self._checkpoint_state(with_frozen)

    def redo(self, entry: dict[str, Any], batch: Any = ...) -> None:
        """Take a step again from its `entry`. Without the `batch`, running statistics stay as they are."""
        if self._engine.keeps_numbers:
            self._replica.redo(entry, batch)
        else:
            self._replica.set_controls(entry)
            self.step(batch)
