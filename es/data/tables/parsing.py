"""Parsing a sheet into columns of numbers, dates or categories. An ambiguous column is refused."""

from __future__ import annotations

import contextlib
import datetime
import math
import re
import warnings
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from es.core.errors import InputError
from es.data.settings import DataSettings
from es.data.tables.sheets import Block, Sheet

NUMBER, DATE, CATEGORY = "number", "date", "category"
POINT, COMMA, DAY_FIRST, MONTH_FIRST = "point", "comma", "day-first", "month-first"
_NOTATIONS = {NUMBER: (POINT, COMMA), DATE: (DAY_FIRST, MONTH_FIRST)}
_FLAGS = {NUMBER: "decimal", DATE: "dates"}
FEW = 10  # So few distinct numbers may stand beside words, as 2, 4 and "more" do.
TYPOS = 0.05  # the share of cells that may be mistyped
YEAR, WEEK, DAY = 365.2425, 7.0, 1.0  # in days
MISSING = ["na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "?", "\\n", "#n/a", "#div/0!", "#value!", "#num!"]
NO_QUANTITY = [*MISSING, "none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", "#ref!", "#name?", "#null!"]
_LARGEST = 1e30  # Differences and sums of these still fit in float32.
_LARGEST_EXACT = 2.0**53  # A float64 merges whole numbers from here on.
_SAMPLED_TEXTS, _SAMPLED_CELLS = 2000, 200
_FLOAT32_SPREADS = 100  # Numbers that lie further from 0 than so many times their spread need float64.
_FIRST_YEAR = 1930  # of those that two digits stand for in a spreadsheet
_MOST_YEARS = 80  # A longer span of such years may run over that first one.
_GAPS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"  # in thousands
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_TIME = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?( ?(z|utc|gmt|[-+]\d\d(:?\d\d)?))?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_LAST = r"(?P<first>\d{1,2})(?P<mark>[-/.])(?P<second>\d{1,2})(?P=mark)(\d\d){1,2}"
_DAYS = [r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}", r"\d{4}-\d\d", _YEAR_LAST]
_DAYS += [rf"\d{{1,2}}\.?[- ]{_MONTH}[-, ]+(\d\d){{1,2}}", rf"{_MONTH} (\d{{1,2}},? )?\d{{4}}"]
_DATE = re.compile(rf"([a-z]+, )?(?P<day>{'|'.join(_DAYS)})((,? +|t){_TIME})?|{_TIME}", re.IGNORECASE)
_SHORT_YEAR = r"^\D*\d{1,2}[-/. ]+\w+[-/., ]+\d\d\b"


def _trimmed(cells: pa.Array, missing: Sequence[str] = ()) -> pa.Array:
    """As text, and null where that is empty or, in any case, one of the `missing`."""
    text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    return pc.if_else(pc.is_in(pc.utf8_lower(text) if missing else text, pa.array(["", *missing])), None, text)


def _mask(condition: pa.Array) -> np.ndarray:
    return condition.fill_null(False).to_numpy(zero_copy_only=False)


def are_filled(cells: pa.Array, missing: Sequence[str] = ()) -> np.ndarray:
    return _mask(_trimmed(cells, missing).is_valid())


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return _mask(pc.match_substring_regex(text, pattern))


def _floats(cells: pa.Array) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def parse_numbers(cells: pa.Array, decimal: str | None) -> np.ndarray:
    """float64. NaN where a cell is empty, and infinite where it holds anything else than a finite number."""
    with contextlib.suppress(pa.ArrowInvalid):  # Most columns are plain, and this is ten times as quick as the rest.
        if decimal != COMMA or cells.type != pa.string():
            return _floats(cells)
        if not matches(cells, r"\.").any():
            return _floats(pc.replace_substring(cells, ",", "."))

    text = _trimmed(cells, NO_QUANTITY)
    bare = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    bare = pc.replace_substring_regex(bare, r"\pZ*(\p{Sc}\pZ*|%(\)?)$)", r"\2")
    bare = pc.replace_substring_regex(bare, r"^\((.*)\)$", r"-\1")  # as accountants write a debit
    mark, thousands = (",", ".") if decimal == COMMA else (".", ",")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}{_GAPS}]\d{{3}})+)"
    fits = pc.match_substring_regex(bare, rf"^[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$")
    plain = pc.replace_substring(pc.replace_substring_regex(bare, f"[{thousands}{_GAPS}]", ""), mark, ".")
    return _floats(pc.if_else(fits, plain, "inf")) / np.where(matches(text, "%"), 100, 1)


