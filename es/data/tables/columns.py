"""What a column holds and how it is written. Doubt is an error."""

from __future__ import annotations

import contextlib
import datetime
import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from es.core.errors import InputError
from es.data.settings import DataSettings
from es.data.tables import columns as cells
from es.data.tables.sheets import Sheet, folded

POINT, COMMA = "point", "comma"
DAY_FIRST, MONTH_FIRST = "day-first", "month-first"
FEW = 10  # Numbers of so few kinds may stand beside words, as 2, 4 and "more" do.
LARGEST = 1e30  # Differences and sums of these still fit in float32.
YEAR, WEEK, DAY = 365.2425, 7.0, 1.0  # in days
MISSING = ["na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "?", "\\n", "#n/a", "#div/0!", "#value!", "#num!"]
NO_QUANTITY = [*MISSING, "none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", "#ref!", "#name?", "#null!"]
_GAPS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"  # in thousands
_MARKS = {POINT: (".", ","), COMMA: (",", ".")}  # the decimal one, and that of thousands
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_DAY_SECONDS = 86_400
_TIME = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)?( ?[ap]m)?( ?(z|utc|gmt|[-+]\d\d(:?\d\d)?))?"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR_LAST = r"(?P<first>\d{1,2})(?P<mark>[-/.])(?P<second>\d{1,2})(?P=mark)(\d\d){1,2}"
_DAYS = [r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}", r"\d{4}-\d\d", _YEAR_LAST]
_DAYS += [rf"\d{{1,2}}\.?[- ]{_MONTH}[-, ]+(\d\d){{1,2}}", rf"{_MONTH} (\d{{1,2}},? )?\d{{4}}"]
_DATE = re.compile(rf"([a-z]+, )?(?P<day>{'|'.join(_DAYS)})((,? +|t){_TIME})?|{_TIME}", re.IGNORECASE)
SHORT_YEAR = r"^\D*\d{1,2}[-/. ]+\w+[-/., ]+\d\d\b"


def text_of(cells: pa.Array, missing: Sequence[str] = ()) -> pa.Array:
    """Trimmed, and null where that is empty or in any case one of the `missing`."""
    text = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    return pc.if_else(pc.is_in(pc.utf8_lower(text) if missing else text, pa.array(["", *missing])), None, text)


def where(condition: pa.Array) -> np.ndarray:
    return condition.fill_null(False).to_numpy(zero_copy_only=False)


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    return where(pc.match_substring_regex(text, pattern))


def numbers(cells: pa.Array, decimal: str) -> np.ndarray:
    """float64. NaN where a cell is empty, and infinite where it holds anything else than a finite number."""
    with contextlib.suppress(pa.ArrowInvalid):  # Most columns are plain, and this is ten times as quick as the rest.
        if decimal == POINT or cells.type != pa.string():
            return _floats(cells)
        if not matches(cells, r"\.").any():
            return _floats(pc.replace_substring(cells, ",", "."))

    text = text_of(cells, NO_QUANTITY)
    bare = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    bare = pc.replace_substring_regex(bare, r"\pZ*(\p{Sc}\pZ*|%(\)?)$)", r"\2")
    bare = pc.replace_substring_regex(bare, r"^\((.*)\)$", r"-\1")  # as accountants write a debit
    mark, thousands = _MARKS[decimal]
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}{_GAPS}]\d{{3}})+)"
    fits = pc.match_substring_regex(bare, rf"^[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$")
    plain = pc.replace_substring(pc.replace_substring_regex(bare, f"[{thousands}{_GAPS}]", ""), mark, ".")
    return _floats(pc.if_else(fits, plain, "inf")) / np.where(matches(text, "%"), 100, 1)


