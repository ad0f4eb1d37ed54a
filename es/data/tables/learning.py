"""A table with a column of labels, as examples to train on."""

from __future__ import annotations

import dataclasses
import math
import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from es.core.batches import fingerprint
from es.core.errors import InputError
from es.data import targets
from es.data.examples import DISTINCT, MIN_EXAMPLES, Examples, Recipe, is_counter, originals, split, spread_usual
from es.data.settings import DataSettings
from es.data.tables import cells
from es.data.tables.columns import CATEGORY, DATE, NUMBER, Column, settle_notations
from es.data.tables.features import Encoder, Feature, as_rows
from es.data.tables.reading import columns_of
from es.data.tables.sheets import folded, listed, open_sheet

_MAX_CATEGORIES = 100  # of a column. The rarer ones are as one.
MOMENT_ROWS = 100_000
_ID = re.compile(r"(?i:(.*[-_ ])?id|index|unnamed: \d+|__index_level_\d+__)|.*[a-z]I[dD]")
_SUM = re.compile(r"(grand )?totals?:?|sum:?")
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def read(settings: DataSettings) -> Examples:
    sheet = open_sheet(Path(settings.task), [str(settings.label)], settings.encoding)
    place = sheet.place(str(settings.label))
    unwanted = {place, *map(sheet.place, settings.ignore or ())}
    as_written = {place} if settings.kind == targets.CLASSES else set()
    every, unlabelled = columns_of(sheet, set(range(len(sheet.names))) - as_written, settings.decimal, place)
    _refuse_a_sum(every)
    label = judged_label(every[place], settings.kind)
    columns = [column for place, column in enumerate(every) if place not in unwanted and is_usable(column)]
    about = {"label": label.name, **settle_notations([*columns, label], settings)}
    for column in columns:
        sheet.place(column.name)  # refuses a name that stands twice
        if column.kind == DATE:
            column.choose_century()
    kept, y, classes = _targets(label, settings.kind)

    columns, keys = _telling(columns)
    if (rows := originals(keys)) is not None:  # A counter may have been copied with its rows.
        columns, keys = _telling(columns, rows)
    if not columns:
        raise InputError(
            f"{sheet.path} has no column to learn {label.name!r} from: the others are ids, free text or constant"
        )
    keys, spread = spread_usual(keys[kept], y, (_values(column)[kept] for column in columns))
    splits = split(len(y), keys=keys)
    train = np.sort(np.flatnonzero(kept)[splits["train"][:MOMENT_ROWS]])
    features = [feature_of(column, _values(column), train) for column in columns]
    values = as_rows(features, columns, kept)
    encode = Encoder(features, range(len(features)))
    table = about | {"features": list(map(dataclasses.asdict, features))}
    recipe = Recipe("table", list(encode(values[:1]).shape[1:]), classes, table=table)
    checksum = fingerprint((values, y, classes, [feature.categories for feature in features]))
    understood = notes(label, features, classes, unlabelled + len(label.rows) - len(y))
    return Examples(lambda rows: encode(values[rows]), y, splits, recipe, checksum, understood + spread)


def _refuse_a_sum(columns: list[Column]) -> None:
    """A last row of totals would pass for an enormous example."""
    first = next(column for column in columns if str(column.cells[-1].as_py() or "").strip() or column is columns[-1])
    text = str(first.cells[-1].as_py())
    if _SUM.fullmatch(folded(text)) and first.counts[first.codes[-1]] == 1:
        raise InputError(f"{first.sheet.path}: row {first.rows[-1]} begins with {text!r}, so is no example: remove it")


def is_usable(column: Column, id_name: re.Pattern[str] = _ID) -> bool:
    """Not if it is free text or an id, or has no name."""
    if not column.name or (
        id_name.fullmatch(column.name) and len(column.cells.unique()) >= DISTINCT * len(column.rows)
    ):
        return False
    return column.kind != CATEGORY or len(column.texts) <= max(MIN_EXAMPLES, column.counts.sum() / 2)


def judged_label(column: Column, kind: str | None) -> Column:
    if kind is not None:
        column.kind = NUMBER if kind == targets.REGRESSION else CATEGORY
    elif column.kind == DATE or _has_long_codes(column):
        column.kind = CATEGORY
    return column


def _has_long_codes(column: Column) -> bool:
    """A float would merge them."""
    return not pa.types.is_floating(column.cells.type) and bool(cells.matches(column.sample, r"^\d{16,}$").any())