def parse_dates(cells: pa.Array, order: str | None, first_year: int | None) -> np.ndarray:
    """Days since 1970, with NaN and infinity as for numbers. Without an `order`, 01/02/2024 is not read."""
    text = _trimmed(cells, NO_QUANTITY)
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            return _floats(text.cast(pa.timestamp("us", zone)).cast(pa.int64())) / 86_400e6
    with warnings.catch_warnings(action="ignore"):  # of the names of time zones
        return np.array([math.nan if one is None else _days(one, order, first_year) for one in text.to_pylist()])


def _days(text: str, order: str | None, first_year: int | None) -> float:
    if (match := _DATE.fullmatch(text)) is None or (order is None and match["first"] != match["second"]):
        return math.inf
    is_day_first = bool(match["first"]) and order == DAY_FIRST
    if match["first"] and int(match["second" if is_day_first else "first"]) > 12:
        return math.inf  # The parser would swap the two without a word.
    if first_year is not None and match["day"] and re.match(_SHORT_YEAR, text):
        end = match.end("day")
        text = f"{text[: end - 2]}{first_year + (int(text[end - 2 : end]) - first_year) % 100}{text[end:]}"
    try:
        return (parser.parse(text, default=_EPOCH, dayfirst=is_day_first) - _EPOCH).total_seconds() / 86_400
    except (ValueError, OverflowError):
        return math.inf