def _floats(cells: pa.Array) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def days(cells: pa.Array, order: str | None, first_year: int | None) -> np.ndarray:
    """Since 1970, with NaN and infinity as for `numbers`. Without an `order`, 01/02/2024 is not read."""
    text = text_of(cells, NO_QUANTITY)
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            return _floats(text.cast(pa.timestamp("us", zone)).cast(pa.int64())) / (1e6 * _DAY_SECONDS)
    with warnings.catch_warnings(action="ignore"):  # of the names of time zones
        return np.array([math.nan if one is None else _days(one, order, first_year) for one in text.to_pylist()])


def _days(text: str, order: str | None, first_year: int | None) -> float:
    if (match := _DATE.fullmatch(text)) is None:
        return math.inf
    is_day_first = bool(match["first"]) and order == DAY_FIRST
    if match["first"] and int(match["second" if is_day_first else "first"]) > 12:
        return math.inf  # The parser would swap the two without a word.
    if order is None and match["first"] != match["second"]:
        return math.inf
    if first_year is not None and match["day"] and re.match(SHORT_YEAR, text):
        end = match.end("day")
        text = f"{text[: end - 2]}{first_year + (int(text[end - 2 : end]) - first_year) % 100}{text[end:]}"
    try:
        return (parser.parse(text, default=_EPOCH, dayfirst=is_day_first) - _EPOCH).total_seconds() / _DAY_SECONDS
    except (ValueError, OverflowError):
        return math.inf


NUMBER, DATE, CATEGORY = "number", "date", "category"
_NOTATIONS = {NUMBER: (POINT, COMMA), DATE: (DAY_FIRST, MONTH_FIRST)}
_FLAGS = {NUMBER: "decimal", DATE: "dates"}
_SAMPLED = 2000  # different texts
_SLIPS = 0.05  # the share of cells that may be slips of the hand
_FIRST_YEAR = 1930  # of those that two digits stand for in a spreadsheet
_MOST_YEARS = 80  # A longer span of such years may run over that first one.
_ENDING = re.compile(r"^(-?\d+)[.,]0+$|(?<=[^\W\d]{2})\.$")  # of a whole number, or of a word


