"""The one source of randomness: raw words of Philox4x64-10 (Salmon et al. 2011).

Word j of a sequence is output `j % 4` of the cipher with key (seed, stream) on the counter
(1 + j // 4, 0, parameter, generation). Stored runs depend on this layout, so it must never change.
"""

from __future__ import annotations

import threading
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

MAX_SEED = 2**64 - 1

# Moving one generator about is ten times as fast as making a new one.
_GENERATOR = np.random.Philox(0)
_EMPTY_BUFFER: Any = _GENERATOR.state
_LOCK = threading.Lock()

_MULTIPLIERS = np.array([[0xD2E7470EE14C6C93], [0xCA5A826395121157]], np.uint64)
_KEY_STEPS = np.array([[0x9E3779B97F4A7C15], [0xBB67AE8584CAA73B]], np.uint64)
_HALF, _LOW_HALF = np.uint64(32), np.uint64(2**32 - 1)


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
        block, skip = divmod(start, 4)
        address = {"counter": (block, 0, self.parameter, self.generation), "key": (self.seed, int(self.stream))}
        with _LOCK:
            _GENERATOR.state = _EMPTY_BUFFER | {"state": address}
            return _GENERATOR.random_raw(skip + count)[skip:]

    def permutation(self, count: int) -> np.ndarray:
        """A shuffle of range(count) that no NumPy version can change."""
        return np.argsort(self.words(0, count), kind="stable")


def blocks_at(seed: int, stream: Stream, generation: int, parameters: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Words 4 b to 4 b + 3 of each parameter's sequence, for its block b: uint64 [len(blocks), 4].

    It is the cipher written out. For hundreds of short sequences that is far quicker than moving NumPy's generator.
    """
    multiplied = np.stack([blocks + np.uint64(1), parameters])  # words 0 and 2 of the counter
    mixed = np.zeros_like(multiplied)  # words 1 and 3
    mixed[1] = generation
    key = np.array([[seed], [int(stream)]], np.uint64)
    factor_low, factor_high = _MULTIPLIERS & _LOW_HALF, _MULTIPLIERS >> _HALF
    for _ in range(10):
        low, high = multiplied & _LOW_HALF, multiplied >> _HALF
        middle = high * factor_low + (low * factor_low >> _HALF)
        carry = (low * factor_high + (middle & _LOW_HALF)) >> _HALF
        upper = high * factor_high + (middle >> _HALF) + carry  # the top 64 bits of the product
        multiplied, mixed = upper[::-1] ^ mixed ^ key, (multiplied * _MULTIPLIERS)[::-1]
        key += _KEY_STEPS
    return np.stack([multiplied[0], mixed[0], multiplied[1], mixed[1]], 1)