class Column:
    """A column as its distinct `texts`, and for each row the index of its text, which is -1 for an empty cell."""

    rows: np.ndarray  # their numbers in the sheet
    texts: pa.Array
    codes: np.ndarray
    counts: np.ndarray  # of each text
    notation: str | None = None  # one of its kind's, if that is known
    first_year: int | None = None  # of the hundred that two digits stand for
    _mark: str | None = None  # the decimal one, if it was known while the cells were read

    def __init__(self, sheet: Sheet, name: str) -> None:
        self.sheet, self.name = sheet, name
        self._blocks: list[pa.Array] = []

    def append(self, cells: pa.Array) -> bool:
        """Returns whether the cells fit the column."""
        if pa.types.is_floating(cells.type):  # Their texts will be our own, so leave no doubt.
            self.kind, self._mark = NUMBER, POINT
        self._blocks.append(cells.dictionary_encode())
        return True

    def finish(self, rows: np.ndarray) -> None:
        written, self._blocks = pa.chunked_array(self._blocks).combine_chunks(), []
        coded = _trimmed(written.dictionary).dictionary_encode()
        codes = np.append(coded.indices.fill_null(-1).to_numpy(), -1).astype(np.min_scalar_type(-2 - len(coded)))
        self.rows, self.texts, self.codes = rows, coded.dictionary, codes[written.indices.fill_null(-1).to_numpy()]
        self.counts = np.bincount(self.codes + 1)[1:]

    def text(self, index: int) -> str:
        return self.texts[code].as_py() if (code := self.codes[index]) >= 0 else ""

    def cell(self, wanted: np.ndarray) -> str:
        """For a message: the first row whose text is `wanted`, which has a truth value for each text."""
        first = int(np.append(wanted, False)[self.codes].argmax())
        return f"{self.sheet.path}: row {self.rows[first]} has {self.text(first)!r:.40} for {self.name!r}"

    def counted(self) -> dict[str, int]:
        return dict(zip(self.texts.to_pylist(), self.counts.tolist(), strict=True))

    def count_distinct(self) -> int:
        return int(are_filled(self.texts, NO_QUANTITY).sum())

    @cached_property
    def _sampled(self) -> np.ndarray:
        """The indices of some texts from all over the column, without those that stand for a missing number."""
        indices = np.flatnonzero(are_filled(self.texts, NO_QUANTITY))
        return indices[:: 1 + len(indices) // _SAMPLED_TEXTS]

    @property
    def sample(self) -> pa.Array:
        return self.texts.take(self._sampled)

    def _readings(self, kind: str, texts: pa.Array) -> np.ndarray:
        """[2, texts]: their values in each notation of the `kind`."""
        if kind == NUMBER:
            return np.array([parse_numbers(texts, mark) for mark in _NOTATIONS[NUMBER]])
        return np.array([parse_dates(texts, order, _FIRST_YEAR) for order in _NOTATIONS[DATE]])

    def sample_fits(self, kind: str) -> np.ndarray:
        return np.isfinite(self._readings(kind, self.sample)).any(0)

    @cached_property
    def kind(self) -> str:
        """Numbers or dates with stray words among them keep their kind, so that reading them names those cells."""
        shares = self.counts[self._sampled] / self.counts[self._sampled].sum()
        are_numbers = self.sample_fits(NUMBER)
        if shares[are_numbers].sum() <= 0.5:
            return DATE if shares[self.sample_fits(DATE)].sum() > 0.5 else CATEGORY
        numbers = self.sample.filter(are_numbers)
        lettered = ~are_numbers
        if lettered.any():  # The pattern is slow to compile.
            lettered &= matches(self.sample, r"\pL.*\d|\d.*\pL")
        has_codes = matches(numbers, r"^0\d").any() or shares[lettered].sum() > max(TYPOS, shares.min())
        if has_codes and matches(numbers, r"^\d+$").all():  # as postcodes and tickets are
            return CATEGORY
        return NUMBER if are_numbers.all() or len(numbers) > FEW else CATEGORY

    def quantities(self) -> np.ndarray:
        """Each row's number or date, and NaN where a cell is empty."""
        if self.kind == DATE:
            values = parse_dates(self.texts, self.notation, self.first_year)
        else:
            values = parse_numbers(self.texts, self.notation)
        if (misfits := np.abs(values) > _LARGEST).any():
            written = f" ({self.notation})" if self.notation not in (None, POINT) else ""
            raise InputError(f"{self.cell(misfits)}, which is a column of {self.kind}s{written}: mend or empty it")
        return np.append(values, np.nan)[self.codes]

    def shown_notation(self) -> str | None:
        """The one that more of its cells fit. Of numbers, a few outside the sample may tell."""
        if self._mark is not None:
            return self._mark
        for some in (self._sampled, np.arange(len(self.texts))) if self.kind == NUMBER else (self._sampled,):
            first, second = np.isinf(self._readings(self.kind, self.texts.take(some))) @ self.counts[some]
            if first != second:
                return _NOTATIONS[self.kind][int(second < first)]
        return None

    def assumed_notation(self) -> str | None:
        """The notation where nothing shows it, or a refusal. None if it makes no difference."""
        first, second = self._readings(self.kind, self.sample)
        differs = (first != second) & np.isfinite(first) & np.isfinite(second)
        if not differs.any():
            return None
        if self.kind == DATE and matches(self.sample, r"\d\.\d+\.\d")[differs].all():
            return DAY_FIRST
        if self.kind == NUMBER and self.sheet.separator not in (";", None) and not matches(self.sample, ",").any():
            return POINT
        cell = self.cell(_mask(pc.is_in(self.texts, self.sample.filter(differs))))
        ways = " or ".join(f"--{_FLAGS[self.kind]} {way}" for way in _NOTATIONS[self.kind])
        raise InputError(f"{cell}, which can be read in two ways: give {ways}")

    def choose_century(self) -> None:
        """Two digits then stand for the hundred years around the sample's dates."""
        days = self._readings(DATE, self.sample)
        years = 1970 + days[np.isfinite(days)] // YEAR
        if np.ptp(years) > _MOST_YEARS and (are_short := matches(self.texts, _SHORT_YEAR)).any():
            raise InputError(f"{self.cell(are_short)}, whose century is in doubt: write the years in full")
        self.first_year = int(years.min() + years.max()) // 2 - 50


class Numbers(Column):
    """A column that is parsed while it is read, and keeps no texts, since a long one may have millions.

    It is held in float32 until a number would be changed by that, unless it `may_round`.
    """

    kind = NUMBER
    _values: np.ndarray

    def __init__(self, sheet: Sheet, name: str, mark: str | None, may_round: bool) -> None:
        super().__init__(sheet, name)
        self._mark, self._may_round = mark, may_round  # With no decimal mark, the cells must be plain whole numbers.
        self._dtype: type = np.float32
        self._parsed = pa.BufferOutputStream()

    def append(self, cells: pa.Array) -> bool:
        if self._mark is None and not _are_integers(cells):
            return False
        values = parse_numbers(cells, self._mark)
        if (np.abs(values) > (_LARGEST if self._mark else _LARGEST_EXACT)).any():
            return False
        if not (self._may_round or np.array_equal(values.astype(self._dtype), values, equal_nan=True)):
            earlier: np.ndarray = np.frombuffer(self._parsed.getvalue(), self._dtype)
            self._dtype, self._parsed = np.float64, pa.BufferOutputStream()
            self._parsed.write(earlier.astype(np.float64))
        self._parsed.write(values.astype(self._dtype))
        return True

    def finish(self, rows: np.ndarray) -> None:
        self.rows, self._values = rows, np.frombuffer(self._parsed.getvalue(), self._dtype)

    def text(self, index: int) -> str:
        return "" if np.isnan(self._values[index]) else str(self._values[index])

    def count_distinct(self) -> int:
        return len(np.unique(self._values[~np.isnan(self._values)]))

    def quantities(self) -> np.ndarray:
        return self._values

    def shown_notation(self) -> str | None:
        return self._mark

    def assumed_notation(self) -> str | None:
        return None


def _are_integers(cells: pa.Array) -> bool:
    """Not if one is a code with a leading zero."""
    if cells.type != pa.string():
        return pa.types.is_integer(cells.type)
    try:
        return pc.starts_with(cells, "0").true_count <= pc.equal(cells.cast(pa.int64()), 0).true_count
    except pa.ArrowInvalid:
        return False


def _new_column(sheet: Sheet, place: int, first: pa.Array, decimal: str | None, is_label: bool, exact: bool) -> Column:
    """`Numbers` if its `first` cells leave no doubt of that. A label must have fractions, or it may name classes."""
    name = sheet.names[place]
    sample = first[:: 1 + len(first) // _SAMPLED_CELLS]
    mark = POINT if pa.types.is_floating(first.type) else None
    if mark is None and not _are_integers(first):
        marks = [mark for mark in (POINT, COMMA) if not np.isinf(parse_numbers(sample, mark)).any()]
        if len(marks) != 1 or decimal not in (None, mark := marks[0]):
            return Column(sheet, name)
    values = parse_numbers(first, mark)
    known = values[np.abs(values) <= _LARGEST]
    has_fractions = (known != known.round()).any()
    if not len(known) or (not has_fractions and (is_label or np.abs(known).max() > _LARGEST_EXACT)):
        return Column(sheet, name)
    low, middle, high = np.quantile(known, [0.25, 0.5, 0.75])
    is_near_zero = max(abs(middle), 1 / _LARGEST) < _FLOAT32_SPREADS * (high - low)
    return Numbers(sheet, name, mark, may_round=has_fractions and is_near_zero and not exact)


def read_columns(
    sheet: Sheet,
    as_text: Collection[int],
    decimal: str | None,
    label: int | None = None,
    missing: Sequence[str] = (),
    exact: bool = False,
) -> tuple[list[Column], int]:
    """All columns, and the number of rows that were left out because their `label` is empty or `missing`.

    Empty rows and repeats of the header are skipped. Columns that are not wanted `as_text` may become `Numbers`, whose
    fractions may be rounded unless they must be `exact`. If a later cell does not fit, the sheet is read again.
    """
    columns: list[Column] = []
    misfits, masks, unlabelled = set(), [], 0
    for block in sheet.blocks():
        is_row = ~_are_rows_of(block, [""] * len(block)) & ~_are_rows_of(block, sheet.names)
        kept = is_row if label is None else is_row & are_filled(block[label], missing)
        masks.append(kept)
        unlabelled += int(is_row.sum() - kept.sum())
        for place, cells in enumerate(block if kept.any() else []):
            cells = cells if kept.all() else cells.filter(kept)
            if place == len(columns) and place in as_text:
                columns.append(Column(sheet, sheet.names[place]))
            elif place == len(columns):
                columns.append(_new_column(sheet, place, cells, decimal, place == label, exact))
            if not columns[place].append(cells):
                misfits.add(place)
    if misfits:
        del columns
        return read_columns(sheet, {*as_text, *misfits}, decimal, label, missing, exact)
    if not columns:
        raise InputError(f"{sheet.path} has no rows" + " with a label" * bool(unlabelled))
    rows = sheet.first_row + np.flatnonzero(np.concatenate(masks))
    for column in columns:
        column.finish(rows)
        pa.default_memory_pool().release_unused()
    return columns, unlabelled


def _are_rows_of(block: Block, texts: list[str]) -> np.ndarray:
    found = np.ones(len(block[0]), bool)
    for cells, text in zip(block, texts, strict=True):
        found[found] = _mask(pc.equal(_trimmed(cells.filter(found)).fill_null(""), text))
        if not found.any():
            break
    return found


def settle_notations(columns: Sequence[Column], given: DataSettings) -> dict[str, str | None]:
    """Set the notation of each column, and return the whole file's. One that a column has already is from training.

    What the user has `given` comes first, then what the column shows, then what the others show against training.
    """
    whole = {}
    for kind, flag in _FLAGS.items():
        shown = {column: column.shown_notation() for column in columns if column.kind == kind}
        for column in [column for column, own in shown.items() if own == POINT and column.sheet.separator is None]:
            column.notation = shown.pop(column)  # A workbook's real numbers say nothing of how its texts are written.
        others = {own for column, own in shown.items() if own not in (None, column.notation)}
        whole[flag] = getattr(given, flag) or (others.pop() if len(others) == 1 else None)
        for column, own in shown.items():
            column.notation = getattr(given, flag) or own or whole[flag] or column.notation or column.assumed_notation()
    return whole
