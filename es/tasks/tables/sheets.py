"""A file's header, and its columns of cells."""

from __future__ import annotations

import csv
import itertools
import re
import statistics
import unicodedata
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv

from es.errors import InputError
from es.files import open_text, read_as
from es.tasks.tables.cells import FEW

_SEPARATORS = ",;\t|"
_HEAD_ROWS = 50  # The header must be among these.
_HEAD_CHARACTERS = 2**22
_BLOCK_ROWS = 2**14
_MAX_WORKBOOK_BYTES = 2**30  # unzipped
_NAMES_SHOWN = 12
_DECIMAL = re.compile(r"-?(0?\.\d+|\d+\.(\d\d?|\d{4,}))")  # whose point cannot mark thousands
_FAULTS = (OSError, ValueError, KeyError, SyntaxError, csv.Error, zipfile.BadZipFile, pa.ArrowException)
csv.field_size_limit(2**31 - 1)

Rows = list[list[str]]


class Sheet(NamedTuple):
    path: Path
    names: list[str]  # empty where a column has none
    columns: list[pa.ChunkedArray]  # text, or numbers
    first_row: int  # the number that a spreadsheet shows beside it
    separator: str | None = None  # None for a workbook or Parquet

    def place(self, name: str) -> int:
        """Case and spacing count only where they tell two columns apart."""
        if self.names.count(name.strip()) == 1:
            return self.names.index(name.strip())
        places = [place for place, own in enumerate(self.names) if folded(own) == folded(name)]
        if not places:
            raise InputError(f"{self.path} has no column {name!r}; it has: {listed(self.names)}")
        if len(places) > 1:
            raise InputError(f"{self.path} has {len(places)} columns called {name!r}: rename all but one")
        return places[0]


