"""What a data set's `y` asks for: classes, or a regression."""

from __future__ import annotations

from typing import Any

import numpy as np

from es.core.errors import InputError

CLASSES, REGRESSION = "classes", "regression"
FEW_CLASSES = 10  # so many are believed, however few the examples
_MANY_CODES = 20  # More whole numbers than this are quantities, unless they count up from 0 or 1.
_ROWS_A_CLASS = 3  # With fewer on average, whole numbers are quantities.
_FLOAT_CLASSES = 100  # the most, under rules 1 and 2


def read(y: np.ndarray, given: int, name: str, rules: int, kind: str | None) -> tuple[np.ndarray, list[Any] | None]:
    """Class numbers, and the sorted labels that they stand for. For a regression [examples, values] and None.

    The rows from `given` on are those of `y_test`. From `rules` 2, one-hot rows are classes, and a class that only
    the test has is refused. From rules 3, a column of numbers is judged as a table's is.
    """
    check = rules > 1
    if y.dtype.kind not in "buifUS" or y.ndim > 2 or y.size == 0 or (y.dtype.kind in "US" and y.size != len(y)):
        raise InputError(f"{name}: y must be a label or a row of numbers an example, not {y.dtype}{list(y.shape)}")
    y = y.reshape(len(y), -1)
    if kind == REGRESSION:
        if y.dtype.kind in "US":
            raise InputError(f"{name}: y holds text, so it cannot be the target of --kind regression")
        return y.astype(np.float32), None
    if y.shape[1] == 1:
        labels, numbers = np.unique(y[:, 0], return_inverse=True)
        if kind is None and not _column_holds_classes(labels, len(y), name, rules):
            return y.astype(np.float32), None
    elif check and _is_one_hot(y):
        labels = np.arange(y.shape[1])
        numbers = y.argmax(1)
    elif kind == CLASSES:
        raise InputError(f"{name}: y has {y.shape[1]} columns that are not one-hot, so they cannot be --kind classes")
    else:
        return y.astype(np.float32), None

    if (numbers == numbers[0]).all():
        raise InputError(f"{name}: every label in y is {labels[numbers[0]]}, so there is nothing to learn")
    if check and len(unseen := np.setdiff1d(numbers[given:], numbers[:given])):
        raise InputError(
            f"{name}: y_test has the label {labels[unseen[0]]}, which y lacks, so it cannot be learnt. Label the "
            "classes alike in both, or drop such rows. For a regression, give --kind regression"
        )
    names = [label.decode(errors="replace") if isinstance(label, bytes) else label for label in labels.tolist()]
    return numbers.astype(np.int64), names


def are_mostly_single(classes: int, examples: int) -> bool:
    return classes > max(FEW_CLASSES, examples / 2)


def are_classes(labels: np.ndarray, examples: int, what: str) -> bool:
    """`labels` are the different numbers of a column, sorted. In doubt, only an integer type says that they are."""
    count = len(labels)
    if (labels != labels.round()).any():
        return False
    if count <= FEW_CLASSES:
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


def _column_holds_classes(labels: np.ndarray, examples: int, name: str, rules: int) -> bool:
    if rules > 2 and labels.dtype.kind in "uif":
        return are_classes(labels, examples, f"{name}: y")
    if labels.dtype.kind != "f":
        return True
    are_few = len(labels) <= _FLOAT_CLASSES and not (rules == 2 and are_mostly_single(len(labels), examples))
    return are_few and bool((labels == labels.round()).all())


def _is_one_hot(y: np.ndarray) -> bool:
    return bool(((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all())
