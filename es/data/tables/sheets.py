"""Finding the header of a CSV, Parquet or Excel file, and reading the rows below it a block at a time."""

from __future__ import annotations

import csv
import io
import statistics
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import islice, tee
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv

from es.core.errors import InputError
from es.core.files import open_text, read_as

_SEPARATORS = ",;\t|"
_HEAD_ROWS = 50  # The header must be among these.
_BLOCK_CELLS, _BLOCK_CHARACTERS = 2**19, 2**22
_MAX_CELLS = 2**31
_MAX_WORKBOOK_BYTES = 2**30  # unzipped
_NAMES_SHOWN = 12
_FAULTS = (OSError, ValueError, KeyError, SyntaxError, csv.Error, zipfile.BadZipFile, pa.ArrowException)
_csv_rows = partial(csv.reader, skipinitialspace=True)
csv.field_size_limit(2**31 - 1)

Rows = list[list[str]]
Block = list[pa.Array]  # some rows of every column: text, or in Parquet also numbers


class Sheet(NamedTuple):
    path: Path
    names: list[str]  # empty where a column has none
    first_row: int  # the number that a spreadsheet shows beside the first row of data
    read: Callable[[], Iterable[Block]]
    separator: str | None = None  # None for a workbook or Parquet

    def blocks(self) -> Iterator[Block]:
        rows = 0
        with read_as(self.path, "a table", _FAULTS):
            for block in self.read():
                rows += len(block[0])
                _check_size(self.path, rows, len(block))
                yield block

    def place(self, name: str) -> int:
        """The index of a column. Case and spacing count only where they tell two columns apart."""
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


def open_sheet(path: Path, expected: Collection[str], encoding: str | None, first_of_alike: bool = False) -> Sheet:
    """The header is recognised by the `expected` names."""
    wanted = set(map(folded, expected))
    with read_as(path, "a table", _FAULTS):
        if path.suffix.lower() == ".parquet":
            return _parquet(path)
        if path.suffix.lower() == ".xlsx":
            return _workbook(path, wanted, first_of_alike)
        return _delimited(path, wanted, encoding)


def _check_size(path: Path, rows: int, width: int) -> None:
    if rows * width > _MAX_CELLS:
        raise InputError(f"{path} has {rows:,} rows of {width:,} cells, over the limit of {_MAX_CELLS:,}: use a part")


def _headers(path: Path, tops: dict[str, Rows], wanted: set[str]) -> dict[str, int]:
    """The header's row in each of the `tops` (by separator or worksheet) with most `wanted` names, the widest first.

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


def _in_blocks(rows: Iterable[list[str]], width: int) -> Iterator[Block]:
    cells = (cell or None for row in rows for cell in (row + [""] * width)[:width])
    while len(block := pa.array(list(islice(cells, width * (1 + _BLOCK_CELLS // width))), pa.string())):
        yield [block[place::width] for place in range(width)]


def _delimited(path: Path, wanted: set[str], encoding: str | None) -> Sheet:
    with open_text(path, encoding) as file:
        head = file.readlines(_BLOCK_CHARACTERS)
        tops = {one: list(islice(_csv_rows(head, delimiter=one), 2 * _HEAD_ROWS)) for one in _SEPARATORS}
        separator, row = next(iter(_headers(path, tops, wanted).items()))
        names = _as_wide_as([cell.strip() for cell in tops[separator][row]], tops[separator][row + 1 :])
        likely_rows = len(head) * path.stat().st_size / sum(map(len, head))
        if likely_rows * len(names) > _MAX_CELLS / 2:
            _check_size(path, len(head) - row - 1 + sum(1 for _ in file), len(names))
        has_spaced_quotes = f'{separator} "' in "".join(head[:_HEAD_ROWS])  # Arrow would keep them in the text.
        suits_arrow = file.encoding == "utf-8" and file.newlines in ("\n", "\r\n") and not has_spaced_quotes
    skipped = row + 1 + sum("".join(cells).count("\n") for cells in tops[separator][: row + 1])  # lines

    def read() -> Iterator[Block]:
        """Arrow is quick, but cannot name a faulty row. So Python's reader goes on from the first block it declines."""
        number = sheet.first_row
        with path.open("rb", _BLOCK_CHARACTERS) as raw, open_text(path, file.encoding) as rest:
            list(islice(raw if suits_arrow else rest, skipped))
            while suits_arrow:
                rest.seek(raw.tell())
                if not (lines := raw.readlines(_BLOCK_CHARACTERS)) or (block := _parsed(sheet, lines)) is None:
                    break
                yield block
                number += len(lines)
            yield from _in_blocks(_checked_rows(sheet, rest, number), len(names))

    sheet = Sheet(path, names, row + 2, read, separator)
    return sheet


