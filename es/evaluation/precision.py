"""Whether bfloat16 leaves the differences between members intact. Those differences are all that ES learns from."""

from __future__ import annotations

import numpy as np

MEMBERS = 32  # that are evaluated in both precisions
LEAST_AGREEMENT = 0.8  # as a cosine. Below it, rounding is over a third of the differences' variance.
_MOST_APART = 256  # generations between two measurements


def is_due(generation: int) -> bool:
    """At the start, and then ever more rarely, since outputs may grow and differences shrink."""
    return generation in (0, 16, 64) or generation % _MOST_APART == 0


def agreement(rounded: np.ndarray, true: np.ndarray) -> float:
    """The cosine between the differences of neighbouring members, which are pairs if there are any."""
    both = np.stack([rounded, true]).astype(np.float64)[:, : len(true) // 2 * 2]
    with np.errstate(invalid="ignore"):
        gaps = both[:, 0::2] - both[:, 1::2]
    found, wanted = np.nan_to_num(gaps[:, np.isfinite(gaps[1])], posinf=0, neginf=0)
    if not wanted.any():
        return 1.0  # There is nothing to lose.
    return float(found @ wanted / (np.linalg.norm(found) * np.linalg.norm(wanted))) if found.any() else 0.0
