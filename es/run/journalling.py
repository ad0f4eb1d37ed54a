"""ALIAS: import Trainer from es.trainer instead, and delete this file."""

from typing import Any

from es.trainer import Trainer


class JournallingTrainer(Trainer):  # ALIAS
    def measure(self, batch: Any, outlook: Any = None) -> None:
        if outlook is not None:
            self.strategy.outlook = outlook  # type: ignore[attr-defined]
        super().measure(batch)
