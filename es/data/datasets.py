"""Reading labelled arrays: the bundled digits, the two MNISTs, and the user's .npz."""

from __future__ import annotations

import gzip
import importlib.util
import math
import re
import struct
import zipfile
import zlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from es.core.batches import fingerprint
from es.core.errors import InputError, first_line
from es.core.files import read_as
from es.data import datasets as idx
from es.data import datasets as npz
from es.data import examples as targets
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

MAX_ARRAY_BYTES = 2**33
# In order of preference: beside x and y, an array called `labels` may well hold the names of the classes.
_WORDS = {"x": ("x", "images?|inputs?|features|data"), "y": ("y", "labels?|targets?")}
_EXACT_NAMES = ("x", "y", "x_test", "y_test")


def read(path: Path, exact_names: bool) -> tuple[list[np.ndarray], list[str]]:
    """x and y, then x_test and y_test if there are any, and the names of the file's other arrays."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        found = _names(archive)
        chosen = _choose(found, path, exact_names)
        return [_read_npy(archive, name, path) for name in chosen], [name for name in found if name not in chosen]


def read_inputs(path: Path) -> np.ndarray:
    """For predictions: the array of an .npy file, or of an .npz file its only one or else `x`."""
    with _reading(path):
        if path.suffix.lower() == ".npy":
            return np.lib.format.open_memmap(path, "c")
        with zipfile.ZipFile(path) as archive:
            found = _names(archive)
            names = found if len(found) == 1 else _matching(found, "x")
            if len(names) != 1:
                raise InputError(f"{path} must have one array, or one called x; it has: {', '.join(found) or 'none'}")
            return _read_npy(archive, names[0], path)


def _reading(path: Path) -> AbstractContextManager[None]:
    form = "an .npy file" if path.suffix.lower() == ".npy" else "an .npz file"
    return read_as(path, form, (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error))


def _names(archive: zipfile.ZipFile) -> list[str]:
    return [entry.removesuffix(".npy") for entry in archive.namelist()]


def _choose(found: list[str], path: Path, exact_names: bool) -> list[str]:
    usable = [name for name in found if name in _EXACT_NAMES or not exact_names]
    matches = {role: _matching(usable, role) for role in _EXACT_NAMES}
    if not matches["x_test"] and not matches["y_test"]:
        del matches["x_test"], matches["y_test"]
    for role, names in matches.items():
        if not names:
            raise InputError(
                f"{path} has no array {role!r}; it has: {', '.join(found) or 'none'}. Name the arrays, as in "
                "np.savez(file, x=..., y=...), with both x_test and y_test or neither"
            )
        if len(names) > 1:
            raise InputError(f"{path} has both {names[0]} and {names[1]}, and either could be {role}: save only one")
    return [names[0] for names in matches.values()]


def _matching(names: list[str], role: str) -> list[str]:
    """The names that mean `role`, such as X_train or train_images for "x", and testY for "y_test"."""
    letter, _, test = role.partition("_")
    split = "test(ing)?" if test else "(train(ing)?)?"
    for words in _WORDS[letter]:
        pattern = re.compile(f"({words})[-_ ]?{split}|{split}[-_ ]?({words})", re.IGNORECASE)
        if matches := [name for name in names if pattern.fullmatch(name)]:
            return matches
    return []


def _read_npy(archive: zipfile.ZipFile, name: str, path: Path) -> np.ndarray:
    """Check the header first: NumPy would allocate whatever it claims."""
    with archive.open(f"{name}.npy") as file:
        npy = np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(
                f"{name} in {path} holds Python objects, which are never unpickled: save numbers or strings"
            )
        size = math.prod(shape) * dtype.itemsize
        if size > MAX_ARRAY_BYTES:
            raise InputError(f"{name} in {path} has {size:,} bytes, over the limit of {MAX_ARRAY_BYTES:,}")
        if size > archive.getinfo(f"{name}.npy").file_size:
            raise InputError(f"{name} in {path} is cut short for its shape {list(shape)}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


MAX_BYTES = 2**31


def find(folder: Path, stem: str) -> Path:
    """The file for a stem such as "train-images", under any of its usual spellings."""
    if not folder.is_dir():
        raise InputError(f"--data {folder} is not a folder")
    pattern = re.compile(rf"{stem}[-.]idx[13][-.]ubyte(\.gz)?", re.IGNORECASE)
    for path in sorted(folder.iterdir()):
        if pattern.fullmatch(path.name) and path.is_file():
            return path
    raise InputError(f"{folder} has no {stem}-idx{3 if 'images' in stem else 1}-ubyte, with or without .gz")


def read(path: Path, dimensions: int) -> np.ndarray:
    """An array of unsigned bytes."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            header = file.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
                raise InputError(f"{path} is not an IDX file of bytes with {dimensions} dimensions")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            if (size := math.prod(shape)) > MAX_BYTES:
                raise InputError(f"{path} claims the shape {list(shape)}, over the limit of {MAX_BYTES:,} bytes")
            data = file.read(size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None
    if len(data) != size:
        raise InputError(f"{path} is {'cut short' if len(data) < size else 'too long'} for its shape {list(shape)}")
    return np.frombuffer(data, np.uint8).reshape(shape)


_MNIST_TRAIN_SIZE = 60_000


class Arrays(NamedTuple):
    """A data set as it was stored."""

    name: str
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray | None = None
    y_test: np.ndarray | None = None
    rules: int = 1  # by which its labels are read: see `targets.read`
    unused: tuple[str, ...] = ()  # the names of the file's other arrays


def read_npz(name: str, rules: int) -> Arrays:
    """A run keeps the `rules` that it began with. Rules 1 take only exact names, and labels as they come."""
    (x, y, *test), unused = npz.read(Path(name), exact_names=rules == 1)
    x_test, y_test = test or (None, None)
    return Arrays(name, x, y, x_test, y_test, rules=rules, unused=tuple(unused))


def read_idx(folder: str) -> Arrays:
    stems = {"train-images": 3, "train-labels": 1, "t10k-images": 3, "t10k-labels": 1}
    paths = [idx.find(Path(folder), stem) for stem in stems]
    x, y, x_test, y_test = map(idx.read, paths, stems.values())
    return Arrays(folder, x, y, x_test, y_test)


def read_digits() -> Arrays:
    """Straight from scikit-learn's file if that is where it has always been: importing the package takes a second."""
    spec = importlib.util.find_spec("sklearn")
    if spec and spec.origin and (path := Path(spec.origin).with_name("datasets") / "data" / "digits.csv.gz").is_file():
        table = np.loadtxt(path, delimiter=",")
        return Arrays("digits", table[:, :-1].reshape(-1, 8, 8), table[:, -1].astype(np.int64))
    from sklearn.datasets import load_digits

    digits = load_digits()
    return Arrays("digits", digits.images, digits.target)


def fetch(name: str, openml_name: str) -> Arrays:
    from sklearn.datasets import fetch_openml

    try:
        x, y = fetch_openml(openml_name, version=1, return_X_y=True, as_frame=False, parser="liac-arff", n_retries=1)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot fetch {name} from OpenML ({first_line(error)}): give a folder of its IDX files with --data"
        ) from None
    x, y, cut = x.astype(np.uint8).reshape(-1, 28, 28), y.astype(np.uint8), _MNIST_TRAIN_SIZE
    return Arrays(name, x[:cut], y[:cut], x[cut:], y[cut:])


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