def folded(text: str) -> str:
    """What is left of a name when case, spacing and the spelling of accents are ignored."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def listed(names: Iterable[str]) -> str:
    shown = [f"{name:.40}" if name.isprintable() else f"{name!r:.40}" for name in names if name]
    rest = len(shown) - _NAMES_SHOWN
    return ", ".join(shown[:_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def open_sheet(
    path: Path, expected: Collection[str], encoding: str | None, types: bool = False, first_of_alike: bool = False
) -> Sheet:
    """The header is known by the `expected` names. With `types`, Arrow types the other columns of plain decimals."""
    wanted = set(map(folded, expected))
    with read_as(path, "a table", _FAULTS):
        if path.suffix.lower() == ".parquet":
            return _parquet(path)
        if path.suffix.lower() == ".xlsx":
            return _workbook(path, wanted, first_of_alike)
        return _delimited(path, wanted, encoding, types)


def _headers(path: Path, tops: dict[str, Rows], wanted: set[str]) -> dict[str, int]:
    """Where the header is in each of the `tops` that has most of the `wanted` names, the widest first.

    It is the first row with those names that is not a title, which fills few cells. A later one is data.
    """
    merits = {
        (key, row): (len(wanted.intersection(map(folded, cells))), sum(bool(cell.strip()) for cell in cells))
        for key, top in tops.items()
        for row, cells in enumerate(top[:_HEAD_ROWS])
    }
    most, widest = max(merits.values(), default=(0, 0))
    if not widest:
        raise InputError(f"{path} is empty")
    headers: dict[str, int] = {}
    for (key, row), (found, filled) in merits.items():
        if found == most and filled >= max(widest / 2, min(widest, 2)):
            headers.setdefault(key, row)
    return dict(sorted(headers.items(), key=lambda header: -merits[header][1]))


def _columns(rows: Iterable[list[str]], width: int) -> list[pa.ChunkedArray]:
    padded = ((cells + [""] * width)[:width] for cells in rows)
    parts: list[list[pa.Array]] = [[] for _ in range(width)]
    while block := list(itertools.islice(padded, _BLOCK_ROWS)):
        for own, cells in zip(parts, zip(*block, strict=True), strict=True):
            own.append(pa.array(cells, pa.string()))
    return [pa.chunked_array(own, pa.string()) for own in parts]


def _delimited(path: Path, wanted: set[str], encoding: str | None, types: bool) -> Sheet:
    with open_text(path, encoding) as file:
        head = file.readlines(_HEAD_CHARACTERS)
        tops = {one: list(itertools.islice(_reader(head, one), 2 * _HEAD_ROWS)) for one in _SEPARATORS}
        separator, row = next(iter(_headers(path, tops, wanted).items()))
        top = tops[separator]
        names = _as_wide_as([cell.strip() for cell in top[row]], top[row + 1 :])
        lines = row + 1 + sum("".join(cells).count("\n") for cells in top[: row + 1])
        sheet = Sheet(path, names, [], row + 2, separator)
        typed = [types and folded(name) not in wanted for name in names]
        suits_arrow = file.encoding == "utf-8" and f'{separator} "' not in "".join(head[:_HEAD_ROWS])
        columns = _plain_lines(sheet, lines, top[row + 1 :], typed) if suits_arrow else None
        rows = _checked_rows(sheet, itertools.chain(head[lines:], file))
        return sheet._replace(columns=columns or _columns(rows, len(names)))


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _as_wide_as(names: list[str], below: Rows) -> list[str]:
    """A separator may end the header alone, or all lines but that one."""
    filled = [cells for cells in below if "".join(cells).strip()]
    width = statistics.mode([len(cells) for cells in filled] or [len(names)])
    spare = [*names[width:], *(cell for cells in filled for cell in cells[len(names) :])]
    return names if "".join(spare).strip() else (names + [""] * width)[:width]


def _plain_lines(sheet: Sheet, skipped: int, top: Rows, typed: list[bool]) -> list[pa.ChunkedArray] | None:
    """The columns, if each line is one row of the right width.

    Arrow gets no Python file or function, since its threads abort the process if they hold one at the exit.
    """
    types = {}
    for place, may_be_typed in enumerate(typed):
        first = {cell for cells in top for cell in cells[place : place + 1]}
        are_decimals = may_be_typed and len(first) > FEW and any(map(_DECIMAL.fullmatch, first))
        types[str(place)] = pa.float64() if are_decimals else pa.string()
    reading = pa.csv.ReadOptions(column_names=list(types), skip_rows=skipped)
    parsing = pa.csv.ParseOptions(delimiter=sheet.separator, ignore_empty_lines=False)
    with suppress(pa.ArrowInvalid):
        columns = pa.csv.read_csv(sheet.path, reading, parsing, pa.csv.ConvertOptions(column_types=types)).columns
        parts = (part for column in columns if column.type == pa.string() for part in column.chunks)
        if not any(b"\n" in (text := part.buffers()[2].to_pybytes()) or b"\r" in text for part in parts):
            return columns
    return _plain_lines(sheet, skipped, [], typed) if pa.float64() in types.values() else None  # again, as text


def _checked_rows(sheet: Sheet, lines: Iterable[str]) -> Iterator[list[str]]:
    separator, width = str(sheet.separator), len(sheet.names)
    lines, again = itertools.tee(lines)
    reader = _reader(lines, separator)
    done = 0
    for number, cells in enumerate(reader, sheet.first_row):
        written = list(itertools.islice(again, reader.line_num - done))
        done = reader.line_num
        if len(written) > 1 and not _is_one_row(written, cells, separator):
            raise InputError(f"{sheet.path}, row {number} opens a quote: {written[0]!r:.80}. Close or remove it")
        if len(cells) != width and "".join(cells).strip():
            raise InputError(
                f"{sheet.path}, row {number} has {len(cells)} cells, and the header has {width}: {written[0]!r:.80}. "
                f"Mend or remove it. A cell that holds {separator!r} needs quotes around it"
            )
        yield cells


def _is_one_row(lines: list[str], cells: list[str], separator: str) -> bool:
    """Whether the quotes around a line end are meant. A cell that has both tabs and line ends has swallowed rows."""
    try:
        list(_reader(lines, separator, strict=True))
    except csv.Error:
        return False
    return separator != "\t" or not any("\t" in cell and "\n" in cell for cell in cells)


def _parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    def flat(cells: pa.ChunkedArray) -> pa.ChunkedArray:
        """Lists, records and bytes cannot be features, so their cells count as empty."""
        if pa.types.is_nested(cells.type) or "binary" in str(cells.type):
            return pa.chunked_array([pa.nulls(len(cells), pa.string())])
        if pa.types.is_decimal(cells.type):
            return cells.cast(pa.string()).cast(pa.float64())
        is_number = pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)
        return cells if is_number else cells.cast(pa.string())

    table = pyarrow.parquet.ParquetFile(path).read()
    return Sheet(path, [name.strip() for name in table.column_names], list(map(flat, table.columns)), 1)


def _workbook(path: Path, wanted: set[str], first_of_alike: bool) -> Sheet:
    """Hidden sheets are skipped. A formula gives the value that was last computed."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    if size > _MAX_WORKBOOK_BYTES:
        raise InputError(f"{path} unzips to {size:,} bytes, over the limit of {_MAX_WORKBOOK_BYTES:,}: save it as CSV")
    with warnings.catch_warnings(action="ignore"):  # of styles and extensions
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    with closing(book):
        shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        tops = {sheet.title: list(itertools.islice(_rows_of(sheet), _HEAD_ROWS)) for sheet in shown}
        headers = _headers(path, tops, wanted)
        title, row = next(iter(headers.items()))
        names = [cell.strip() for cell in tops[title][row]]
        own = set(map(folded, names)) - {""}
        alike = [other for other, at in headers.items() if len(own & set(map(folded, tops[other][at]))) > len(own) / 2]
        if len(alike) > 1 and wanted <= own and not first_of_alike:
            raise InputError(f"{path} has these columns on the sheets {listed(alike)}: join them, or hide all but one")
        return Sheet(path, names, _columns(itertools.islice(_rows_of(book[title]), row + 1, None), len(names)), row + 2)


def _rows_of(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs state them wrongly.
    return (list(map(_text, row)) for row in sheet.iter_rows(values_only=True))


def _text(value: Any) -> str:
    """A real number must not look like one with a point for its thousands."""
    text = "" if value is None else str(value)
    return f"{text}0" if isinstance(value, float) and text[-4:-3] == "." and "e" not in text else text
