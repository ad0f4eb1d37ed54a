"""The errors that Seedwise raises on purpose, and the checks that raise them."""

from __future__ import annotations

import difflib
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

AUTO = "auto"  # in place of a number that is to be measured
_OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator|bad_alloc|out of memory|ALLOC_FAILED|[Cc]annot allocate memory")


class SeedwiseError(Exception):
    """An error whose message is the whole story: the commands print it without a traceback."""


class InputError(SeedwiseError, ValueError):
    """An argument, a setting or a file cannot be used."""


class TrainingError(SeedwiseError, RuntimeError):
    """Training cannot go on. The strategy still holds its last good state."""


class NonFiniteError(TrainingError):
    """No member of a generation has a finite loss. All workers raise it together."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a host or a device has run out of memory. Torch's host allocator raises a plain RuntimeError."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def check_choice(name: str, value: object, choices: Iterable[str]) -> str:
    """Return `value` if it is one of `choices`; otherwise name the nearest one."""
    choices = list(choices)
    if isinstance(value, str) and value in choices:
        return value
    nearest = difflib.get_close_matches(str(value), choices, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
    raise InputError(f"unknown {name} {value!r}: {hint}")


def check_flag(name: str, value: Any) -> bool:
    """Return `value` if it is True or False. NumPy's are too, but this file must not wait for NumPy to be imported."""
    if type(value).__name__ not in ("bool", "bool_"):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_integer(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """Return `value` as an int within [low, high]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        span = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be a whole number, {span}, not {value!r}")
    return int(value)


def check_number(name: str, value: Any, *, zero: bool = False) -> float:
    """Return `value` as a finite, positive float. `zero` allows 0 too."""
    try:
        number = math.nan if isinstance(value, bool | str) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not (math.isfinite(number) and (number > 0 or (zero and number == 0))):
        raise InputError(f"{name} must be a finite number, {'0 or more' if zero else 'above 0'}, not {value!r}")
    return number


def check_same(what: str, saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse to go on from saved state that was made with other settings, naming the first difference."""
    for key in {**saved, **current}:
        if saved.get(key) != current.get(key):
            raise InputError(f"{what}: {key} was {saved.get(key)!r} and is now {current.get(key)!r}")
