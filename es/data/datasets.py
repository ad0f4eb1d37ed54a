"""Data sets of arrays: the bundled digits, the two MNISTs, and the user's .npz file."""

from __future__ import annotations

import gzip
import importlib.util
import math
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from es.core.batches import fingerprint
from es.core.errors import InputError, first_line
from es.core.files import first_bytes, read_as
from es.core.noise.philox import Key, Stream
from es.data import examples
from es.data.examples import CLASSES, MIN_EXAMPLES, REGRESSION, Examples, Inputs, Recipe

_MAX_ARRAY_BYTES, _MAX_IDX_BYTES = 2**33, 2**31
_MNIST_TRAIN_SIZE = 60_000
_FAULTS = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)
_ROLES = ("x", "y", "x_test", "y_test")
# In order of preference: beside x and y, an array called `labels` may well hold the names of the classes.
_WORDS = {"x": ("x", "images?|inputs?|features|data"), "y": ("y", "labels?|targets?")}
_FLOAT_CLASSES = 100  # the most, under rules 1 and 2
_HASH = Key(0, Stream.DATA, parameter=3)
_HASHED_AT_ONCE = 2**18  # numbers


class Arrays(NamedTuple):
    """A data set as it was stored."""

    name: str
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray | None = None
    y_test: np.ndarray | None = None
    rules: int = 1  # by which its labels are read: see `npz_rules` in docs/formats.md
    unused: tuple[str, ...] = ()  # the names of the file's other arrays


def read_digits() -> Arrays:
    """Straight from scikit-learn's file, since importing the package takes a second."""
    package: Any = importlib.util.find_spec("sklearn")
    table = np.loadtxt(Path(package.origin).with_name("datasets") / "data" / "digits.csv.gz", delimiter=",")
    return Arrays("digits", table[:, :-1].reshape(-1, 8, 8), table[:, -1].astype(np.int64))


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


def read_idx(folder: str) -> Arrays:
    """The four files of MNIST or Fashion-MNIST, zipped or not."""
    if not Path(folder).is_dir():
        raise InputError(f"--data {folder} is not a folder")
    stems = {"train-images": 3, "train-labels": 1, "t10k-images": 3, "t10k-labels": 1}
    x, y, x_test, y_test = (_idx_array(Path(folder), stem, dimensions) for stem, dimensions in stems.items())
    return Arrays(folder, x, y, x_test, y_test)


def _idx_array(folder: Path, stem: str, dimensions: int) -> np.ndarray:
    pattern = re.compile(rf"{stem}[-.]idx[13][-.]ubyte(\.gz)?", re.IGNORECASE)
    path = min((path for path in folder.iterdir() if pattern.fullmatch(path.name) and path.is_file()), default=None)
    if path is None:
        raise InputError(f"{folder} has no {stem}-idx{dimensions}-ubyte, with or without .gz")
    with (
        read_as(path, "an IDX file", _FAULTS),
        gzip.open(path) if first_bytes(path, 2) == b"\x1f\x8b" else path.open("rb") as file,
    ):
        header = file.read(4 + 4 * dimensions)
        if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
            raise InputError(f"{path} is not an IDX file of bytes with {dimensions} dimensions")
        shape = struct.unpack(f">{dimensions}I", header[4:])
        if (size := math.prod(shape)) > _MAX_IDX_BYTES:
            raise InputError(f"{path} claims the shape {list(shape)}, over the limit of {_MAX_IDX_BYTES:,} bytes")
        data = file.read(size + 1)
    if len(data) != size:
        raise InputError(f"{path} is {'cut short' if len(data) < size else 'too long'} for its shape {list(shape)}")
    return np.frombuffer(data, np.uint8).reshape(shape)


def read_npz(path: str, rules: int) -> Arrays:
    """Under `rules` 1, only the exact names count."""
    with read_as(Path(path), "an .npz file", _FAULTS), zipfile.ZipFile(path) as archive:
        found = [entry.removesuffix(".npy") for entry in archive.namelist()]
        usable = [name for name in found if name in _ROLES or rules > 1]
        has_test = any(_names_for(role, usable) for role in _ROLES[2:])
        chosen = {}
        for role in _ROLES if has_test else _ROLES[:2]:
            if not (names := _names_for(role, usable)):
                raise InputError(
                    f"{path} has no array {role!r}; it has: {', '.join(found) or 'none'}. Name the arrays, as in "
                    "np.savez(file, x=..., y=...), with both x_test and y_test or neither"
                )
            if len(names) > 1:
                raise InputError(f"{path} has both {names[0]} and {names[1]}, and either could be {role}: save one")
            chosen[role] = names[0]
        arrays = {role: _npz_array(archive, name) for role, name in chosen.items()}
    return Arrays(path, **arrays, rules=rules, unused=tuple(name for name in found if name not in chosen.values()))


