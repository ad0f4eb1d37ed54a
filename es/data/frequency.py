"""Accuracy on the test, by how often each class or answer occurs in the training data."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_MOST_NAMED = 100  # Of more, those that are equally common share a row.


class Frequencies:
    """A task's `evaluate` notes which of the test's examples were right, so that no second pass is needed."""

    def __init__(self, counts: Mapping[Any, int], test: Iterable[Any]) -> None:
        self._counts = Counter(counts)
        self._test = list(test)
        self._right: Sequence[float] = ()

    def note(self, right: Sequence[float]) -> None:
        """Scores that are not all 0 or 1 are no accuracy."""
        self._right = right if set(right) <= {0, 1} else ()

    def rows(self) -> list[dict[str, Any]]:
        """The summary's `by_frequency` for the last test, the rarest first."""
        are_named = len(set(self._test)) <= _MOST_NAMED
        groups = defaultdict(list)
        for label, right in zip(self._test, self._right, strict=False):
            groups[self._counts[label], str(label) if are_named else None].append(right)
        return [
            {"name": name, "in_training": count, "tested": len(scores), "accuracy": statistics.fmean(scores)}
            for (count, name), scores in sorted(groups.items())
        ]
