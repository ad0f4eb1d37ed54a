"""From one number a column to the model's inputs. This is the preprocessing that is saved with the model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from es.data.tables.columns import CATEGORY, Column


@dataclass(frozen=True)
class Feature:
    """A column that the model reads. See docs/formats.md."""

    name: str
    kind: str
    has_gaps: bool  # An input then says whether its cell is empty.
    mean: float = 0.0
    deviation: float = 0.0  # 0 if it has only one value
    periods: list[float] = field(default_factory=list)  # of a date's cycles
    categories: list[str] = field(default_factory=list)
    notation: str | None = None  # in which training read its numbers or dates
    first_year: int | None = None  # of the hundred that two digits stand for

    def standardised(self, values: np.ndarray, origin: float = 0.0) -> np.ndarray:
        """`values` count from `origin`."""
        return (values - (self.mean - origin)) * (self.deviation and 1 / self.deviation)

    def blocks(self, column: Column) -> Iterator[np.ndarray]:
        if self.kind == CATEGORY:
            return column.drained(column.places_among(self.categories, self.has_gaps))
        return map(self.standardised, column.drained())


def as_rows(features: Sequence[Feature], columns: Sequence[Column], kept: np.ndarray) -> np.ndarray:
    """What an `Encoder` takes, for the rows where `kept` is true. The columns are used up as these grow."""
    rows = np.empty((kept.sum(), len(features)), np.float32)
    rest = rows
    for parts in zip(*map(Feature.blocks, features, columns), strict=True):
        wanted, kept = np.split(kept, [len(parts[0])])
        filled, rest = np.split(rest, [wanted.sum()])
        filled[:] = np.array(parts, np.float32).T[wanted]
        pa.default_memory_pool().release_unused()
    return rows


class Encoder:
    """Takes rows of standardised quantities and numbers of categories, where column `places[i]` is for feature i.

    A table is kept in that form, and only a batch is widened by the inputs for gaps, cycles and categories.
    """

    def __init__(self, features: Sequence[Feature], places: Sequence[int]) -> None:
        placed = list(zip(places, features, strict=True))
        self._quantities = [place for place, feature in placed if feature.kind != CATEGORY]
        self._gappy = [place for place, feature in placed if feature.has_gaps]
        self._dates = [(place, feature) for place, feature in placed if feature.periods]
        self._coded = [place for place, feature in placed for _ in feature.categories]
        self._codes = np.array([code for feature in features for code in range(len(feature.categories))], np.float32)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        parts = [rows[:, self._quantities], np.isnan(rows[:, self._gappy]), rows[:, self._coded] == self._codes]
        for place, date in self._dates:
            days = rows[:, [place]].astype(np.float64) * date.deviation + date.mean
            angles = 2 * math.pi * (days / date.periods % 1)
            # Rounded, because the last bit of a sine depends on the processor, and workers must have the same batch.
            parts += [np.sin(angles).round(3), np.cos(angles).round(3)]
        return np.nan_to_num(np.concatenate(parts, 1, dtype=np.float32), copy=False)
