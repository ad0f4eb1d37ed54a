"""Predictions as a file: CSV for a spreadsheet, or JSON lines for a program."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from es.core.errors import InputError
from es.core.files import replacing

_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?%?")
_FORMULA_STARTS = tuple("=+-@\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}")


def write(path: Path, blocks: Iterable[list[tuple[str, list[Any]]]]) -> int:
    """Each block has the same named columns. The file appears only when it is whole. Returns the number of rows."""
    is_csv = path.suffix.lower() == ".csv"
    encoding = "utf-8-sig" if is_csv else "utf-8"  # Without the mark, Excel takes it for Windows-1252.
    count = 0
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial, partial.open("w", encoding=encoding, errors="replace", newline="") as file:
            # Quotes keep a text in one cell, also where the separator is taken to be a semicolon.
            sheet = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            for block in blocks:
                names = _distinct([name for name, _ in block])
                rows = list(zip(*(values for _, values in block), strict=True))
                if is_csv:
                    sheet.writerows(map(_inert, row) for row in ([] if count else [names]) + rows)
                else:
                    file.writelines(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows)
                count += len(rows)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    return count


def _distinct(names: list[str]) -> list[str]:
    """The input's columns stand between ours, and give way to them."""
    found = list(names)
    for place in range(1, len(found)):
        while found[place] in (found[0], *found[place + 1 :]):
            found[place] = f"input_{found[place]}"
    return found


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(value.strip()):
        return f"'{value}"
    return value
