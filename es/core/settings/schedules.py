"""Learning-rate schedules: the factor on the rate, given the share of the budget that is spent."""

from __future__ import annotations

import math
from collections.abc import Callable

SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda spent: 1.0,
    "linear": lambda spent: 1 - spent,
    # Rounded, because the last bit of a cosine depends on the C library and replicas must agree.
    "cosine": lambda spent: round((1 + math.cos(math.pi * spent)) / 2, 6),
    "hold-linear": lambda spent: min(1.0, 2 * (1 - spent)),
}
