"""From a table's columns to a model's inputs: choosing the features, and applying them to new rows."""

from __future__ import annotations

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from es.core.batches import fingerprint
from es.core.errors import InputError
from es.data import examples
from es.data.examples import CLASSES, DISTINCT, MIN_EXAMPLES, REGRESSION, Examples, Inputs, Recipe
from es.data.settings import DataSettings
from es.data.tables import parsing
from es.data.tables.parsing import CATEGORY, DATE, NUMBER, Column, Numbers, read_columns, settle_notations
from es.data.tables.sheets import folded, listed, open_sheet

_MAX_CATEGORIES = 100  # of a column. The rarer ones get no input.
MOMENT_ROWS = 100_000  # the most that a mean and a deviation are taken from
_PREDICTED_AT_ONCE = 2**14
_ID = re.compile(r"(?i:(.*[-_ ])?id|index|unnamed: \d+|__index_level_\d+__)|.*[a-z]I[dD]")
_SUM = re.compile(r"(grand )?totals?:?|sum:?")
_ENDING = re.compile(r"^(-?\d+)[.,]0+$|(?<=[^\W\d]{2})\.$")  # of a whole number, or of a word
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclasses.dataclass(frozen=True)
class Feature:
    """A column that the model reads, as it is saved in the recipe. See docs/formats.md."""

    name: str
    kind: str
    has_gaps: bool  # An input then says whether its cell is empty.
    mean: float = 0.0
    deviation: float = 0.0  # 0 if it has only one value
    periods: list[float] = dataclasses.field(default_factory=list)  # of a date's cycles
    categories: list[str] = dataclasses.field(default_factory=list)
    notation: str | None = None  # in which training read its numbers or dates
    first_year: int | None = None  # of the hundred that two digits stand for

    def values(self, column: Column) -> np.ndarray:
        """Each row's number, date, or index among the categories. A gap is NaN."""
        if self.kind == CATEGORY:
            return category_indices(column, self.categories, self.has_gaps)
        return column.quantities()

    def standardised(self, values: np.ndarray, origin: float = 0.0) -> np.ndarray:
        """The `values` count from `origin`."""
        if self.kind == CATEGORY:
            return values
        return (values.astype(np.float64) - (self.mean - origin)) * (self.deviation and 1 / self.deviation)


