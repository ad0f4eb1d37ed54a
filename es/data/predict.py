"""Predictions as a file: CSV for a spreadsheet, or JSON lines for a program."""

from __future__ import annotations

import csv
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from es.core import stored
from es.core.errors import InputError
from es.core.files import replacing
from es.core.settings import Table
from es.data import datasets as arrays
from es.data import datasets as npz
from es.data import supervised
from es.data.examples import Inputs, Recipe
from es.data.settings import TABLE_SUFFIXES, DataSettings
from es.distributed.worker import pick_device
from es.run import provenance
from es.run.kinds import load_task
from es.run.manifest import BEST, MODEL
from es.run.weights import load_weights, read_best

_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?%?")
_FORMULA_STARTS = tuple("=+-@\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}")


def write(path: Path, blocks: Iterable[list[tuple[str, list[Any]]]]) -> int:
    """Each block has the same named columns. The file appears only when it is whole. Returns the number of rows."""
    is_csv = path.suffix.lower() == ".csv"
    encoding = "utf-8-sig" if is_csv else "utf-8"  # Without the mark, Excel takes it for Windows-1252.
    count = 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("w", encoding=encoding, errors="replace", newline="") as file:
            # Quotes keep a text in one cell, also where the separator is taken to be a semicolon.
            sheet = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            for block in blocks:
                names = _distinct([name for name, _ in block])
                rows = list(zip(*(values for _, values in block), strict=True))
                if is_csv:
                    sheet.writerows(map(_inert, row) for row in ([] if count else [names]) + rows)
                else:
                    file.writelines(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows)
                count += len(rows)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return count


def _distinct(names: list[str]) -> list[str]:
    """The input's columns stand between ours, and give way to them."""
    found = list(names)
    for place in range(1, len(found)):
        while found[place] in (found[0], *found[place + 1 :]):
            found[place] = f"input_{found[place]}"
    return found


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(value.strip()):
        return f"'{value}"
    return value


Columns = list[tuple[str, list[Any]]]


class Predictor:
    def __init__(self, folder: Path, config: Table, device: str) -> None:
        record = read_best(folder)
        self.about = "the last model" if record is None else f"the best model, from step {record.step},"
        self._recipe = recipe = _recipe(folder, folder / (MODEL if record is None else BEST), config)
        self._device = pick_device(device, 0)
        blank = np.zeros((1, *recipe.shape), np.float32), np.zeros((1, recipe.values), np.float32)
        self._model = supervised.make_model(recipe, config["model"], *blank)
        load_weights(folder, self._model, best=record is not None)
        self._model.to(self._device)

    def blocks(self, path: Path, notation: Table) -> Iterator[Columns]:
        for x, names in self._inputs(path, notation):
            with torch.no_grad():
                parts = torch.from_numpy(x).split(supervised.EVALUATION_ROWS)
                outputs = torch.cat([self._model(part.float().to(self._device)).cpu() for part in parts])
            if not (is_finite := outputs.isfinite().all(1)).all():
                word, values = names[0]
                place = values[int(is_finite.int().argmin())]
                raise InputError(f"{path}, {word} {place}: the model's output is not finite, so check those values")
            yield names + self._in_words(outputs)

    def _in_words(self, outputs: torch.Tensor) -> Columns:
        if (classes := self._recipe.classes) is not None:
            probabilities, numbers = outputs.softmax(1).max(1)
            names = [classes[number] for number in numbers.tolist()]
            return [("prediction", names), ("probability", probabilities.double().round(decimals=4).tolist())]
        shortest = outputs.numpy().astype(str).astype(np.float64).T.tolist()  # with no more digits than they have
        if len(shortest) == 1:
            return [("prediction", shortest[0])]
        return [(f"prediction_{number}", values) for number, values in enumerate(shortest)]

    def _inputs(self, path: Path, notation: Table) -> Iterator[Inputs]:
        recipe = self._recipe
        if recipe.table is not None:
            from es.data.tables import features as applying

            if path.suffix.lower() not in TABLE_SUFFIXES:
                raise InputError(f"the run was trained on a table, so {path} must be {', '.join(TABLE_SUFFIXES)}")
            return applying.inputs(path, recipe.table, DataSettings(**notation), _notify)
        if notation:
            raise InputError(f"--{min(notation)} is for tables")
        if recipe.reads == "images":
            from es.data.images import folder

            return folder.inputs(path, recipe.shape, recipe.levels)
        return iter([_arrays(path, recipe.shape)])


def _notify(message: str) -> None:
    print(f"seedwise: {message}", file=sys.stderr)


def _recipe(folder: Path, weights: Path, config: Table) -> Recipe:
    """Weights that are older than recipes need their data, for the names of the classes."""
    if not weights.exists():
        raise InputError(f"{folder} has no model yet: finish its run with --resume")
    if (saved := stored.remarks(weights).get("recipe")) is None:
        task = load_task(config, torch.device("cpu"))
        if provenance.read(folder).data not in (None, task.data_checksum):
            raise InputError(f"the data of {folder} have changed, and only they name its classes: restore them")
        saved = task.recipe or {}
    return Recipe(**saved)


def _arrays(path: Path, shape: list[int]) -> Inputs:
    x = npz.read_inputs(path)
    arrays.check_finite(np.atleast_1d(x), str(path))
    x = arrays.as_inputs(np.atleast_1d(x), str(path))
    if list(x.shape[1:]) != shape:
        raise InputError(f"{path} has examples of the shape {list(x.shape[1:])}, and the model takes {shape}")
    return Inputs(x, [("row", list(range(len(x))))])
