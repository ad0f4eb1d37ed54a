"""The margin of Hamano et al. 2022 (arXiv:2205.13482), which keeps an integer from freezing."""

from __future__ import annotations

import numpy as np
from scipy.special import ndtr, ndtri

from es.core.space.variables import Variables


def with_margin(
    variables: Variables, centre: np.ndarray, deviations: np.ndarray, margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """A centre and deviations, on the unit scale, at which each integer changes with a probability of `margin` or more.

    Between the ends, half of that goes to each side.
    """
    nearest = variables.from_unit(centre)
    half = variables.is_integer / 2
    below, above = variables.to_unit(nearest - half), variables.to_unit(nearest + half)
    is_lowest, is_highest = nearest == variables.low, nearest == variables.high

    # At an end, the centre comes closer to the one threshold, but no closer than the middle of its integer.
    threshold, reach = np.where(is_lowest, above, below), -ndtri(margin)
    at_end = np.maximum(deviations, (above - below) / 2 / reach)
    centre_at_end = threshold + (centre - threshold).clip(-reach * at_end, reach * at_end)

    down, up = ndtr((below - centre) / deviations), ndtr((centre - above) / deviations)
    is_short = np.minimum(down, up) < margin / 2
    shares = np.stack([down, up, 1 - down - up]).clip(min=margin / 2) - margin / 2
    down, up, _ = margin / 2 + shares * (1 - 3 * margin / 2) / shares.sum(0)
    within = (above - below) / (-ndtri(down) - ndtri(up))
    centre_within = below - ndtri(down) * within

    is_at_end = variables.is_integer & (is_lowest | is_highest)
    cases = [is_at_end, variables.is_integer & is_short]
    return np.select(cases, [centre_at_end, centre_within], centre), np.select(cases, [at_end, within], deviations)
