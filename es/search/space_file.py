"""A TOML file with a table for each variable."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from es.core.errors import InputError, check_choice
from es.core.settings.tables import read_table
from es.core.space.variables import Choice, Float, Int

_MOST_VARIABLES = 1000


def read_space(path: Path) -> dict[str, Float | Choice]:
    tables = read_table(path)
    if not 0 < len(tables) <= _MOST_VARIABLES:
        raise InputError(f"{path} has {len(tables):,} variables, and must have from 1 to {_MOST_VARIABLES:,}")
    space = {}
    for name, table in tables.items():
        try:
            space[name] = _variable(table)
        except InputError as error:
            raise InputError(f"{path}, variable {name}: {error}") from None
    return space


def _variable(table: Any) -> Float | Choice:
    if not isinstance(table, dict):
        raise InputError(f"it must be a table with low and high, or with choices, not {table!r}")
    for key, value in table.items():
        if isinstance(value, dict):
            raise InputError(f'it holds the table {key}: write a name that has a dot in quotes, as in ["a.b"]')
        check_choice("key", key, ("low", "high", "log", "start", "choices"))
    if "choices" in table:
        if others := [key for key in table if key not in ("choices", "start")]:
            raise InputError(f"it has choices, so it cannot have {others[0]}")
        choice = Choice(table["choices"], start=table.get("start", ...))
        if not all(isinstance(option, str | int | float) for option in choice.options):
            raise InputError("each choice must be text, a number, true or false")
        return choice
    if missing := [key for key in ("low", "high") if key not in table]:
        raise InputError(f"it needs low and high, or choices, and has no {missing[0]}")
    if not (isinstance(table["low"], int) and isinstance(table["high"], int)):
        return Float(**table)
    if isinstance(table.get("start"), float) and not table["start"].is_integer():
        raise InputError(
            f"low and high are integers, but start is not: for a real number, write low = {table['low']}.0"
        )
    return Int(**table)
