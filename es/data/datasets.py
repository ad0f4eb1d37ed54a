"""Reading labelled arrays: the bundled digits, the two MNISTs, and the user's .npz."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import NamedTuple

import numpy as np

from es.core.errors import InputError, first_line
from es.data import idx, npz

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
