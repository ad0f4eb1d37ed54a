"""The examples of a stored run that was split by position, with the checksum that such a run has."""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter
from pathlib import Path

import numpy as np

from es.core.batches import fingerprint
from es.data.examples import REGRESSION, Examples, Recipe, split
from es.data.settings import DataSettings
from es.data.tables import features, parsing
from es.data.tables.features import Feature
from es.data.tables.parsing import CATEGORY, NUMBER, Column, Numbers
from es.data.tables.sheets import open_sheet

_ID = re.compile(r"(.*[-_ ])?id|index|unnamed: \d+|__index_level_\d+__", re.IGNORECASE)


def read(settings: DataSettings) -> Examples:
    """By the recipe in the run's weights. One that has saved none yet has its recipe made again."""
    sheet = open_sheet(Path(settings.task), [str(settings.label)], settings.encoding, first_of_alike=True)
    place = sheet.place(str(settings.label))
    every, unlabelled = parsing.read_columns(sheet, [place], settings.decimal, place, parsing.MISSING, exact=True)
    unwanted = {place, *map(sheet.place, settings.ignore or ())}
    others = [column for number, column in enumerate(every) if column.name and number not in unwanted]
    recipe = Recipe(**json.loads(settings.recipe)) if settings.recipe else _recipe(every[place], others, settings)
    saved, classes = recipe.table or {}, recipe.classes
    listed = [Feature(**feature) for feature in saved["features"]]
    label = features.as_label(every[place], None if classes else REGRESSION)
    used = {features.column_for(feature, every, saved): feature for feature in listed}
    parsing.settle_notations([*used, label], settings)
    labels = label.quantities() if label.kind == NUMBER else features.category_indices(label, classes or [])
    kept = ~np.isnan(labels)
    y = np.unique(labels[kept], return_inverse=True)[1] if classes else labels[kept].astype(np.float32)[:, None]

    checked = [column for column in others if column in used or column.count_distinct() < parsing.FEW]
    table = np.array([_values(column, used.get(column))[kept].astype(np.float32) for column in checked])
    checksum = fingerprint((table.T, y, classes, [feature.categories for feature in listed]))
    inputs = features.widener(listed, table[list(map(checked.index, used))])
    recipe = dataclasses.replace(recipe, shape=list(inputs(np.arange(1)).shape[1:]))
    notes = features.describe(label, listed, classes, unlabelled + len(kept) - len(y))
    return Examples(inputs, y, split(len(y)), recipe, checksum, notes)


def _values(column: Column, feature: Feature | None) -> np.ndarray:
    """A column with no feature is constant."""
    if feature is None:
        return np.full(len(column.rows), 0.0 if column.count_distinct() else np.nan)
    return feature.values(column) if feature.kind == CATEGORY else feature.standardised(*_rounded(column))


def _rounded(column: Column) -> tuple[np.ndarray, float]:
    """Quantities as float32 about an origin, which is the median of the first rows."""
    values = column.quantities().astype(np.float64)
    count = min(5000, 100 + 2**20 // len(column.sheet.names))
    first = values[:count]
    if column.notation == parsing.COMMA and not isinstance(column, Numbers):
        is_late = np.isinf(np.append(parsing.parse_numbers(column.texts, parsing.POINT), np.nan))[column.codes]
        if not is_late[:count].any():  # The cells that showed the notation counted among the first.
            first = np.append(first, values[is_late])
    origin = 0.0 if np.isnan(first).all() else float(np.nanmedian(first))
    return (values - origin).astype(np.float32).astype(np.float64), origin


def _recipe(label: Column, others: list[Column], settings: DataSettings) -> Recipe:
    """Such a run took codes for numbers, merged spellings, and used counters unless their names said so."""
    for column in others:
        if column.kind == CATEGORY and column.sample_fits(NUMBER).all():
            column.kind = NUMBER
    columns = [column for column in others if features.is_usable(column, _ID)]
    features.as_label(label, REGRESSION if settings.kind == REGRESSION else None)
    notations = parsing.settle_notations([*columns, label], settings)
    if label.kind == NUMBER:
        labels = label.quantities()
        rows = np.flatnonzero(~np.isnan(labels))
        distinct = np.unique(labels[rows])
        are_classes = settings.kind != REGRESSION and (settings.kind or (distinct == distinct.round()).all())
        classes = [repr(value).removesuffix(".0") for value in distinct.tolist()] if are_classes else None
    else:
        rows = np.arange(len(label.rows))
        commonest = {features.loosely(text): text for text, _ in reversed(_spellings(label).most_common())}
        classes = [commonest[key] for key in sorted(commonest)]
    train = rows[split(len(rows))["train"][: features.MOMENT_ROWS]]
    found = [dataclasses.asdict(feature) for column in columns if (feature := _feature(column, train))]
    return Recipe("table", [], classes, table={"label": label.name, "features": found, **notations})


def _spellings(column: Column) -> Counter[str]:
    return Counter({text: count for text, count in column.counted().items() if text.lower() not in parsing.MISSING})


def _feature(column: Column, train: np.ndarray) -> Feature | None:
    """None if the column does not vary."""
    if not column.count_distinct():
        return None
    if column.kind != CATEGORY:
        values, origin = _rounded(column)
        feature = features.feature_of(column, values, train)
        return (
            dataclasses.replace(feature, mean=feature.mean + origin) if feature.deviation or feature.has_gaps else None
        )
    counts = Counter(map(features.loosely, _spellings(column).elements()))
    feature = Feature(column.name, CATEGORY, counts.total() < len(column.rows), categories=features.commonest(counts))
    return feature if feature.has_gaps or (len(counts) > 1 and feature.categories) else None
