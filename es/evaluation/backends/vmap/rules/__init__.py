"""Batched forms of torch functions.

A rule takes the chunk and then the function's own arguments. It returns NotImplemented for a call that it does
not cover, which then runs under vmap on materialised members: slower, but always right.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from es.evaluation.backends.vmap.chunk import Chunk
from es.evaluation.backends.vmap.rules import (
    activations,
    attention,
    contraction,
    convolution,
    linear,
    losses,
    normalisation,
    packing,
    recurrent,
    stacks,
    views,
    weight_norm,
)

Rule = Callable[..., Any]


def _first_that_covers(earlier: Rule | None, later: Rule, chunk: Chunk, /, *args: Any, **kwargs: Any) -> Any:
    """A run of revision 0 began without the later rules, and must keep its bits."""
    result = NotImplemented if earlier is None else earlier(chunk, *args, **kwargs)
    if result is NotImplemented and chunk.revision > 0:
        return later(chunk, *args, **kwargs)
    return result


def _extended(rules: dict[Any, Rule], *additions: dict[Any, Rule]) -> dict[Any, Rule]:
    rules = dict(rules)
    for addition in additions:
        for function, rule in addition.items():
            rules[function] = partial(_first_that_covers, rules.get(function), rule)
    return rules


_OF_EVERY_REVISION = linear.RULES | convolution.RULES | attention.RULES | losses.RULES
_OF_EVERY_REVISION |= normalisation.RULES | views.RULES | activations.RULES
RULES = _extended(
    _OF_EVERY_REVISION, stacks.RULES, contraction.RULES, weight_norm.RULES, recurrent.RULES, packing.RULES
)
