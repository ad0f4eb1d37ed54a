"""The examples of a stored run that was split by position, with the checksum that such a run has."""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter
from pathlib import Path

import numpy as np

from es.core.batches import fingerprint
from es.data.examples import Examples, Recipe, split
from es.data.settings import DataSettings
from es.data.tables import cells, learning
from es.data.tables.applying import column_for
from es.data.tables.columns import CATEGORY, NUMBER, Column, key_of, settle_notations
from es.data.tables.features import Encoder, Feature
from es.data.tables.reading import columns_of
from es.data.tables.sheets import open_sheet
from es.data.targets import REGRESSION

_ID = re.compile(r"(.*[-_ ])?id|index|unnamed: \d+|__index_level_\d+__", re.IGNORECASE)


def examples(settings: DataSettings) -> Examples:
    """By the recipe in the run's weights. One that has saved none yet has its recipe made again."""
    sheet = open_sheet(Path(settings.task), [str(settings.label)], settings.encoding, first_of_alike=True)
    place = sheet.place(str(settings.label))
    typable = set(range(len(sheet.names))) - {place}
    every, unlabelled = columns_of(sheet, typable, settings.decimal, place, cells.MISSING, exact=True)
    unwanted = {place, *map(sheet.place, settings.ignore or ())}
    others = [column for number, column in enumerate(every) if column.name and number not in unwanted]
    recipe = Recipe(**json.loads(settings.recipe)) if settings.recipe else _recipe(every[place], others, settings)
    saved, classes = recipe.table or {}, recipe.classes
    features = [Feature(**feature) for feature in saved["features"]]
    label = learning.judged_label(every[place], None if classes else REGRESSION)
    used = {column_for(feature, every, saved): feature for feature in features}
    settle_notations([*used, label], settings)
    labels = label.quantities() if label.kind == NUMBER else label.places_among(classes or [])[label.codes]
    kept = ~np.isnan(labels)
    y = np.unique(labels[kept], return_inverse=True)[1] if classes else labels[kept].astype(np.float32)[:, None]

    checked = [column for column in others if column in used or len(column.sample) < cells.FEW]
    values = np.empty((len(y), len(checked)), np.float32)
    for number, column in enumerate(checked):
        values[:, number] = _values(column, used.get(column))[kept]
    encode = Encoder(features, list(map(checked.index, used)))
    recipe = dataclasses.replace(recipe, shape=list(encode(values[:1]).shape[1:]))
    checksum = fingerprint((values, y, classes, [feature.categories for feature in features]))
    notes = learning.notes(label, features, classes, unlabelled + len(kept) - len(y))
    return Examples(lambda rows: encode(values[rows]), y, split(len(y)), recipe, checksum, notes)


def _values(column: Column, feature: Feature | None) -> np.ndarray:
    """A column with no feature is constant."""
    if feature is None:
        return np.full(len(column.rows), 0.0 if len(column.sample) else np.nan)
    if feature.kind == CATEGORY:
        return column.places_among(feature.categories, feature.has_gaps)[column.codes]
    return feature.standardised(*_rounded(column))


def _rounded(column: Column) -> tuple[np.ndarray, float]:
    """Quantities as float32 about an origin, which is the median of the first rows."""
    values = column.quantities()
    count = min(5000, 100 + 2**20 // len(column.sheet.names))
    first = values[:count]
    if column.notation == cells.COMMA and not column.is_typed:
        is_late = np.isinf(np.append(cells.numbers(column.texts, cells.POINT), np.nan))[column.codes]
        if not is_late[:count].any():  # The cells that showed the notation counted among the first.
            first = np.append(first, values[is_late])
    origin = 0.0 if np.isnan(first).all() else float(np.nanmedian(first))
    return (values - origin).astype(np.float32).astype(np.float64), origin


def _recipe(label: Column, others: list[Column], settings: DataSettings) -> Recipe:
    """Such a run took codes for numbers, merged spellings, and used counters unless their names said so."""
    for column in others:
        if column.kind == CATEGORY and column.is_number.all():
            column.kind = NUMBER
    columns = [column for column in others if learning.is_usable(column, _ID)]
    learning.judged_label(label, REGRESSION if settings.kind == REGRESSION else None)
    notations = settle_notations([*columns, label], settings)
    if label.kind == NUMBER:
        labels = label.quantities()
        rows = np.flatnonzero(~np.isnan(labels))
        distinct = np.unique(labels[rows])
        are_classes = settings.kind != REGRESSION and (settings.kind or (distinct == distinct.round()).all())
        classes = [repr(value).removesuffix(".0") for value in distinct.tolist()] if are_classes else None
    else:
        rows = np.arange(len(label.rows))
        commonest = {key_of(text): text for text, _ in reversed(_spellings(label).most_common())}
        classes = [commonest[key] for key in sorted(commonest)]
    train = rows[split(len(rows))["train"][: learning.MOMENT_ROWS]]
    features = [dataclasses.asdict(feature) for column in columns if (feature := _feature(column, train))]
    return Recipe("table", [], classes, table={"label": label.name, "features": features, **notations})


def _spellings(column: Column) -> Counter[str]:
    return Counter({text: count for text, count in column.spellings.items() if text.lower() not in cells.MISSING})


def _feature(column: Column, train: np.ndarray) -> Feature | None:
    """None if the column does not vary."""
    if not len(column.sample):
        return None
    if column.kind != CATEGORY:
        values, origin = _rounded(column)
        feature = learning.feature_of(column, values, train)
        return (
            dataclasses.replace(feature, mean=feature.mean + origin) if feature.deviation or feature.has_gaps else None
        )
    counts = Counter(map(key_of, _spellings(column).elements()))
    feature = Feature(column.name, CATEGORY, counts.total() < len(column.rows), categories=learning.commonest(counts))
    return feature if feature.has_gaps or (len(counts) > 1 and feature.categories) else None
