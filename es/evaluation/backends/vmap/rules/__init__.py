"""Batched forms of torch functions.

A rule takes the chunk and then the function's own arguments. It returns NotImplemented for a call that it does
not cover, which then runs under vmap on materialised members: slower, but always right.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from es.evaluation.backends.vmap.rules import attention, convolution, linear, losses, normalisation, views

RULES: dict[Any, Callable[..., Any]] = (
    linear.RULES | convolution.RULES | attention.RULES | losses.RULES | normalisation.RULES | views.RULES
)
