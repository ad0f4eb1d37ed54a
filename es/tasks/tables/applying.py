"""A table, read as a model's recipe says: new rows to predict for, or the examples of a stored run."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from es.batches import fingerprint
from es.settings.data import NotationSettings, TableSettings
from es.tasks.examples import Examples, Inputs, Recipe, split
from es.tasks.tables import cells, learning
from es.tasks.tables.columns import CATEGORY, NUMBER, Column, settle_notations
from es.tasks.tables.features import Encoder, Feature, as_rows
from es.tasks.tables.reading import columns_of
from es.tasks.tables.sheets import Sheet, listed, open_sheet
from es.tasks.targets import REGRESSION

_PREDICTED_AT_ONCE = 2**14


def _column_for(feature: Feature, every: list[Column], saved: dict[str, Any]) -> Column:
    column = every[every[0].sheet.place(feature.name)]
    column.kind, column.first_year = feature.kind, feature.first_year
    column.notation = feature.notation or saved["decimal" if feature.kind == NUMBER else "dates"]
    return column


def _numbers(sheet: Sheet, features: list[Feature]) -> list[int]:
    return [sheet.place(feature.name) for feature in features if feature.kind == NUMBER]


def _has_new_gaps(feature: Feature, column: Column) -> bool:
    gaps = column.codes < 0 if feature.kind == CATEGORY else np.isnan(column.quantities())
    return bool(gaps.any()) and not feature.has_gaps


def inputs(
    path: Path, saved: dict[str, Any], given: NotationSettings, notify: Callable[[str], None]
) -> Iterator[Inputs]:
    """Columns are found by name. Those that the model does not read, such as an id, are passed on."""
    features = [Feature(**feature) for feature in saved["features"]]
    sheet = open_sheet(path, [feature.name for feature in features], given.encoding)
    every, _ = columns_of(sheet, _numbers(sheet, features), given.decimal)
    columns = [_column_for(feature, every, saved) for feature in features]
    settle_notations(columns, given)
    rows = every[0].rows
    new_gaps = [one.name for one, column in zip(features, columns, strict=True) if _has_new_gaps(one, column)]
    if new_gaps:
        notify(f"no training row had an empty cell for {listed(new_gaps)}: such cells count as average")
    values = as_rows(features, columns, np.ones(len(rows), bool))
    for feature, column, codes in zip(features, columns, values.T, strict=True):
        if column.kind == CATEGORY and (unknown := column.texts.take(np.unique(column.codes[codes < 0])).to_pylist()):
            notify(f"{feature.name!r} has values that training saw too rarely or never: {listed(unknown)}")

    encode = Encoder(features, range(len(features)))
    others = [column for column in every if column.name and column not in columns]
    for start in range(0, len(rows), _PREDICTED_AT_ONCE):
        part = slice(start, start + _PREDICTED_AT_ONCE)
        passed = [(other.name, other.cells[part].cast(pa.string()).to_pylist()) for other in others]
        yield Inputs(encode(values[part]), [("row", rows[part].tolist()), *passed])


def stored_examples(settings: TableSettings) -> Examples:
    """Of a run that was split by position, with the checksum that such a run has."""
    recipe = Recipe(**json.loads(str(settings.recipe)))
    saved, classes = recipe.table or {}, recipe.classes
    features = [Feature(**feature) for feature in saved["features"]]
    sheet = open_sheet(Path(settings.task), [saved["label"]], settings.encoding, first_of_alike=True)
    place = sheet.place(saved["label"])
    every, unlabelled = columns_of(sheet, _numbers(sheet, features), settings.decimal, place, cells.MISSING, exact=True)
    label = learning.judged_label(every[place], None if classes else REGRESSION)
    used = {_column_for(feature, every, saved): feature for feature in features}
    settle_notations([*used, label], settings)
    labels = label.quantities() if label.kind == NUMBER else label.places_among(classes or [])[label.codes]
    kept = ~np.isnan(labels)
    y = np.unique(labels[kept], return_inverse=True)[1] if classes else labels[kept].astype(np.float32)[:, None]

    unwanted = [label, *(every[sheet.place(name)] for name in settings.ignore or ())]
    checked = [
        one for one in every if one in used or (one.name and one not in unwanted and len(one.sample) < cells.FEW)
    ]
    values = np.stack([_as_stored(column, used.get(column), len(every))[kept] for column in checked], 1, dtype="f4")
    encode = Encoder(features, list(map(checked.index, used)))
    checksum = fingerprint((values, y, classes, [feature.categories for feature in features]))
    notes = learning.notes(label, features, classes, unlabelled + len(kept) - len(y))
    return Examples(lambda rows: encode(values[rows]), y, split(len(y)), recipe, checksum, notes)


def _as_stored(column: Column, feature: Feature | None, width: int) -> np.ndarray:
    """A column with no feature is constant. A quantity is rounded to float32 about the median of its first rows."""
    if feature is None:
        return np.full(len(column.rows), 0.0 if len(column.sample) else np.nan)
    if feature.kind == CATEGORY:
        return column.places_among(feature.categories, feature.has_gaps)[column.codes]
    values = column.quantities()
    first = values[: min(5000, 100 + 2**20 // width)]
    origin = 0.0 if np.isnan(first).all() else np.nanmedian(first)
    return feature.standardised((values - origin).astype(np.float32).astype(np.float64), origin)
