"""The categorical half of CatCMA (Hamano et al. 2024, arXiv:2405.09962).

Probabilities follow the natural gradient, by a step whose length adapts as in ASNG (Akimoto et al. 2019).
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

_UNCHANGED = 0.73  # At most this share of members has the likeliest option of every choice.
_SIGNAL_TO_NOISE = 1.5
_FAVOUR = 0.3  # the probability that a start value gets, on top of its even share of the rest


class Categories:
    """Independent choices. Their probabilities lie end to end in one array."""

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
