"""`--reward number`: whether a text ends on the number that the answer ends on."""

from __future__ import annotations

import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_MINUS = r"(?<![\w)%])-"  # After a digit, a letter or a bracket it subtracts, or is a hyphen.
_NUMBER = rf"(?P<minus>{_MINUS})?(?P<top>{_DIGITS})(?:/(?P<bottom>{_DIGITS}))?"
_PATTERNS = [  # The first that is found decides.
    re.compile(rf"####[\s*]*{_NUMBER}"),
    re.compile(rf"\\boxed\{{\s*{_NUMBER}"),
    re.compile(_NUMBER),
]
_CURRENCY = re.compile(r"\\?[$€£¥]")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")


def final_number(text: str) -> Fraction | None:
    """The number after the last `####`, or else in the last `\\boxed{}`, or else the last one of all."""
    text = _CURRENCY.sub("", text).replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace(",\\!", ",")
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    for pattern in _PATTERNS:
        if found := pattern.findall(text):
            minus, top, bottom = found[-1]
            divisor = _value(bottom or "1")
            return _value(minus + top) / divisor if divisor else None
    return None


def _value(digits: str) -> Fraction:
    return Fraction(Decimal(digits.replace(",", "")))


def same_number(text: str, row: Mapping[str, Any]) -> bool:
    found = final_number(text)
    return found is not None and found == final_number(str(row["answer"]))
