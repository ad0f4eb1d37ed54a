"""Batched forms of torch functions.

A rule takes the chunk and then the function's own arguments. It returns NotImplemented for a call that it does
not cover, which then runs under vmap on materialised members: slower, but always right.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from es.evaluation.vmap.rules import convolution, layers, products, recurrent, views

Rule = Callable[..., Any]


def _first_that_covers(first: Rule, second: Rule, /, *args: Any, **kwargs: Any) -> Any:
    result = first(*args, **kwargs)
    return second(*args, **kwargs) if result is NotImplemented else result


def _joined(*tables: dict[Any, Rule]) -> dict[Any, Rule]:
    """Where two tables have a rule for one function, the earlier is tried first."""
    rules: dict[Any, Rule] = {}
    for table in tables:
        for function, rule in table.items():
            rules[function] = partial(_first_that_covers, rules[function], rule) if function in rules else rule
    return rules


RULES = _joined(
    products.RULES,
    convolution.RULES,
    layers.RULES,
    views.RULES,
    views.STACK_RULES,
    products.STACKED_RULES,
    layers.WEIGHT_NORM_RULES,
    recurrent.RULES,
)
