"""What a run needs of a trainer. ES and the backprop baseline each have a `Learner`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from torch import nn


class Learner(ABC):
    """All workers make the same calls, so any of them may be a collective."""

    keeps_journal = False  # If it does, it also has `journal_header`, `entry` and `redo`.

    @abstractmethod
    def prepare(self, batch: Any) -> str:
        """Refuse what the first step would. Returns a few words on the trainer, for the user."""

    @abstractmethod
    def step(self, batch: Any, lr_factor: float) -> dict[str, Any]:
        """A row of metrics, with at least `loss`, `evaluations`, `bytes_sent` and `phase_seconds`.

        It must leave the workers' agreed status in the transport's `status`.
        """

    @abstractmethod
    def state(self, folder: Path) -> dict[str, Any]:
        """What a checkpoint in `folder` holds. Under "files" it may give the checksums of more files there."""

    @abstractmethod
    def restore(self, state: dict[str, Any], folder: Path) -> None: ...

    @abstractmethod
    def model(self) -> nn.Module | None:
        """The whole model, at least on rank 0."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """What the summary says of this trainer in particular."""

    def journal_header(self) -> dict[str, Any]:
        """The journal's first line. Only rank 0 calls."""
        raise NotImplementedError

    def entry(self) -> dict[str, Any] | None:
        """All that the last update read."""
        return None

    def redo(self, entry: dict[str, Any], batch: Any) -> None:
        """Take a step again from its entry."""
        raise NotImplementedError
