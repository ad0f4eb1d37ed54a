"""A file's header, and its cells in blocks of rows."""

from __future__ import annotations

import csv
import io
import itertools
import statistics
import unicodedata
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from es.core.errors import InputError
from es.core.files import open_text, read_as

_SEPARATORS = ",;\t|"
_HEAD_ROWS = 50  # The header must be among these.
_HEAD_CHARACTERS = 2**22
_BLOCK_CELLS = 2**19
_PARSED_BYTES = 2**19  # at once. Arrow reads 32 times as far ahead.
_PARSES_A_BLOCK = 6
_MAX_CELLS = 2**31
_MAX_WORKBOOK_BYTES = 2**30  # unzipped
_NAMES_SHOWN = 12
_FAULTS = (OSError, ValueError, KeyError, SyntaxError, csv.Error, zipfile.BadZipFile, pa.ArrowException)
csv.field_size_limit(2**31 - 1)

Rows = list[list[str]]
Blocks = Iterator[list[pa.Array]]  # Each has some rows of every column: text, or in Parquet also numbers.


class Sheet(NamedTuple):
    path: Path
    names: list[str]  # empty where a column has none
    blocks: Callable[[], Blocks]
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


def open_sheet(path: Path, expected: Collection[str], encoding: str | None, first_of_alike: bool = False) -> Sheet:
    """The header is known by the `expected` names."""
    wanted = set(map(folded, expected))
    with read_as(path, "a table", _FAULTS):
        if path.suffix.lower() == ".parquet":
            sheet = _parquet(path)
        elif path.suffix.lower() == ".xlsx":
            sheet = _workbook(path, wanted, first_of_alike)
        else:
            sheet = _delimited(path, wanted, encoding)

    def blocks() -> Blocks:
        rows = 0
        with read_as(path, "a table", _FAULTS):
            for block in sheet.blocks():
                rows += len(block[0])
                _check_size(path, rows, len(block))
                yield block

    return sheet._replace(blocks=blocks)


def _check_size(path: Path, rows: int, width: int) -> None:
    if rows * width > _MAX_CELLS:
        raise InputError(f"{path} has {rows:,} rows of {width:,} cells, over the limit of {_MAX_CELLS:,}: use a part")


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


def _in_blocks(rows: Iterable[list[str]], width: int) -> Blocks:
    padded = itertools.chain.from_iterable((cells + [""] * width)[:width] for cells in rows)
    while len(block := pa.array(list(itertools.islice(padded, width * (1 + _BLOCK_CELLS // width))), pa.string())):
        block = pc.if_else(pc.equal(block, ""), None, block)
        yield [block[place::width] for place in range(width)]


def _delimited(path: Path, wanted: set[str], encoding: str | None) -> Sheet:
    with open_text(path, encoding) as file:
        head = file.readlines(_HEAD_CHARACTERS)
        tops = {one: list(itertools.islice(_reader(head, one), 2 * _HEAD_ROWS)) for one in _SEPARATORS}
        separator, row = next(iter(_headers(path, tops, wanted).items()))
        top = tops[separator]
        names = _as_wide_as([cell.strip() for cell in top[row]], top[row + 1 :])
        skipped = row + 1 + sum("".join(cells).count("\n") for cells in top[: row + 1])
        likely_rows = len(head) * path.stat().st_size / sum(map(len, head))
        if likely_rows * len(names) > _MAX_CELLS / 2:
            _check_size(path, len(head) - skipped + sum(1 for _ in file), len(names))
    suits_arrow = file.encoding == "utf-8" and f'{separator} "' not in "".join(head[:_HEAD_ROWS])

    def blocks() -> Blocks:
        """Python's reader goes on from where Arrow's stops."""
        done = 0
        if suits_arrow:
            with suppress(pa.ArrowInvalid):
                for block in _plain_lines(sheet, skipped):
                    done += len(block[0])
                    yield block
                return
        with open_text(path, file.encoding) as lines:
            rows = _checked_rows(sheet, itertools.islice(lines, skipped + done, None), sheet.first_row + done)
            yield from _in_blocks(rows, len(names))

    sheet = Sheet(path, names, blocks, row + 2, separator)
    return sheet


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _as_wide_as(names: list[str], below: Rows) -> list[str]:
    """A separator may end the header alone, or all lines but that one."""
    filled = [cells for cells in below if "".join(cells).strip()]
    width = statistics.mode([len(cells) for cells in filled] or [len(names)])
    spare = [*names[width:], *(cell for cells in filled for cell in cells[len(names) :])]
    return names if "".join(spare).strip() else (names + [""] * width)[:width]


def _plain_lines(sheet: Sheet, skipped: int) -> Blocks:
    """Raises `ArrowInvalid` unless each line is one row of the right width.

    Arrow gets no Python file or function, since its threads abort the process if they hold one at the exit.
    """
    types = {str(place): pa.string() for place in range(len(sheet.names))}
    reading = pa.csv.ReadOptions(
        column_names=list(types), skip_rows=skipped, block_size=_PARSED_BYTES, use_threads=False
    )
    parsing = pa.csv.ParseOptions(delimiter=sheet.separator, ignore_empty_lines=False)
    converting = pa.csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True)
    parses = iter(pa.csv.open_csv(sheet.path, reading, parsing, converting))
    while parts := list(itertools.islice(parses, _PARSES_A_BLOCK)):
        block = pa.concat_batches(parts).columns
        if any(b"\n" in (text := cells.buffers()[2].to_pybytes()) or b"\r" in text for cells in block):
            raise pa.ArrowInvalid("a cell holds a line end")
        yield block


def _checked_rows(sheet: Sheet, lines: Iterable[str], first_row: int) -> Iterator[list[str]]:
    separator, width = str(sheet.separator), len(sheet.names)
    lines, again = itertools.tee(lines)
    reader = _reader(lines, separator)
    done = 0
    for number, cells in enumerate(reader, first_row):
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
    return Sheet(path, names, lambda: (list(map(flat, batch.columns)) for batch in file.iter_batches(2**14)), 1)


def _workbook(path: Path, wanted: set[str], first_of_alike: bool) -> Sheet:
    """Hidden sheets are skipped. A formula gives the value that was last computed."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    if size > _MAX_WORKBOOK_BYTES:
        raise InputError(f"{path} unzips to {size:,} bytes, over the limit of {_MAX_WORKBOOK_BYTES:,}: save it as CSV")
    with warnings.catch_warnings(action="ignore"):  # of styles and extensions
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    tops = {sheet.title: list(itertools.islice(_rows_of(sheet), _HEAD_ROWS)) for sheet in shown}
    headers = _headers(path, tops, wanted)
    title, row = next(iter(headers.items()))
    names = [cell.strip() for cell in tops[title][row]]
    own = set(map(folded, names)) - {""}
    alike = [other for other, at in headers.items() if len(own & set(map(folded, tops[other][at]))) > len(own) / 2]
    if len(alike) > 1 and wanted <= own and not first_of_alike:
        raise InputError(f"{path} has these columns on the sheets {listed(alike)}: join them, or hide all but one")

    def blocks() -> Blocks:
        return _in_blocks(itertools.islice(_rows_of(book[title]), row + 1, None), len(names))

    return Sheet(path, names, blocks, row + 2)


def _rows_of(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs state them wrongly.
    return (list(map(_text, row)) for row in sheet.iter_rows(values_only=True))


def _text(value: Any) -> str:
    """A real number must not look like one with a point for its thousands."""
    text = "" if value is None else str(value)
    return f"{text}0" if isinstance(value, float) and text[-4:-3] == "." and "e" not in text else text
