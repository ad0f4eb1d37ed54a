"""What the text of a cell stands for: a number, a date, or nothing."""

from __future__ import annotations

import contextlib
import datetime
import math
import re
import warnings
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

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
