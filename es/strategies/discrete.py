"""How CMA-ES searches integers and choices.

Integers have the margin of Hamano et al. 2022 (arXiv:2205.13482), which keeps them from freezing. Choices are the
categorical half of CatCMA (Hamano et al. 2024, arXiv:2405.09962).
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from es.core.space.variables import Variables

_UNCHANGED = 0.73  # At most this share of members has the likeliest option of every choice.
_SIGNAL_TO_NOISE = 1.5
_FAVOUR = 0.3  # the probability that a start value gets, on top of its even share of the rest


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


class Categories:
    """Independent choices. Their probabilities lie end to end in one array.

    They follow the natural gradient, by a step whose length adapts as in ASNG (Akimoto et al. 2019).
    """

    def __init__(self, counts: list[int], favoured: list[int | None]) -> None:
        self._counts = np.array(counts)
        self._firsts = self._counts.cumsum() - self._counts
        self._floors = self._spread((1 - _UNCHANGED ** (1 / len(counts))) / (self._counts - 1))
        self._probabilities = self._spread(1 / self._counts)
        for first, count, place in zip(self._firsts, counts, favoured, strict=True):
            if place is not None:
                self._probabilities[first : first + count] *= 1 - _FAVOUR
                self._probabilities[first + place] += _FAVOUR
        self._path = np.zeros_like(self._probabilities)
        self._step, self._path_by_chance = 1.0, 0.0

    def _spread(self, one_a_choice: np.ndarray) -> np.ndarray:
        return one_a_choice.repeat(self._counts)

    def _each(self) -> list[np.ndarray]:
        return np.split(self._probabilities, self._firsts[1:])

    def likeliest(self) -> list[int]:
        return [int(probabilities.argmax()) for probabilities in self._each()]

    def draw(self, uniforms: np.ndarray) -> np.ndarray:
        """[members, choices], from as many numbers between 0 and 1."""
        columns = zip(self._each(), uniforms.T, strict=True)
        return np.stack([probabilities[:-1].cumsum().searchsorted(column) for probabilities, column in columns], 1)

    def update(self, drawn: np.ndarray, weights: np.ndarray) -> None:
        old = self._probabilities
        chosen = np.bincount((drawn + self._firsts).ravel(), weights.repeat(drawn.shape[1]), len(old))
        whitened = (chosen - old) / np.sqrt(old)  # Its length is that of the gradient in the Fisher metric.
        length = math.sqrt(whitened @ whitened)
        if length < 1e-12:
            return
        moved = old + min(self._step / length, 1.0) * (chosen - old)
        above = (moved - self._floors).clip(min=0)
        room = 1 - np.add.reduceat(self._floors, self._firsts)
        self._probabilities = self._floors + above * self._spread(room / np.add.reduceat(above, self._firsts))

        rate = self._step / math.sqrt((self._counts - 1).sum())
        self._path = (1 - rate) * self._path + math.sqrt(rate * (2 - rate)) * whitened / length
        self._path_by_chance = (1 - rate) ** 2 * self._path_by_chance + rate * (2 - rate)
        signal = float(self._path @ self._path) / _SIGNAL_TO_NOISE
        self._step = min(self._step * math.exp(rate * (signal - self._path_by_chance)), 1.0)

    def state_dict(self) -> dict[str, Any]:
        arrays = {"probabilities": torch.from_numpy(self._probabilities), "path": torch.from_numpy(self._path)}
        return arrays | {"step": self._step, "path_by_chance": self._path_by_chance}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._probabilities, self._path = state["probabilities"].numpy().copy(), state["path"].numpy().copy()
        self._step, self._path_by_chance = state["step"], state["path_by_chance"]
