"""`FILE.jsonl`: one JSON object a line."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from es.core import stages
from es.core.errors import InputError
from es.core.files import read_text
from es.lm.task import columns

MAX_BYTES = 2**30


class _Decimal(float):
    """A number whose `str` is what the file has, such as 2.50. To `repr` and to JSON it is the plain float."""

    __slots__ = ("written",)
    written: str

    def __str__(self) -> str:
        return self.written


def _decimal(written: str) -> float:
    number = _Decimal(written)
    number.written = written
    return number


_DECODER = json.JSONDecoder(parse_float=_decimal)
_ENCODER = json.JSONEncoder(ensure_ascii=False)


@dataclass(frozen=True)
class File:
    path: Path
    rows: dict[int, dict[str, Any]]  # by line number

    def check(self, function: Callable[[dict[str, Any]], object], stage: str = "checking") -> None:
        """Call it on every row. If it refuses one, the error names the line."""
        for number, row in stages.counted(f"{stage} {self.path.name}", self.rows.items()):
            try:
                function(row)
            except ValueError as error:
                raise InputError(f"{self.path}, line {number}: {error}") from None

    def completed(self, needs_answer: bool, template: str | None = None) -> File:
        """With each row's "prompt" and "answer" under those names."""
        found: list[dict[str, Any]] = []
        self.check(lambda row: found.append(columns.completed(row, needs_answer, template)))
        return File(self.path, dict(zip(self.rows, found, strict=True)))


def parse(path: Path, encoding: str | None = None) -> File:
    """The rows as they are written. Blank lines are skipped."""
    rows = {}
    lines = read_text(path, MAX_BYTES, encoding).split("\n")  # splitlines() also cuts at U+2028
    for number, line in enumerate(stages.counted(f"reading {path.name}", lines), 1):
        if line := line.strip().removeprefix("\ufeff"):  # files that were joined keep their marks
            try:
                rows[number] = _checked(_DECODER.decode(line))
            except json.JSONDecodeError as error:
                hint = ": write one object a line, and nothing else" if line[:1] != "{" or line == "{" else ""
                raise InputError(f"{path}, line {number}: not valid JSON ({error.msg}){hint}") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {number}: {error}") from None
    return File(path, rows)


def _checked(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise InputError(f'expected one object a line, such as {{"prompt": ..., "answer": ...}}, not {row!r:.40}')
    _ENCODER.encode(row).encode()  # half a surrogate pair would crash the tokenizer
    return row
