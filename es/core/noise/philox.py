"""The one source of randomness: raw words of Philox4x64-10 (Salmon et al. 2011).

Word j of a sequence is output `j % 4` of the cipher with key (seed, stream) on the counter
(1 + j // 4, 0, parameter, generation). Stored runs depend on this layout, so it must never change.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

MAX_SEED = 2**64 - 1

# Moving one generator about is ten times as fast as making a new one.
_GENERATOR = np.random.Philox(0)
_EMPTY_BUFFER: Any = _GENERATOR.state | {"buffer": (0, 0, 0, 0)}
_LOCK = threading.Lock()


class Stream(IntEnum):
    """What the words are for. Streams of one seed are independent."""

    SIGNS = 0
    LOSS = 1  # the global generators while a loss runs: dropout masks
    DATA = 2  # splits, shuffles and the global generators while a batch is made
    MODEL = 3  # the global generators while a task builds its model
    HELD_OUT = 4  # the global generators while a task measures its metrics
    GAUSSIANS = 5
    BITS = 6
    RESTARTS = 7  # the seeds, sizes and sigmas of minimize's later runs
    PROBES = 8
    ROUNDING = 9  # of members to half precision
    UPDATES = 10  # their rounding to bfloat16, where there is no master copy
    CHOICES = 11
    TRIALS = 12  # the seeds of Optuna's


class Key(NamedTuple):
    """The address of one sequence of words."""

    seed: int
    stream: Stream
    generation: int = 0
    parameter: int = 0

    def words(self, start: int, count: int) -> np.ndarray:
        """Words [start, start + count) as uint64. The cost does not depend on `start`."""
        return self.words_of_each([self.parameter], start, count)[0]

    def words_of_each(self, parameters: Iterable[int], start: int, count: int) -> list[np.ndarray]:
        """The same for several parameters in place of this key's. A deep model has hundreds of short sequences."""
        block, skip = divmod(start, 4)
        address: dict[str, Any] = {"key": (self.seed, int(self.stream))}
        state, drawn = _EMPTY_BUFFER | {"state": address}, []
        with _LOCK:
            for parameter in parameters:
                address["counter"] = block, 0, parameter, self.generation
                _GENERATOR.state = state
                drawn.append(_GENERATOR.random_raw(skip + count)[skip:])
        return drawn

    def permutation(self, count: int) -> np.ndarray:
        """A shuffle of range(count) that no NumPy version can change."""
        return np.argsort(self.words(0, count), kind="stable")