def _names_for(role: str, names: list[str]) -> list[str]:
    """Those that mean `role`, such as X_train or train_images for "x", and testY for "y_test"."""
    letter, _, test = role.partition("_")
    split = "test(ing)?" if test else "(train(ing)?)?"
    for words in _WORDS[letter]:
        pattern = re.compile(f"({words})[-_ ]?{split}|{split}[-_ ]?({words})", re.IGNORECASE)
        if matches := [name for name in names if pattern.fullmatch(name)]:
            return matches
    return []


def _npz_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """The header is checked first, since NumPy would allocate whatever it claims."""
    what, npy = f"{name} in {archive.filename}", np.lib.format
    with archive.open(f"{name}.npy") as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(f"{what} holds Python objects, which are never unpickled: save numbers or strings")
        if (size := math.prod(shape) * dtype.itemsize) > _MAX_ARRAY_BYTES:
            raise InputError(f"{what} has {size:,} bytes, over the limit of {_MAX_ARRAY_BYTES:,}")
        if size > archive.getinfo(f"{name}.npy").file_size:
            raise InputError(f"{what} is cut short for its shape {list(shape)}")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def inputs(path: Path, shape: list[int]) -> Inputs:
    """To predict for: the array of an .npy file, or of an .npz file its only one or else `x`."""
    with read_as(path, "an .npy or .npz file", _FAULTS):
        if path.suffix.lower() == ".npy":
            x: np.ndarray = np.lib.format.open_memmap(path, "c")
        else:
            with zipfile.ZipFile(path) as archive:
                found = [entry.removesuffix(".npy") for entry in archive.namelist()]
                if len(names := found if len(found) == 1 else _names_for("x", found)) != 1:
                    raise InputError(f"{path} must have one array, or one called x; it has: {', '.join(found)}")
                x = _npz_array(archive, names[0])
    _check_finite(np.atleast_1d(x), str(path))
    x = _as_inputs(np.atleast_1d(x), str(path))
    if list(x.shape[1:]) != shape:
        raise InputError(f"{path} has examples of the shape {list(x.shape[1:])}, and the model takes {shape}")
    return Inputs(x, [("row", list(range(len(x))))])


def as_examples(arrays: Arrays, kind: str | None = None, by_content: bool = True) -> Examples:
    """Unless they are split `by_content`, copies and counters are not looked for."""
    written, y = _joined(arrays)
    x, given = _as_inputs(written, arrays.name), len(arrays.x)
    y, classes = _targets(y, arrays, kind)
    notes = [f"arrays that are not used: {', '.join(arrays.unused)}"] if arrays.unused else []
    keys = counters = None
    if by_content:
        used = x.reshape(len(x), -1)
        keys = _row_keys(used)
        rows = examples.originals(keys[:given])
        if counters := _counters(written[:given] if rows is None else written[rows]) or None:
            notes.append(f"columns of x that count the rows, and are not used: {', '.join(map(str, counters))}")
            used = np.delete(x, counters, 1)
            keys = _row_keys(used)
        keys, spread = examples.spread_common(keys, y, used.T)
        notes += spread
    recipe = Recipe("arrays", list(x.shape[1:]), classes, 1 if classes else y.shape[1], counters=counters)
    splits = examples.split(given, test=len(x) - given, keys=keys)
    if copies := len(x) - sum(map(len, splits.values())):
        notes.insert(0, f"examples that both x and x_test have, left out of one: {copies:,}")
    return Examples(lambda rows: x.take(rows, 0), y, splits, recipe, fingerprint((x, y, given)), notes)


