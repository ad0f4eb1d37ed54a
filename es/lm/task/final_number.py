r"""`--reward number`: whether a text ends on the number that the answer ends on.

math-verify reads and compares the numbers, but cannot find the final one. Its search knows no `####`, finds nothing in
`<answer>18</answer>` or `-$5`, makes a set of two boxes, and takes an echo of the question `19 + 3` for 22.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from es.lm.task.pretrained import import_extra

_GAP = r"(?:\\[,; ]|\{,\}|,\\!|[,~ \u00a0\u2009\u202f])"
_GROUPED = re.compile(rf"(?<![\d.])\d{{1,3}}(?:{_GAP}\d{{3}})+(?!\d)")  # math-verify reads 10\,000 as 10 times 0.
_CURRENCY = re.compile(r"\\?[$€£¥]")
_EXPONENT = re.compile(r"(?<=\d)e(?=[-+]?\d)")  # To math-verify, a small e is Euler's number.
_DIGITS = r"(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
_LATEX = r"[\d.]*(?:\\(?:[dt]?frac|sqrt|pi)(?![a-z])|(?<=\d)\^)[\w\\{}^/+-]*"
_PLAIN = rf"(?<!\^)(?<!\^\{{){_DIGITS}(?:E[-+]?\d{{1,3}}(?!\d)|/{_DIGITS})?"
_MINUS = r"(?<![\w)%])-"  # After a digit, a letter or a bracket it subtracts, or is a hyphen.
_NUMBER = rf"(?:{_MINUS})?(?:{_LATEX}|{_PLAIN})"
_PLACES = [  # The first that holds a number decides.
    re.compile(rf"####[\s*]*({_NUMBER})"),
    re.compile(r"(?s).*(\\boxed\{(?!\s*\}).*)"),
    re.compile(rf"\\boxed\{{[^{{}}]*?({_NUMBER})"),  # Words beside it would be read as variables.
    re.compile(_NUMBER),
]
_DECIMALS = 12  # that must agree


@lru_cache(maxsize=4096)
def final_number(text: str) -> list[Any]:
    """The number after the last `####`, or else in the last `\\boxed{}`, or else the last one of all. Or nothing."""
    math_verify = import_extra("math_verify", "llm")
    text = _CURRENCY.sub("", text).replace("\N{MINUS SIGN}", "-")
    text = _GROUPED.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    text = _EXPONENT.sub("E", text)
    for place in _PLACES:
        for written in place.findall(text)[-1:]:
            found = math_verify.parse(f"${written}$", [math_verify.LatexExtractionConfig()], "no_fallback")
            if found and not found[0].free_symbols:
                return found
    return []


def same_number(text: str, row: Mapping[str, Any]) -> bool:
    math_verify = import_extra("math_verify", "llm")
    return math_verify.verify(final_number(str(row["answer"])), final_number(text), float_rounding=_DECIMALS)
