"""Reading a search's folder, which docs/formats.md describes. It needs no torch."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from es.core.errors import InputError, first_line
from es.core.files import read_text
from es.core.settings.tables import FORMAT
from es.run.places import SUMMARY

SEARCH, EVALUATIONS, GENERATIONS = "search.json", "evaluations.jsonl", "generations.jsonl"
_MAX_BYTES = 2**28
_KEYS = {
    SEARCH: {"format", "settings", "workers"},
    SUMMARY: {"format", "best", "value"},
    EVALUATIONS: {"index", "x", "value"},
    GENERATIONS: {"evaluations", "restarts", "step_sizes"},
}


def _parsed(text: str | bytes, path: Path, where: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
        if missing := _KEYS[path.name] - record.keys():
            raise ValueError(f"it has no {min(missing)}")
    except (ValueError, AttributeError) as error:
        raise InputError(f"{path} is damaged{where}: {first_line(error)}") from None
    return record


def read_object(path: Path) -> dict[str, Any] | None:
    """None if there is no such file."""
    if not path.exists():
        return None
    record = _parsed(read_text(path, _MAX_BYTES), path, "")
    if record["format"] != FORMAT:
        raise InputError(f"{path} has format {record['format']}, from a later Seedwise: upgrade to read it")
    return record


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A last line with no end was cut off by a crash, or is being written, and is left out."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        whole = ((number, line) for number, line in enumerate(file, 1) if line.endswith(b"\n") and line.strip())
        return [_parsed(line, path, f" in line {number}") for number, line in whole]


def has_succeeded(evaluation: dict[str, Any]) -> bool:
    return evaluation["value"] is not None and None not in evaluation.get("constraints", ())


def ranked(evaluations: Iterable[dict[str, Any]], maximize: bool) -> list[dict[str, Any]]:
    """Those that have succeeded, from the best to the worst."""
    sign = -1 if maximize else 1
    successes = filter(has_succeeded, evaluations)
    return sorted(successes, key=lambda one: (violation_of(one), sign * one["value"], one["index"]))


def violation_of(evaluation: dict[str, Any]) -> float:
    return sum(max(limit, 0) for limit in evaluation.get("constraints", ()))