def widener(features: Sequence[Feature], table: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A function from the indices of rows to the model's inputs. `table` is [features, rows], standardised.

    Only a batch is widened by the inputs for gaps, categories and cycles, so a table needs four bytes a cell.
    """
    placed = list(enumerate(features))
    quantities = [place for place, feature in placed if feature.kind != CATEGORY]
    gappy = [place for place, feature in placed if feature.has_gaps]
    dates = [(place, feature) for place, feature in placed if feature.periods]
    coded = [place for place, feature in placed for _ in feature.categories]
    codes = np.array([code for feature in features for code in range(len(feature.categories))], np.float32)

    def inputs(indices: np.ndarray) -> np.ndarray:
        rows = table.take(indices, 1).T
        parts = [rows[:, quantities], np.isnan(rows[:, gappy]), rows[:, coded] == codes]
        for place, date in dates:
            days = rows[:, [place]].astype(np.float64) * date.deviation + date.mean
            angles = 2 * math.pi * (days / date.periods % 1)
            # Rounded, because the last bit of a sine depends on the processor, and workers must have the same batch.
            parts += [np.sin(angles).round(3), np.cos(angles).round(3)]
        return np.nan_to_num(np.ascontiguousarray(np.concatenate(parts, 1, dtype=np.float32)), copy=False)

    return inputs


def loosely(text: str) -> str:
    """Without case, spacing, a final full stop or a fraction of zero."""
    return _ENDING.sub(r"\1", folded(text))


def category_indices(column: Column, categories: list[str], has_gaps: bool = False) -> np.ndarray:
    """Each row's index among the `categories`. Any other text is -1, unless it is one spelt otherwise, or a gap."""
    exact: dict[str, float] = {text: index for index, text in enumerate(categories)}
    spellings = Counter(map(loosely, categories))
    loose = dict.fromkeys(parsing.MISSING * has_gaps, np.nan)
    loose |= {loosely(text): index for text, index in exact.items() if spellings[loosely(text)] == 1}
    indices = [exact[text] if text in exact else loose.get(loosely(text), -1) for text in column.texts.to_pylist()]
    return np.array([*indices, np.nan], np.float32)[column.codes]


def read(settings: DataSettings) -> Examples:
    """A table with a column of labels, as examples to train on."""
    label, columns, unlabelled = _usable_columns(settings)
    notations = settle_notations([*columns, label], settings)
    kept, y, classes = _targets(label, settings.kind)
    values = _without_counters(_varying(columns))
    if not values:
        raise InputError(
            f"{settings.task} has no column to learn {label.name!r} from: the others are ids, free text or constant"
        )
    keys = _row_keys(values.values())
    if (rows := examples.originals(keys)) is not None:  # A counter may have been copied with its rows.
        values = _without_counters(values, rows)
        keys = _row_keys(values.values())
    keys, spread = examples.spread_common(keys[kept], y, (own[kept] for own in values.values()))
    splits = examples.split(len(y), keys=keys)
    train = np.sort(np.flatnonzero(kept)[splits["train"][:MOMENT_ROWS]])

    columns = list(values)
    features, table = [], np.empty((len(columns), len(y)), np.float32)
    for row in table:  # Each column is let go as the table grows, so that the data are never held twice.
        column = columns.pop(0)
        features.append(feature_of(column, values[column], train))
        row[:] = features[-1].standardised(values.pop(column))[kept]
        pa.default_memory_pool().release_unused()
    inputs = widener(features, table)
    saved = {"label": label.name, **notations, "features": list(map(dataclasses.asdict, features))}
    recipe = Recipe("table", list(inputs(np.arange(1)).shape[1:]), classes, table=saved)
    checksum = fingerprint((table, y, classes, [feature.categories for feature in features]))
    notes = describe(label, features, classes, unlabelled + len(kept) - len(y))
    return Examples(inputs, y, splits, recipe, checksum, notes + spread)


def _usable_columns(settings: DataSettings) -> tuple[Column, list[Column], int]:
    """The label, the columns that are not ids or free text, and the number of rows without a label."""
    sheet = open_sheet(Path(settings.task), [str(settings.label)], settings.encoding)
    place = sheet.place(str(settings.label))
    unwanted = {place, *map(sheet.place, settings.ignore or ())}
    every, unlabelled = read_columns(sheet, [place] if settings.kind == CLASSES else [], settings.decimal, place)

    first = next((column for column in every if column.text(-1)), every[place])
    if _SUM.fullmatch(folded(text := first.text(-1))) and first.counts[first.codes[-1]] == 1:
        raise InputError(f"{sheet.path}: row {first.rows[-1]} begins with {text!r}, so is no example: remove it")
    columns = [column for place, column in enumerate(every) if place not in unwanted and is_usable(column)]
    for column in columns:
        sheet.place(column.name)  # refuses a name that stands twice
        if column.kind == DATE:
            column.choose_century()
    return as_label(every[place], settings.kind), columns, unlabelled


def is_usable(column: Column, ids: re.Pattern[str] = _ID) -> bool:
    if not column.name or (ids.fullmatch(column.name) and column.count_distinct() >= DISTINCT * len(column.rows)):
        return False
    return column.kind != CATEGORY or len(column.texts) <= max(MIN_EXAMPLES, column.counts.sum() / 2)


def as_label(column: Column, kind: str | None) -> Column:
    """Dates are classes, and so are whole numbers that are too long for a float to tell apart."""
    if kind is not None:
        column.kind = NUMBER if kind == REGRESSION else CATEGORY
    elif not isinstance(column, Numbers):
        has_long_codes = parsing.matches(column.sample, r"^\d{16,}$").any()
        column.kind = CATEGORY if has_long_codes or column.kind == DATE else column.kind
    return column


def _targets(column: Column, kind: str | None) -> tuple[np.ndarray, np.ndarray, list[str] | None]:
    """Which rows have a label, their targets as `Examples.y`, and the names of the classes if there are any."""
    if column.kind == NUMBER:
        labels = column.quantities()
        kept = ~np.isnan(labels)
    else:
        labels = column.codes if kind else _without_typos(column)
        are_numbers = len(column.sample) and column.sample_fits(NUMBER).all()  # Among texts, NA is a class.
        kept = parsing.are_filled(column.texts, parsing.NO_QUANTITY if are_numbers else ())[column.codes]
    if (count := int(kept.sum())) < MIN_EXAMPLES:
        raise InputError(f"{column.sheet.path} has {count} rows with a label, and training needs {MIN_EXAMPLES}")
    what = f"{column.sheet.path}: {column.name!r}"
    distinct, _ = np.unique(labels[kept], return_counts=True)  # With counts, NumPy sorts, which is quicker.
    if len(distinct) == 1:
        raise InputError(f"{what} is the same in every row, so there is nothing to learn")
    is_quantity = column.kind == NUMBER
    if is_quantity and (kind or isinstance(column, Numbers) or not examples.are_classes(distinct, count, what)):
        return kept, labels[kept].astype(np.float32)[:, None], None
    if kind is None and examples.are_mostly_single(len(distinct), count):
        raise InputError(
            f"{what} has {len(distinct):,} different texts in {count:,} rows, which do not look like classes: "
            "check --label, or give --kind classes"
        )
    _, firsts, numbers = np.unique(labels[kept], return_index=True, return_inverse=True)
    names = column.texts.take(column.codes[kept][firsts] if is_quantity else distinct)
    order = np.lexsort([np.array(list(map(folded, names.to_pylist()))), parsing.parse_numbers(names, column.notation)])
    return kept, order.argsort()[numbers], names.take(order).to_pylist()


def _without_typos(column: Column) -> np.ndarray:
    """The codes, with a spelling that occurs once taken as a typo of a commoner one. A rare one is refused."""
    counts, keys = column.counts, list(map(loosely, column.texts.to_pylist()))
    usual_of = {keys[code]: code for code in counts.argsort(kind="stable")}
    usual = np.array([usual_of[key] for key in keys])
    if (are_rare := (counts > 1) & (counts < parsing.TYPOS * counts[usual])).any():
        raise InputError(
            f"{column.cell(are_rare)}, which is nearly {str(column.texts[usual[are_rare][0]])!r:.40}: "
            "spell them alike, or give --kind classes to keep them apart"
        )
    return np.where(counts == 1, usual, np.arange(len(keys)))[column.codes]


def commonest(counts: dict[str, int]) -> list[str]:
    repeated = sorted((-count, text) for text, count in counts.items() if count > 1)
    return sorted((text for _, text in repeated[:_MAX_CATEGORIES]), key=folded)


def _varying(columns: list[Column]) -> dict[Column, np.ndarray]:
    """Each column that is not constant, with its values as `Feature.values` will give them."""
    found = {}
    for column in columns:
        if column.kind == CATEGORY:
            values = category_indices(column, commonest(column.counted()), bool((column.codes < 0).any()))
        else:
            values = column.quantities()
        if not (values == values[0]).all() and not np.isnan(values).all():
            found[column] = values
    return found


def _without_counters(values: dict[Column, np.ndarray], rows: Any = slice(None)) -> dict[Column, np.ndarray]:
    """Without the columns that count the `rows`, unless there is no other."""
    counters = [column for column, own in values.items() if column.kind == NUMBER and examples.is_counter(own[rows])]
    return {column: own for column, own in values.items() if column not in counters} or values


def _row_keys(columns: Iterable[np.ndarray]) -> np.ndarray:
    """A 64-bit hash of each row."""
    keys: Any = np.uint64(0)
    for values in columns:
        keys ^= (values + 0.0).view(f"u{values.itemsize}")  # -0.0 is 0.0
        keys ^= keys >> np.uint64(32)
        keys *= _MIXER
    return keys


def feature_of(column: Column, values: np.ndarray, train: np.ndarray) -> Feature:
    gaps = np.isnan(values)
    if column.kind == CATEGORY:
        return Feature(column.name, CATEGORY, bool(gaps.any()), categories=commonest(column.counted()))
    known = values[train][~gaps[train]].astype(np.float64)
    if not len(known) or np.ptp(known) == 0:  # It still varies in a few rows.
        known = values[~gaps].astype(np.float64)
    mean = math.fsum(known.data) / len(known)  # exact, so that it is the same on any hardware
    span = float(np.ptp(known))
    deviation = math.sqrt(math.fsum(((known - mean) ** 2).data) / len(known)) if span else 0.0
    periods = []
    if column.kind == DATE:
        periods = [period for period in (parsing.YEAR, parsing.WEEK) if span >= period]
        periods += [parsing.DAY] * bool(((known - known[0]) % 1).any())
    written = column.notation, column.first_year
    return Feature(column.name, column.kind, bool(gaps.any()), mean, deviation, periods, [], *written)


def describe(label: Column, features: list[Feature], classes: list[str] | None, unlabelled: int) -> list[str]:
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


def column_for(feature: Feature, every: list[Column], saved: dict[str, Any]) -> Column:
    """The column of that name, to be read as in training."""
    column = every[every[0].sheet.place(feature.name)]
    column.kind, column.first_year = feature.kind, feature.first_year
    column.notation = feature.notation or saved["decimal" if feature.kind == NUMBER else "dates"]
    return column


def inputs(path: Path, saved: dict[str, Any], given: DataSettings, notify: Callable[[str], None]) -> Iterator[Inputs]:
    """New rows to predict for. Columns are found by name, and those that the model does not read are passed on."""
    features = [Feature(**feature) for feature in saved["features"]]
    sheet = open_sheet(path, [feature.name for feature in features], given.encoding)
    numeric = {sheet.place(feature.name) for feature in features if feature.kind == NUMBER}
    every, _ = read_columns(sheet, set(range(len(sheet.names))) - numeric, given.decimal)
    columns = [column_for(feature, every, saved) for feature in features]
    uses = Counter(columns)
    if twice := [feature.name for feature, column in zip(features, columns, strict=True) if uses[column] > 1]:
        raise InputError(f"{path} has one column for {listed(twice)}, and the model needs each")
    settle_notations(columns, given)

    rows = every[0].rows
    table, new_gaps = np.empty((len(features), len(rows)), np.float32), []
    for feature, column, values in zip(features, columns, table, strict=True):
        values[:] = feature.standardised(feature.values(column))
        new_gaps += [feature.name] if np.isnan(values).any() and not feature.has_gaps else []
        if feature.kind == CATEGORY and (unknown := column.texts.take(np.unique(column.codes[values < 0])).to_pylist()):
            notify(f"{feature.name!r} has values that training saw too rarely or never: {listed(unknown)}")
    if new_gaps:
        notify(f"no training row had an empty cell for {listed(new_gaps)}: such cells count as average")
    widened, others = widener(features, table), [column for column in every if column.name and column not in uses]
    for start in range(0, len(rows), _PREDICTED_AT_ONCE):
        part = np.arange(start, min(start + _PREDICTED_AT_ONCE, len(rows)))
        codes = {other: pa.array(other.codes[part], mask=other.codes[part] < 0) for other in others}
        passed = [(other.name, other.texts.take(own).to_pylist()) for other, own in codes.items()]
        yield Inputs(widened(part), [("row", rows[part].tolist()), *passed])