def _as_wide_as(names: list[str], below: Rows) -> list[str]:
    """The header, padded or cut to its rows' width: a separator may end the header alone, or all lines but that one."""
    filled = [cells for cells in below if "".join(cells).strip()]
    width = statistics.mode([len(cells) for cells in filled] or [len(names)])
    spare = [*names[width:], *(cell for cells in filled for cell in cells[len(names) :])]
    return names if "".join(spare).strip() else (names + [""] * width)[:width]


def _parsed(sheet: Sheet, lines: list[bytes]) -> Block | None:
    """None unless each line is one row of the right width."""
    data = pa.BufferOutputStream()  # Arrow's threads would abort the process if they held Python's bytes at its exit.
    data.write(b"".join([*lines[:-1], lines[-1].rstrip(b"\r\n"), b"\n\n"]))  # An open quote swallows the added row.
    types = {str(place): pa.string() for place in range(len(sheet.names))}
    reading = pa.csv.ReadOptions(column_names=list(types), block_size=data.tell(), use_threads=False)
    parsing = pa.csv.ParseOptions(delimiter=sheet.separator, ignore_empty_lines=False)
    converting = pa.csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True)
    try:
        table = pa.csv.read_csv(data.getvalue(), reading, parsing, converting)
    except pa.ArrowInvalid:
        return None
    return [cells.chunk(0)[:-1] for cells in table.combine_chunks().columns] if len(table) == len(lines) + 1 else None


def _checked_rows(sheet: Sheet, lines: Iterable[str], first_row: int) -> Iterator[list[str]]:
    separator, width = str(sheet.separator), len(sheet.names)
    lines, again = tee(lines)
    reader = _csv_rows(lines, delimiter=separator)
    done = 0
    for number, cells in enumerate(reader, first_row):
        written = list(islice(again, reader.line_num - done))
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
        list(_csv_rows(lines, delimiter=separator, strict=True))
    except csv.Error:
        return False
    return separator != "\t" or not any("\t" in cell and "\n" in cell for cell in cells)


def _parquet(path: Path) -> Sheet:
    import pyarrow.parquet

    def flat(cells: pa.Array) -> pa.Array:
        """Lists, records and bytes cannot be features, so their cells count as empty."""
        if pa.types.is_nested(cells.type) or "binary" in str(cells.type):
            return pa.nulls(len(cells), pa.string())
        if pa.types.is_decimal(cells.type):
            return cells.cast(pa.string()).cast(pa.float64())
        is_number = pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)
        return cells if is_number else cells.cast(pa.string())

    file = pyarrow.parquet.ParquetFile(path)
    names = [name.strip() for name in file.schema_arrow.names]
    _check_size(path, file.metadata.num_rows, len(names))
    return Sheet(path, names, 1, lambda: (list(map(flat, batch.columns)) for batch in file.iter_batches(2**14)))


def _workbook(path: Path, wanted: set[str], first_of_alike: bool) -> Sheet:
    """Hidden sheets are skipped. A formula gives the value that was last computed."""
    import openpyxl

    def rows(title: str, skipped: int = 0) -> Iterator[list[str]]:
        book[title].reset_dimensions()  # Some programs state them wrongly.
        return (list(map(_text, row)) for row in islice(book[title].iter_rows(values_only=True), skipped, None))

    with zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    if size > _MAX_WORKBOOK_BYTES:
        raise InputError(f"{path} unzips to {size:,} bytes, over the limit of {_MAX_WORKBOOK_BYTES:,}: save it as CSV")
    with warnings.catch_warnings(action="ignore"):  # of styles and extensions
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    visible = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    tops = {title: list(islice(rows(title), _HEAD_ROWS)) for title in visible}
    headers = _headers(path, tops, wanted)
    title, row = next(iter(headers.items()))
    names = [cell.strip() for cell in tops[title][row]]
    own = set(map(folded, names)) - {""}
    alike = [other for other, at in headers.items() if len(own & set(map(folded, tops[other][at]))) > len(own) / 2]
    if len(alike) > 1 and wanted <= own and not first_of_alike:
        raise InputError(f"{path} has these columns on the sheets {listed(alike)}: join them, or hide all but one")
    return Sheet(path, names, row + 2, lambda: _in_blocks(rows(title, row + 1), len(names)))


def _text(value: Any) -> str:
    """A number with three decimals gets a fourth, so that its point cannot be taken for a thousands separator."""
    text = "" if value is None else str(value)
    return f"{text}0" if isinstance(value, float) and text[-4:-3] == "." and "e" not in text else text
