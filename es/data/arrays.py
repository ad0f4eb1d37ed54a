"""A data set's arrays, as examples."""

from __future__ import annotations

import numpy as np

from es.core.batches import fingerprint
from es.core.errors import InputError
from es.data import targets
from es.data.datasets import Arrays
from es.data.examples import (
    DISTINCT,
    MIN_EXAMPLES,
    Examples,
    Recipe,
    is_counter,
    originals,
    row_keys,
    split,
    spread_usual,
)


def as_examples(arrays: Arrays, kind: str | None = None, by_content: bool = True) -> Examples:
    written, y, given = _joined(arrays)
    x = as_inputs(written, arrays.name)
    y, classes = targets.read(y, given, arrays.name, arrays.rules, kind)
    notes = [f"arrays that are not used: {', '.join(arrays.unused)}"] if arrays.unused else []
    keys = counters = None
    if by_content:
        telling = x.reshape(len(x), -1)
        keys = row_keys(telling)
        rows = originals(keys[:given])
        if counters := _counters(written[:given] if rows is None else written[rows]) or None:
            notes.append(f"columns of x that count the rows, and are not used: {', '.join(map(str, counters))}")
            telling = np.delete(x, counters, 1)
            keys = row_keys(telling)
        keys, spread = spread_usual(keys, y, telling.T)
        notes += spread
    recipe = Recipe("arrays", list(x.shape[1:]), classes, 1 if classes else y.shape[1], counters=counters)
    splits = split(given, test=len(x) - given, keys=keys)
    if copies := len(x) - sum(map(len, splits.values())):
        notes.insert(0, f"examples that both x and x_test have, left out of one: {copies:,}")
    return Examples(lambda rows: x.take(rows, 0), y, splits, recipe, fingerprint((x, y, given)), notes)


def _counters(x: np.ndarray) -> list[int]:
    """Among the columns of a matrix, unless nothing else varies."""
    if x.ndim != 2:
        return []
    spans = x.max(0).astype(np.float64) - x.min(0)
    wide = np.flatnonzero(spans + 1 >= DISTINCT * len(x)).tolist()
    counters = [place for place in wide if is_counter(x[:, place].astype(np.float64))]
    return counters if len(counters) < np.count_nonzero(spans) else []


def _joined(arrays: Arrays) -> tuple[np.ndarray, np.ndarray, int]:
    """All examples, those for the test last, and the number before them."""
    name, x, y, x_test, y_test, *_ = arrays
    for label, inputs, outputs in (("", x, y), ("_test", x_test, y_test)):
        if inputs is not None and outputs is not None:
            least = 1 if label else MIN_EXAMPLES
            if inputs.ndim == 0 or outputs.ndim == 0 or len(inputs) != len(outputs) or len(inputs) < least:
                raise InputError(
                    f"{name}: x{label} and y{label} must have the same number of rows, at least {least}, "
                    f"not the shapes {list(inputs.shape)} and {list(outputs.shape)}"
                )
            for array, what in ((inputs, "x"), (outputs, "y")):
                check_finite(array, f"{name}: {what}{label}")
    if x_test is None or y_test is None:
        return x, y, len(x)
    for what, main, test in (("x", x, x_test), ("y", y, y_test)):
        if main.shape[1:] != test.shape[1:] or (main.dtype.kind in "US") != (test.dtype.kind in "US"):
            raise InputError(
                f"{name}: the rows of {what} are {main.dtype}{list(main.shape[1:])}, "
                f"but those of {what}_test are {test.dtype}{list(test.shape[1:])}"
            )
    return np.concatenate([x, x_test]), np.concatenate([y, y_test]), len(x)


def check_finite(array: np.ndarray, name: str) -> None:
    if array.dtype.kind == "f" and array.size:
        good = (np.abs(array) <= np.finfo(np.float32).max).reshape(len(array), -1).all(1)
        if not good.all():
            raise InputError(
                f"{name} holds NaN, infinity or a number too large for float32, first in row {good.argmin()}"
            )


def as_inputs(x: np.ndarray, name: str) -> np.ndarray:
    """[examples, features] or [examples, channels, height, width], as uint8 or float32."""
    if x.dtype.kind not in "buif" or x.ndim > 4 or x.size == 0:
        raise InputError(f"{name}: x must be real numbers in 1 to 4 dimensions, not {x.dtype}{list(x.shape)}")
    if x.ndim in (1, 3):
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:
        x = x.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(x, np.uint8 if x.dtype == np.uint8 else np.float32)
