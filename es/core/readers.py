"""Readers. Each takes a setting's name, and a flag's text or a file's value, and gives the checked value."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from es.core.errors import InputError, check_choice, check_integer, check_number


def _numeric(value: Any) -> Any:
    """Text as the number that it spells, and a whole float as an int. Anything else is left for the check."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return int(value)
        with contextlib.suppress(ValueError):
            value = float(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def integer(low: int, high: float = math.inf) -> Callable[[str, Any], int]:
    return lambda name, value: check_integer(name, _numeric(value), low, high)


def number(*, zero: bool = False) -> Callable[[str, Any], float]:
    return lambda name, value: check_number(name, _numeric(value), zero=zero)


def any_number(name: str, value: Any) -> float:
    value = _numeric(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}")
    return float(value)


def choice(choices: Iterable[str]) -> Callable[[str, Any], str]:
    return partial(check_choice, choices=tuple(choices))


def word_or(words: Iterable[str], read: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    """One of the `words`, or else what `read` takes."""
    known = tuple(words)

    def either(name: str, value: Any) -> Any:
        if value in known:
            return value
        try:
            return read(name, value)
        except InputError as error:
            raise InputError(f"{error}; it may also be {' or '.join(known)}") from None

    return either


def switch(name: str, value: Any) -> bool:
    """On or off, which TOML may also spell as true or false."""
    if isinstance(value, bool):
        return value
    return check_choice(name, value, ("on", "off")) == "on"


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{name} must be text, not {value!r}")
    return value


def texts(name: str, value: Any) -> tuple[str, ...]:
    return tuple(text(name, item) for item in listed(value))


def listed(value: Any) -> list[Any]:
    """A setting that may be repeated takes one value or several."""
    return list(value) if isinstance(value, list | tuple) else [value]
