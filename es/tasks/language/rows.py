"""`FILE.jsonl`: one JSON object a line."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from es.errors import InputError
from es.files import read_text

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


def read(path: Path, needs_answer: bool) -> dict[int, dict[str, Any]]:
    """The rows by line number. Blank lines are skipped."""
    rows = {}
    for number, line in enumerate(read_text(path, MAX_BYTES).split("\n"), 1):  # splitlines() also cuts at U+2028
        if line := line.strip().removeprefix("\ufeff"):  # files that were joined keep their marks
            try:
                rows[number] = _checked(json.loads(line, parse_float=_decimal), needs_answer)
            except json.JSONDecodeError as error:
                hint = ": write one object a line, and nothing else" if line[0] != "{" or line == "{" else ""
                raise InputError(f"{path}, line {number}: not valid JSON ({error.msg}){hint}") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {number}: {error}") from None
    return rows


def _checked(row: Any, needs_answer: bool) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise InputError(f'expected one object a line, such as {{"prompt": ..., "answer": ...}}, not {row!r:.40}')
    for key in ("prompt", "answer")[: 1 + needs_answer]:
        if key not in row:
            raise InputError(f'it has no "{key}"; its keys are {", ".join(row) or "none"}')
    prompt = row["prompt"]
    is_chat = isinstance(prompt, list) and all(
        isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in prompt
    )
    if not prompt or not (isinstance(prompt, str) or is_chat):
        raise InputError(f'"prompt" must be text, or a list of "role" and "content" objects, not {prompt!r:.40}')
    if needs_answer and (isinstance(row["answer"], bool) or not isinstance(row["answer"], str | int | float)):
        raise InputError(f'"answer" must be text or a number, not {row["answer"]!r:.40}')
    if needs_answer and isinstance(row["answer"], float) and not math.isfinite(row["answer"]):
        raise InputError(f'"answer" is {row["answer"]}, which is no finite number: put it in quotes, or drop the row')
    json.dumps(row, ensure_ascii=False).encode()  # half a surrogate pair would crash the tokenizer
    return row
