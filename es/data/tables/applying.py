"""New rows, as the inputs of a model that was trained on a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from es.core.errors import InputError
from es.data.examples import Inputs
from es.data.settings import DataSettings
from es.data.tables.columns import CATEGORY, NUMBER, Column, settle_notations
from es.data.tables.features import Encoder, Feature, as_rows
from es.data.tables.reading import columns_of
from es.data.tables.sheets import Sheet, listed, open_sheet

_PREDICTED_AT_ONCE = 2**14


def column_for(feature: Feature, every: list[Column], saved: dict[str, Any]) -> Column:
    column = every[every[0].sheet.place(feature.name)]
    column.kind, column.first_year = feature.kind, feature.first_year
    column.notation = feature.notation or saved["decimal" if feature.kind == NUMBER else "dates"]
    return column


def places_of_numbers(sheet: Sheet, features: list[Feature]) -> list[int]:
    return [sheet.place(feature.name) for feature in features if feature.kind == NUMBER]


def _has_new_gaps(feature: Feature, column: Column) -> bool:
    gaps = column.codes < 0 if feature.kind == CATEGORY else np.isnan(column.quantities())
    return bool(gaps.any()) and not feature.has_gaps


def inputs(path: Path, saved: dict[str, Any], given: DataSettings, notify: Callable[[str], None]) -> Iterator[Inputs]:
    """Columns are found by name. Those that the model does not read, such as an id, are passed on."""
    features = [Feature(**feature) for feature in saved["features"]]
    sheet = open_sheet(path, [feature.name for feature in features], given.encoding)
    every, _ = columns_of(sheet, places_of_numbers(sheet, features), given.decimal)
    columns = [column_for(feature, every, saved) for feature in features]
    uses = Counter(columns)
    if twice := [feature.name for feature, column in zip(features, columns, strict=True) if uses[column] > 1]:
        raise InputError(f"{path} has one column for {listed(twice)}, and the model needs each")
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
