"""What a column holds and how it is written. Doubt is an error."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from es.core.errors import InputError
from es.data.settings import DataSettings
from es.data.tables import cells
from es.data.tables.cells import COMMA, DAY_FIRST, MONTH_FIRST, POINT
from es.data.tables.sheets import Sheet, folded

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
