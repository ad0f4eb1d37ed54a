"""EfficientTrain's curriculum (Wang et al. 2022): images begin as their low frequencies, and augmentation grows.

Their RandAugment is replaced by shifts, which suit any images, digits included.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from es.core.noise.philox import Key, Stream

_SMALL_UNTIL = 0.5  # of the steps. So long, each side is halved.
_SHIFT = 1 / 32  # of a side, at the end
_UNIT = 2.0**-16  # The filter's entries are multiples of it, so that its sums of pixels are exact on any hardware.


class Curriculum:
    def __init__(self, steps: int, seed: int) -> None:
        self._steps = steps
        self._seed = seed

    def __call__(self, images: np.ndarray, step: int) -> np.ndarray:
        """[examples, channels, height, width] in and out."""
        spent = min(1.0, step / self._steps)
        images = _shifted(images, spent * _SHIFT, Key(self._seed, Stream.DATA, step, parameter=3))
        if spent >= _SMALL_UNTIL:
            return images
        rows, columns = (_low_pass(side, math.ceil(side / 2)) for side in images.shape[2:])
        return (rows @ images.astype(np.float64) @ columns.T).astype(np.float32)


@cache
def _low_pass(side: int, kept: int) -> np.ndarray:
    """[kept, side]: the Fourier transform, its lowest frequencies, and the inverse of that size."""
    spectrum = np.fft.rfft(np.eye(side), axis=0, norm="forward")
    return (np.fft.irfft(spectrum, kept, axis=0, norm="forward") / _UNIT).round() * _UNIT


def _shifted(images: np.ndarray, share: float, key: Key) -> np.ndarray:
    """Each by up to this `share` of a side, rounded to whole pixels. The edge is repeated."""
    count, _, height, width = images.shape
    draws = (key.words(0, 2 * count) >> np.uint64(11)).reshape(2, count, 1) * 2.0**-52 - 1  # from -1 to 1
    moves = [(own * share * side).round().astype(np.int64) for own, side in zip(draws, (height, width), strict=True)]
    if not any(move.any() for move in moves):
        return images
    rows, columns = (
        (np.arange(side) + move).clip(0, side - 1) for move, side in zip(moves, (height, width), strict=True)
    )
    return images[np.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None]].transpose(0, 3, 1, 2).copy()
