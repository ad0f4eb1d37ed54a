"""The arrays of an .npz file, under the names that people give them."""

from __future__ import annotations

import math
import re
import zipfile
import zlib
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from es.core.errors import InputError
from es.core.files import read_as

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
