"""Labelled examples from any kind of file, how they are split, and the recipe by which they were made."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from es.core.errors import InputError
from es.core.noise.philox import Key, Stream

CLASSES, REGRESSION = "classes", "regression"
MIN_EXAMPLES = 10
_MAX_VALIDATION = 5000
_SPLIT = Key(0, Stream.DATA, parameter=1)  # the splits are the same for every seed
_COMMON_ROWS, _COMMON_SHARE = 20, 0.01  # A common input fills more rows than the first, and than this share of them.
_OVER_CHANCE = 4  # An input that is so many times as common as its values make likely has been copied.
DISTINCT = 0.9  # the share of a counter's values that differ, as a few rows may be copies
_FEW_CLASSES = 10  # so many are believed, however few the examples
_MANY_CODES = 20  # More whole numbers than this are quantities, unless they count up from 0 or 1.
_ROWS_A_CLASS = 3  # With fewer on average, whole numbers are quantities.

NamedColumns = list[tuple[str, list[Any]]]


@dataclass(frozen=True)
class Recipe:
    """All that is needed to use a model on new data. It is saved with the weights: see docs/formats.md."""

    reads: str  # "arrays", "images" or "table"
    shape: list[int]  # of one input
    classes: list[Any] | None  # what each output stands for. None for a regression.
    values: int = 1  # that a regression predicts
    table: dict[str, Any] | None = None
    levels: dict[str, list[float]] | None = None  # of images: black and white, for "integer" and "float" pixels
    counters: list[int] | None = None  # of arrays: the columns that the model ignores


class Examples(NamedTuple):
    inputs: Callable[[np.ndarray], np.ndarray]  # of the examples with these numbers
    y: np.ndarray  # int64 [examples] for classes, or float32 [examples, values]
    splits: dict[str, np.ndarray]
    recipe: Recipe
    checksum: int
    notes: Sequence[str] = ()  # for the user
    are_on_disk: bool = False  # so that `inputs` is slow


class Inputs(NamedTuple):
    """Some examples to predict for."""

    x: np.ndarray
    names: NamedColumns  # that say which they are


def split(count: int, test: int = 0, validation: int = 0, keys: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """The examples' numbers. After the first `count` come any that were given for the test, and then for validation.

    Where none were given, a fifth is held out for the test, and a tenth for validation.
    `keys` has one value for each example, and equal values for equal inputs. Those stay in one split, so a copy of an
    example that was given as held out is in no other. If too little is then left to train on, none counts as given.
    """
    total = count + test + validation
    firsts = np.arange(total) if keys is None else _first_copies(keys)
    distinct = np.flatnonzero(firsts[:count] == np.arange(count))
    distinct = distinct[~np.isin(distinct, firsts[count:])]
    if keys is not None and len(distinct) < MIN_EXAMPLES and total > count:
        return split(count, keys=keys[:count])

    def with_copies(chosen: np.ndarray) -> np.ndarray:
        if len(distinct) == total:
            return chosen
        ranks = np.full(total, total)
        ranks[chosen] = np.arange(len(chosen))
        rows = np.flatnonzero(ranks[firsts] < total)
        return rows[np.argsort(ranks[firsts[rows]], kind="stable")]

    rest = distinct[_SPLIT.permutation(len(distinct))]
    splits = {"validation": np.arange(count + test, total), "test": np.arange(count, count + test)}
    for name, size in ("test", len(rest) // 5), ("validation", min(len(rest) // 10, _MAX_VALIDATION)):
        if not len(splits[name]):
            splits[name], rest = with_copies(rest[:size]), rest[size:]
    return {"train": with_copies(rest)} | splits


def _first_copies(keys: np.ndarray) -> np.ndarray:
    """For each example, the number of the first that has its key. Too few keys to be split count as all different."""
    if not MIN_EXAMPLES <= len(np.unique(keys, return_counts=True)[0]) < len(keys):
        return np.arange(len(keys))
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[groups]


def spread_common(keys: np.ndarray, y: np.ndarray, columns: Iterable[np.ndarray]) -> tuple[np.ndarray, list[str]]:
    """Give each row of a very common input a key of its own, so that it is in every split. Also returns a note.

    New data will have such an input too, so the model has to see it. Its rows must not be mere copies: either their
    labels differ, or its values in the `columns` would occur together about so often by chance.
    """
    distinct, counts = np.unique(keys, return_counts=True)
    common = [np.flatnonzero(keys == key) for key in distinct[counts > max(_COMMON_ROWS, _COMMON_SHARE * len(keys))]]
    likely = np.full(len(common), float(len(keys)))
    for values in columns if common else ():
        _, places, repeats = np.unique(values, return_inverse=True, return_counts=True)
        likely *= [repeats[places[rows[0]]] / len(keys) for rows in common]
    is_spread = np.full(len(keys), len(distinct) < MIN_EXAMPLES)
    for rows, expected in zip(common, likely, strict=True):
        is_spread[rows] |= (y[rows] != y[rows[0]]).any() or len(rows) < _OVER_CHANCE * expected
    if not is_spread.any():
        return keys, []
    groups = np.where(is_spread, -1 - np.arange(len(keys)), np.searchsorted(distinct, keys))
    return groups, [f"examples with a common input, which is both trained on and held out: {is_spread.sum():,}"]


def originals(keys: np.ndarray) -> np.ndarray | None:
    """The first row of each input, where there are many inputs and copies of them would hide a counter."""
    if not _COMMON_ROWS < len(np.unique(keys, return_counts=True)[0]) < DISTINCT * len(keys):
        return None
    return np.sort(np.unique(keys, return_index=True)[1])


def is_counter(values: np.ndarray) -> bool:
    """Whole numbers that hardly repeat, and either follow the order of the rows or are evenly spaced.

    They would give away the labels of a sorted file.
    """
    least = DISTINCT * len(values)
    if float(np.nanmax(values)) - float(np.nanmin(values)) + 1 < least or (values > np.floor(values)).any():
        return False
    values = values[~np.isnan(values)].astype(np.float64)
    steps, spaces = np.diff(values), np.diff(np.unique(values))
    if len(spaces) + 1 < least:
        return False
    are_even = (spaces == spaces.min()).sum() > len(spaces) / 2 + 5  # more than chance gives a short column
    return bool(are_even or (steps >= 0).all() or (steps <= 0).all())


def are_mostly_single(classes: int, examples: int) -> bool:
    return classes > max(_FEW_CLASSES, examples / 2)


def are_classes(labels: np.ndarray, examples: int, what: str) -> bool:
    """`labels` are the different numbers of a column, sorted. In doubt, only an integer type says that they are."""
    count = len(labels)
    if (labels != labels.round()).any():
        return False
    if count <= _FEW_CLASSES:
        return True
    are_numbered = labels[0] in (0, 1) and labels[-1] <= 1.1 * count  # a few classes may have no example
    if examples < _ROWS_A_CLASS * count or (count > _MANY_CODES and not are_numbered):
        return False
    if labels.dtype.kind == "f":
        raise InputError(
            f"{what} has {count:,} different whole numbers from {labels[0]:.0f} to {labels[-1]:.0f} in {examples:,} "
            "rows, which may be quantities or classes: give --kind regression or --kind classes"
        )
    return True