def _targets(column: Column, kind: str | None) -> tuple[np.ndarray, np.ndarray, list[str] | None]:
    """Which rows have a label, and their labels as `targets.read` gives them."""
    if column.kind == NUMBER:
        labels = column.quantities()
        kept = ~np.isnan(labels)
    else:
        labels = column.codes if kind else column.codes_without_slips()
        are_numbers = column.is_number.any() and column.is_number.all()
        missing = cells.NO_QUANTITY if are_numbers else ()  # Among texts, NA is a class.
        kept = cells.where(cells.text_of(column.texts, missing).is_valid())[column.codes]
    count = int(kept.sum())
    if count < MIN_EXAMPLES:
        raise InputError(f"{column.sheet.path} has {count} rows with a label, and training needs {MIN_EXAMPLES}")
    what = f"{column.sheet.path}: {column.name!r}"
    distinct, _ = np.unique(labels[kept], return_counts=True)
    if len(distinct) == 1:
        raise InputError(f"{what} is the same in every row, so there is nothing to learn")
    if column.kind == NUMBER and (kind or not targets.are_classes(distinct, count, what)):
        return kept, labels[kept].astype(np.float32)[:, None], None
    if kind is None and targets.are_mostly_single(len(distinct), count):
        raise InputError(
            f"{what} has {len(distinct):,} different texts in {count:,} rows, which do not look like classes: "
            "check --label, or give --kind classes"
        )
    _, firsts, numbers = np.unique(labels[kept], return_index=True, return_inverse=True)
    names = column.texts.take(distinct if column.kind == CATEGORY else column.codes[kept][firsts])
    alphabetical = np.array(list(map(folded, names.to_pylist())))
    order = np.lexsort([alphabetical, cells.numbers(names, column.notation or cells.POINT)])
    return kept, order.argsort()[numbers], names.take(order).to_pylist()


def commonest(counts: dict[str, int]) -> list[str]:
    repeated = sorted((-count, text) for text, count in counts.items() if count > 1)
    return sorted((text for _, text in repeated[:_MAX_CATEGORIES]), key=folded)


def _values(column: Column) -> np.ndarray:
    """Equal where the model will see no difference."""
    if column.kind == CATEGORY:
        return column.places_among(commonest(column.spellings), bool((column.codes < 0).any()))[column.codes]
    return column.quantities()


def _telling(columns: list[Column], rows: np.ndarray | None = None) -> tuple[list[Column], np.ndarray]:
    """Those that vary, and a hash of each row of them. Counters of the `rows` are used only if nothing else varies."""
    telling: list[Column] = []
    counters: list[Column] = []
    keys = np.zeros(len(columns[0].rows) if columns else 0, np.uint64)
    for column in columns:
        values = _values(column)
        if (values == values[0]).all() or np.isnan(values).all():
            continue
        if column.kind == NUMBER and is_counter(values if rows is None else values[rows]):
            counters.append(column)
            continue
        telling.append(column)
        keys ^= (values + 0.0).view(np.uint64)  # -0.0 is 0.0
        keys ^= keys >> np.uint64(32)
        keys *= _MIXER
    return (telling, keys) if telling or not counters else (counters, _values(counters[0]))


def feature_of(column: Column, values: np.ndarray, train: np.ndarray) -> Feature:
    gaps = np.isnan(values)
    if column.kind == CATEGORY:
        return Feature(column.name, CATEGORY, bool(gaps.any()), categories=commonest(column.spellings))
    known = values[train][~gaps[train]]
    if not len(known) or np.ptp(known) == 0:  # It still varies in a few rows.
        known = values[~gaps]
    mean = math.fsum(known.data) / len(known)  # exact, so that it is the same on any hardware
    span = float(np.ptp(known))
    deviation = math.sqrt(math.fsum(((known - mean) ** 2).data) / len(known)) if span else 0.0
    periods = []
    if column.kind == DATE:
        periods = [period for period in (cells.YEAR, cells.WEEK) if span >= period]
        periods += [cells.DAY] * bool(((known - known[0]) % 1).any())
    written = column.notation, column.first_year
    return Feature(column.name, column.kind, bool(gaps.any()), mean, deviation, periods, [], *written)


def notes(label: Column, features: list[Feature], classes: list[str] | None, unlabelled: int) -> list[str]:
    """How the table was understood."""
    used = {label.name, *(feature.name for feature in features)}
    lists = {
        "numbers": [feature.name for feature in features if feature.kind == NUMBER],
        "dates": [feature.name for feature in features if feature.kind == DATE],
        "categories": [feature.name for feature in features if feature.kind == CATEGORY],
        "columns that are not used": [name for name in label.sheet.names if name and name not in used],
        "rows with no label, left out": [f"{unlabelled:,}"] if unlabelled else [],
        "labels": classes or [],
    }
    return [f"{title}: {listed(names)}" for title, names in lists.items() if names]