class Column:
    """Unless its cells are numbers already, it is judged by its different `texts`."""

    def __init__(self, sheet: Sheet, place: int, parts: list[pa.Array], rows: np.ndarray, mark: str | None) -> None:
        self.sheet = sheet
        self.name = sheet.names[place]
        self.cells = pa.chunked_array(parts)
        self.rows = rows  # their numbers
        self.is_typed = pa.types.is_primitive(self.cells.type)
        self._mark = mark  # that its cells showed before they were typed
        self.notation: str | None = None  # one of its kind's, if that is known
        self.first_year: int | None = None  # of the hundred that two digits stand for

    @cached_property
    def _coded(self) -> tuple[pa.Array, np.ndarray]:
        written = self.cells.dictionary_encode().combine_chunks()
        return _encoded(cells.text_of(written.dictionary), written.indices.fill_null(-1).to_numpy())

    @property
    def texts(self) -> pa.Array:
        return self._coded[0]

    @property
    def codes(self) -> np.ndarray:
        """Each row's place among the texts, and -1 for an empty cell."""
        return self._coded[1]

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes + 1)[1:]

    @property
    def spellings(self) -> dict[str, int]:
        return dict(zip(self.texts.to_pylist(), self.counts.tolist(), strict=True))

    @cached_property
    def _sampled(self) -> np.ndarray:
        """Places all over the texts, but for those that would be gaps among quantities."""
        places = np.flatnonzero(cells.where(cells.text_of(self.texts, cells.NO_QUANTITY).is_valid()))
        return places[:: 1 + len(places) // _SAMPLED]

    @property
    def sample(self) -> pa.Array:
        return self.texts.take(self._sampled)

    @cached_property
    def _as_numbers(self) -> np.ndarray:
        return np.array([cells.numbers(self.sample, mark) for mark in _NOTATIONS[NUMBER]])

    @cached_property
    def _as_dates(self) -> np.ndarray:
        return np.array([cells.days(self.sample, order, _FIRST_YEAR) for order in _NOTATIONS[DATE]])

    @property
    def _readings(self) -> np.ndarray:
        """[2, sample]: under each of its kind's notations."""
        return self._as_dates if self.kind == DATE else self._as_numbers

    @property
    def is_number(self) -> np.ndarray:
        return np.isfinite(self._as_numbers).any(0)

    @cached_property
    def kind(self) -> str:
        """Quantities with stray words are still quantities, so that reading them names those cells."""
        if self.is_typed:
            return NUMBER
        shares = self.counts[self._sampled] / self.counts[self._sampled].sum()
        if shares[self.is_number].sum() <= 0.5:
            return DATE if shares[np.isfinite(self._as_dates).any(0)].sum() > 0.5 else CATEGORY
        numbers = self.sample.filter(self.is_number)
        lettered = ~self.is_number
        if lettered.any():  # The pattern is slow to compile.
            lettered &= cells.matches(self.sample, r"\pL.*\d|\d.*\pL")
        has_codes = cells.matches(numbers, r"^0\d").any() or shares[lettered].sum() > max(_SLIPS, shares.min())
        if has_codes and cells.matches(numbers, r"^\d+$").all():  # as postcodes and tickets are
            return CATEGORY
        return NUMBER if self.is_number.all() or len(numbers) > cells.FEW else CATEGORY

    def quantities(self) -> np.ndarray:
        """float64 for each row, and NaN where a cell is empty."""
        is_read = self.is_typed and self.kind == NUMBER
        values = cells.numbers(self.cells, POINT) if is_read else self._of_texts[self.codes]
        if (misfits := np.abs(values) > cells.LARGEST).any():
            written = f" ({self.notation})" if self.notation not in (None, POINT) else ""
            raise InputError(f"{self._cell(misfits)}, which is a column of {self.kind}s{written}: mend or empty it")
        return values

    def drained(self, of_texts: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """The quantities, or what the texts stand for, a block at a time. Each block's cells are let go."""
        if of_texts is None and not (self.is_typed and self.kind == NUMBER):
            of_texts = self._of_texts
        codes = np.empty(0, int) if of_texts is None else self.codes
        parts, self.cells = self.cells.chunks, None
        while parts:
            part = parts.pop(0)
            yield cells.numbers(part, POINT) if of_texts is None else of_texts[codes[: len(part)]]
            codes = codes[len(part) :]

    @cached_property
    def _of_texts(self) -> np.ndarray:
        if self.kind == DATE:
            return np.append(cells.days(self.texts, self.notation, self.first_year), np.nan)
        return np.append(cells.numbers(self.texts, self.notation or POINT), np.nan)

    def _cell(self, wanted: np.ndarray) -> str:
        first = int(wanted.argmax())
        return f"{self.sheet.path}: row {self.rows[first]} has {str(self.cells[first].as_py())!r:.40} for {self.name!r}"

    def _sampled_cell(self, wanted: np.ndarray) -> str:
        return self._cell(np.isin(self.codes, self._sampled[wanted]))

    def places_among(self, categories: list[str], has_gaps: bool = False) -> np.ndarray:
        """For each text, and last for a gap. Any other is -1, unless it is one spelt otherwise, or a known gap."""
        exact: dict[str, float] = {text: place for place, text in enumerate(categories)}
        keys = Counter(map(key_of, categories))
        loose = dict.fromkeys(cells.MISSING * has_gaps, np.nan)
        loose |= {key_of(text): place for text, place in exact.items() if keys[key_of(text)] == 1}
        places = [exact[text] if text in exact else loose.get(key_of(text), -1) for text in self.texts.to_pylist()]
        return np.array([*places, np.nan])

    def codes_without_slips(self) -> np.ndarray:
        """A spelling that occurs once is a slip for a commoner one. A rare one may be, so it is refused."""
        keys = list(map(key_of, self.texts.to_pylist()))
        commonest = {keys[code]: code for code in self.counts.argsort(kind="stable")}
        usual = np.array([commonest[key] for key in keys])
        if (are_rare := (self.counts > 1) & (self.counts < _SLIPS * self.counts[usual])).any():
            raise InputError(
                f"{self._cell(are_rare[self.codes])}, which is nearly {str(self.texts[usual[are_rare][0]])!r:.40}: "
                "spell them alike, or give --kind classes to keep them apart"
            )
        return np.where(self.counts == 1, usual, np.arange(len(keys)))[self.codes]

    def shown(self) -> str | None:
        """The notation that more of its cells fit."""
        if self.is_typed:
            return self._mark or (POINT if pa.types.is_floating(self.cells.type) else None)
        first, second = (self.counts[self._sampled][np.isinf(values)].sum() for values in self._readings)
        if first == second and self.kind == NUMBER:  # A few cells outside the sample may tell.
            first, second = (np.isinf(cells.numbers(self.texts, mark)).sum() for mark in _NOTATIONS[NUMBER])
        return None if first == second else _NOTATIONS[self.kind][int(second < first)]

    def guessed(self) -> str | None:
        """The notation, where nothing shows it. None if it makes no difference."""
        if self.is_typed:
            return None
        first, second = self._readings
        differs = (first != second) & np.isfinite(first) & np.isfinite(second)
        if not differs.any():
            return None
        if self.kind == DATE and cells.matches(self.sample, r"\d\.\d+\.\d")[differs].all():
            return DAY_FIRST
        may_have_commas = self.sheet.separator in (";", None) or cells.matches(self.sample, ",").any()
        if self.kind == NUMBER and not may_have_commas:
            return POINT
        ways = " or ".join(f"--{_FLAGS[self.kind]} {way}" for way in _NOTATIONS[self.kind])
        raise InputError(f"{self._sampled_cell(differs)}, which can be read in two ways: give {ways}")

    def choose_century(self) -> None:
        """Two digits then stand for the hundred years around the sample's."""
        years = 1970 + self._as_dates[np.isfinite(self._as_dates)] // cells.YEAR
        are_short = cells.matches(self.sample, cells.SHORT_YEAR)
        if are_short.any() and np.ptp(years) > _MOST_YEARS:
            raise InputError(f"{self._sampled_cell(are_short)}, whose century is in doubt: write the years in full")
        self.first_year = int(years.min() + years.max()) // 2 - 50


def _encoded(texts: pa.Array, places: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """The different `texts`, and `places` among them in the smallest type. Null is -1."""
    coded = texts.dictionary_encode()
    renumbered = np.append(coded.indices.fill_null(-1).to_numpy(), -1)
    return coded.dictionary, renumbered.astype(np.min_scalar_type(-2 - len(texts)))[places]


def key_of(text: str) -> str:
    """Without case, spacing, a final full stop or a fraction of zero."""
    return _ENDING.sub(r"\1", folded(text))


def settle_notations(columns: Sequence[Column], given: DataSettings) -> dict[str, str | None]:
    """Set that of each column, and return the whole file's. One that a column has already is from training.

    What the user has `given` comes first, then what the column shows, then what the others show against training.
    """
    whole = {}
    for kind, flag in _FLAGS.items():
        shown = {column: column.shown() for column in columns if column.kind == kind}
        for column in [column for column, own in shown.items() if own == POINT and column.sheet.separator is None]:
            column.notation = shown.pop(column)  # A workbook's real numbers say nothing of how its texts are written.
        others = {own for column, own in shown.items() if own not in (None, column.notation)}
        whole[flag] = getattr(given, flag) or (others.pop() if len(others) == 1 else None)
        for column, own in shown.items():
            column.notation = getattr(given, flag) or own or whole[flag] or column.notation or column.guessed()
    return whole


_SAMPLED = 200  # cells
_FLOAT32_SPREADS = 100  # Numbers that lie further from 0 than so many times their spread need float64.


class _Typing(NamedTuple):
    """How a column's cells become numbers."""

    type: pa.DataType
    mark: str | None = None  # the decimal one

    def __call__(self, found: pa.Array) -> pa.Array | None:
        """None if a cell does not fit, or is a code with a leading zero."""
        if self.mark is not None:
            values = cells.numbers(found, self.mark)
            return None if (np.abs(values) > cells.LARGEST).any() else pa.array(values).cast(self.type, safe=False)
        try:
            whole = found.cast(self.type)
        except pa.ArrowInvalid:
            return None
        is_text = found.type == pa.string()
        return None if is_text and pc.starts_with(found, "0").true_count > pc.equal(whole, 0).true_count else whole


def _typing(sheet: Sheet, place: int, first: pa.Array, decimal: str | None, exact: bool) -> _Typing | None:
    """By a column's `first` cells, if they leave no doubt that it holds numbers."""
    for whole in _Typing(pa.int32()), _Typing(pa.int64()):
        if not pa.types.is_floating(first.type) and whole(first) is not None:
            return whole
    some = first[:: 1 + len(first) // _SAMPLED]
    column = Column(sheet, place, [some], np.arange(len(some)), None)
    mark = column.shown() if column.kind == NUMBER and len(column.sample) > cells.FEW else None
    if mark is None or decimal not in (None, mark) or (values := _Typing(pa.float64(), mark)(first)) is None:
        return None
    low, middle, high = np.nanquantile(values, [0.25, 0.5, 0.75])
    fits_float32 = max(abs(middle), 1 / cells.LARGEST) < _FLOAT32_SPREADS * (high - low)
    return _Typing(pa.float32() if fits_float32 and not exact else pa.float64(), mark)


def columns_of(
    sheet: Sheet,
    typable: Collection[int],
    decimal: str | None,
    label: int | None = None,
    missing: Sequence[str] = (),
    exact: bool = False,
) -> tuple[list[Column], int]:
    """Without empty rows, repeats of the header, and rows whose `label` is empty or `missing`, which are counted.

    The `typable` columns become numbers as they are read. If a later cell does not fit, the sheet is read again with
    that column as text. Unless they must be `exact`, fractions may be rounded to float32.
    """
    parts: list[list[pa.Array]] = [[] for _ in sheet.names]
    typings: dict[int, _Typing | None] = {}
    misfits, masks, unlabelled = set(), [], 0
    for block in sheet.blocks():
        is_row = ~_are_rows_of(block, [""] * len(block)) & ~_are_rows_of(block, sheet.names)
        kept = is_row if label is None else is_row & cells.where(cells.text_of(block[label], missing).is_valid())
        masks.append(kept)
        unlabelled += int(is_row.sum() - kept.sum())
        for place, found in enumerate(block if kept.any() else []):
            found = found if kept.all() else found.filter(kept)
            if place in typable and place not in typings:
                typings[place] = _typing(sheet, place, found, decimal, exact)
            if typing := typings.get(place):
                found = typing(found)
            if found is None:
                misfits.add(place)
            else:
                parts[place].append(found.dictionary_encode() if found.type == pa.string() else found)
    if misfits:
        del parts
        return columns_of(sheet, set(typable) - misfits, decimal, label, missing, exact)
    if not any(parts):
        raise InputError(f"{sheet.path} has no rows" + " with a label" * bool(unlabelled))
    pa.default_memory_pool().release_unused()
    rows = sheet.first_row + np.flatnonzero(np.concatenate(masks))
    marks = {place: typing.mark for place, typing in typings.items() if typing}
    return [Column(sheet, place, own, rows, marks.get(place)) for place, own in enumerate(parts)], unlabelled


def _are_rows_of(block: list[pa.Array], texts: list[str]) -> np.ndarray:
    found = np.ones(len(block[0]), bool)
    for column, text in zip(block, texts, strict=True):
        found[found] = cells.where(pc.equal(cells.text_of(column.filter(found)).fill_null(""), text))
        if not found.any():
            break
    return found
