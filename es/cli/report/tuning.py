"""What a sweep's trials found, as it is kept in their folder."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from es.core.errors import InputError, first_line
from es.core.files import read_text, write_atomically
from es.core.settings import FORMAT

_MAX_BYTES = 2**26


@dataclass
class Trial:
    values: dict[str, Any]  # of the settings that are tuned
    score: float | None  # None if it failed, diverged or broke its cost limit
    folder: str


@dataclass
class Tuning:
    """One choice among trials."""

    subject: str  # the runs that it is for, in words
    metric: str
    higher: bool  # is better
    trials: list[Trial]  # the best first

    @property
    def verdict(self) -> str:
        winner = self.trials[0]
        if winner.score is None:
            return f"{self.subject}: every trial failed, diverged or broke its cost limit"
        words = f"{self.subject}: {in_words(winner.values)} won, with validation {self.metric} {winner.score:.4g}"
        if edges := [name for name in winner.values if self._is_at_an_end(name)]:
            words += f". The winning {' and '.join(edges)} is at an end of its list, so a better one may lie beyond"
        return words

    def _is_at_an_end(self, name: str) -> bool:
        values = [trial.values[name] for trial in self.trials]
        are_numbers = all(isinstance(value, int | float) for value in values)
        return are_numbers and len(set(values)) > 2 and values[0] in (min(values), max(values))

    def rows(self) -> list[list[str]]:
        """The first is the header."""
        scores = ["failed" if trial.score is None else f"{trial.score:.4g}" for trial in self.trials]
        return [["Trial", f"Validation {self.metric}", "Folder"]] + [
            [in_words(trial.values), score, trial.folder] for trial, score in zip(self.trials, scores, strict=True)
        ]


def in_words(values: dict[str, Any]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in values.items())


def write_tunings(path: Path, tunings: Iterable[Tuning]) -> None:
    table = {"format": FORMAT, "tunings": list(map(dataclasses.asdict, tunings))}
    write_atomically(path, (json.dumps(table, indent=1) + "\n").encode())


def read_tunings(path: Path) -> list[Tuning]:
    text = read_text(path, _MAX_BYTES)
    try:
        stored = json.loads(text)["tunings"]
        tunings = [Tuning(**one | {"trials": [Trial(**trial) for trial in one["trials"]]}) for one in stored]
        return [tuning for tuning in tunings if tuning.verdict and tuning.rows()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {first_line(error)}") from None