def _joined(arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """All examples, with those for the test last."""
    name, x, y, x_test, y_test, *_ = arrays

    def check(x: np.ndarray, y: np.ndarray, suffix: str, least: int) -> None:
        if x.ndim == 0 or y.ndim == 0 or len(x) != len(y) or len(x) < least:
            raise InputError(
                f"{name}: x{suffix} and y{suffix} must have the same number of rows, at least {least}, "
                f"not the shapes {list(x.shape)} and {list(y.shape)}"
            )
        _check_finite(x, f"{name}: x{suffix}")
        _check_finite(y, f"{name}: y{suffix}")

    check(x, y, "", MIN_EXAMPLES)
    if x_test is None or y_test is None:
        return x, y
    check(x_test, y_test, "_test", 1)
    for what, main, test in (("x", x, x_test), ("y", y, y_test)):
        if main.shape[1:] != test.shape[1:] or (main.dtype.kind in "US") != (test.dtype.kind in "US"):
            raise InputError(
                f"{name}: the rows of {what} are {main.dtype}{list(main.shape[1:])}, "
                f"but those of {what}_test are {test.dtype}{list(test.shape[1:])}"
            )
    return np.concatenate([x, x_test]), np.concatenate([y, y_test])


def _check_finite(array: np.ndarray, name: str) -> None:
    if array.dtype.kind == "f" and not (are_finite := np.abs(array) <= np.finfo(np.float32).max).all():
        row = are_finite.reshape(len(array), -1).all(1).argmin()
        raise InputError(f"{name} holds NaN, infinity or a number too large for float32, first in row {row}")


def _as_inputs(x: np.ndarray, name: str) -> np.ndarray:
    """[examples, features] or [examples, channels, height, width], as uint8 or float32."""
    if x.dtype.kind not in "buif" or x.ndim > 4 or x.size == 0:
        raise InputError(f"{name}: x must be real numbers in 1 to 4 dimensions, not {x.dtype}{list(x.shape)}")
    if x.ndim in (1, 3):
        x = x[:, None]
    elif x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]:
        x = x.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(x, np.uint8 if x.dtype == np.uint8 else np.float32)


def _targets(y: np.ndarray, arrays: Arrays, kind: str | None) -> tuple[np.ndarray, list[Any] | None]:
    """`y` as `Examples.y`, and for classes their sorted labels.

    From rules 2, one-hot rows are classes, and a class that only the test has is refused.
    """
    name, rules, given, is_text = arrays.name, arrays.rules, len(arrays.y), y.dtype.kind in "US"
    if y.dtype.kind not in "buifUS" or y.ndim > 2 or y.size == 0 or (is_text and y.size != len(y)):
        raise InputError(f"{name}: y must be a label or a row of numbers an example, not {y.dtype}{list(y.shape)}")
    if is_text and kind == REGRESSION:
        raise InputError(f"{name}: y holds text, so it cannot be the target of --kind regression")
    y = y.reshape(len(y), -1)
    if y.shape[1] == 1:
        labels, numbers = np.unique(y[:, 0], return_inverse=True)
        are_classes = kind is not None or _are_classes(labels, len(y), name, rules)
    else:
        labels, numbers = np.arange(y.shape[1]), y.argmax(1)
        are_classes = rules > 1 and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all()
    if kind == CLASSES and not are_classes:
        raise InputError(f"{name}: y has {y.shape[1]} columns that are not one-hot, so they cannot be --kind classes")
    if kind == REGRESSION or not are_classes:
        return y.astype(np.float32), None

    if (numbers == numbers[0]).all():
        raise InputError(f"{name}: every label in y is {labels[numbers[0]]}, so there is nothing to learn")
    if rules > 1 and len(unseen := np.setdiff1d(numbers[given:], numbers[:given])):
        raise InputError(
            f"{name}: y_test has the label {labels[unseen[0]]}, which y lacks, so it cannot be learnt. Label the "
            "classes alike in both, or drop such rows. For a regression, give --kind regression"
        )
    names = [label.decode(errors="replace") if isinstance(label, bytes) else label for label in labels.tolist()]
    return numbers.astype(np.int64), names


def _are_classes(labels: np.ndarray, count: int, name: str, rules: int) -> bool:
    """From rules 3, a column of numbers is judged as a table's is."""
    if rules > 2 and labels.dtype.kind in "uif":
        return examples.are_classes(labels, count, f"{name}: y")
    are_few = len(labels) <= _FLOAT_CLASSES and not (rules == 2 and examples.are_mostly_single(len(labels), count))
    return labels.dtype.kind != "f" or (are_few and bool((labels == labels.round()).all()))


def _counters(x: np.ndarray) -> list[int]:
    """The columns of a matrix that count its rows, unless nothing else varies."""
    if x.ndim != 2:
        return []
    spans = x.max(0).astype(np.float64) - x.min(0)
    wide = np.flatnonzero(spans + 1 >= examples.DISTINCT * len(x)).tolist()
    counters = [place for place in wide if examples.is_counter(x[:, place])]
    return counters if len(counters) < np.count_nonzero(spans) else []


def _row_keys(rows: np.ndarray) -> np.ndarray:
    """A 64-bit hash of each row of a uint8 or float32 matrix."""
    factors = _HASH.words(0, rows.shape[1]) | np.uint64(1)
    blocks = np.array_split(rows, 1 + rows.size // _HASHED_AT_ONCE)
    return np.concatenate([(block + 0).view(f"u{rows.itemsize}") @ factors for block in blocks])  # -0.0 is 0.0
