"""From one number a column to the model's inputs. This is the preprocessing that is saved with the model."""

from __future__ import annotations

import dataclasses
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from es.core.batches import fingerprint
from es.core.errors import InputError
from es.data import examples as targets
from es.data.examples import (
    DISTINCT,
    MIN_EXAMPLES,
    REGRESSION,
    Examples,
    Inputs,
    Recipe,
    is_counter,
    originals,
    split,
    spread_usual,
)
from es.data.settings import DataSettings
from es.data.tables import columns as cells
from es.data.tables import features as learning
from es.data.tables.columns import CATEGORY, DATE, NUMBER, Column, columns_of, key_of, settle_notations
from es.data.tables.sheets import Sheet, folded, listed, open_sheet


@dataclass(frozen=True)
class Feature:
    """A column that the model reads. See docs/formats.md."""

    name: str
    kind: str
    has_gaps: bool  # An input then says whether its cell is empty.
    mean: float = 0.0
    deviation: float = 0.0  # 0 if it has only one value
    periods: list[float] = field(default_factory=list)  # of a date's cycles
    categories: list[str] = field(default_factory=list)
    notation: str | None = None  # in which training read its numbers or dates
    first_year: int | None = None  # of the hundred that two digits stand for

    def standardised(self, values: np.ndarray, origin: float = 0.0) -> np.ndarray:
        """`values` count from `origin`."""
        return (values - (self.mean - origin)) * (self.deviation and 1 / self.deviation)

    def blocks(self, column: Column) -> Iterator[np.ndarray]:
        if self.kind == CATEGORY:
            return column.drained(column.places_among(self.categories, self.has_gaps))
        return map(self.standardised, column.drained())


def as_rows(features: Sequence[Feature], columns: Sequence[Column], kept: np.ndarray) -> np.ndarray:
    """What an `Encoder` takes, for the rows where `kept` is true. The columns are used up as these grow."""
    rows = np.empty((kept.sum(), len(features)), np.float32)
    rest = rows
    for parts in zip(*map(Feature.blocks, features, columns), strict=True):
        wanted, kept = np.split(kept, [len(parts[0])])
        filled, rest = np.split(rest, [wanted.sum()])
        filled[:] = np.array(parts, np.float32).T[wanted]
        pa.default_memory_pool().release_unused()
    return rows


class Encoder:
    """Takes rows of standardised quantities and numbers of categories, where column `places[i]` is for feature i.

    A table is kept in that form, and only a batch is widened by the inputs for gaps, cycles and categories.
    """

    def __init__(self, features: Sequence[Feature], places: Sequence[int]) -> None:
        placed = list(zip(places, features, strict=True))
        self._quantities = [place for place, feature in placed if feature.kind != CATEGORY]
        self._gappy = [place for place, feature in placed if feature.has_gaps]
        self._dates = [(place, feature) for place, feature in placed if feature.periods]
        self._coded = [place for place, feature in placed for _ in feature.categories]
        self._codes = np.array([code for feature in features for code in range(len(feature.categories))], np.float32)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        parts = [rows[:, self._quantities], np.isnan(rows[:, self._gappy]), rows[:, self._coded] == self._codes]
        for place, date in self._dates:
            days = rows[:, [place]].astype(np.float64) * date.deviation + date.mean
            angles = 2 * math.pi * (days / date.periods % 1)
            # Rounded, because the last bit of a sine depends on the processor, and workers must have the same batch.
            parts += [np.sin(angles).round(3), np.cos(angles).round(3)]
        return np.nan_to_num(np.concatenate(parts, 1, dtype=np.float32), copy=False)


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
