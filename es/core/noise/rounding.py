"""Rounding members and updates to half precision without losing what is small in them.

A bfloat16 weight of 1 has neighbours 0.004 and 0.008 away. To the nearest, a perturbation of 0.001 is no perturbation.
Rounded at random, it reaches the neighbour for a share of the members, and is right on average.
"""

from __future__ import annotations

import math

import numpy as np
import torch

from es.core.noise import signs
from es.core.noise.philox import Key, Stream

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # of a float32


def draw_thresholds(seed: int, generation: int, span: range) -> np.ndarray:
    """16 random bits for each member, as int32. A pair shares them."""
    first = span.start // 2
    words = Key(seed, Stream.ROUNDING, generation).words(first, (span.stop + 1) // 2 - first)
    return _top_bits(words).repeat(2)[span.start % 2 :][: len(span)]


def _top_bits(words: np.ndarray) -> np.ndarray:
    return (words >> np.uint64(48)).astype(np.int32)


def round_at_random(values: torch.Tensor, thresholds: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """float32 [members, ...] to `dtype`: add each member's threshold to the bits that are dropped, and drop them."""
    dropped = DROPPED_BITS[dtype]
    if dropped < 16:
        thresholds = thresholds >> (16 - dropped)
    bits = values.view(torch.int32) + thresholds.view(-1, *[1] * (values.ndim - 1))
    return bits.bitwise_and_(-1 << dropped).view(torch.float32).to(dtype)


def round_update(values: torch.Tensor, key: Key, first_row: int) -> torch.Tensor:
    """Some rows of a parameter, from float32 to bfloat16 at random, so that each is right on average.

    A tensor counts as the matrix [shape[0], rest]. Each column and then each row draws 16 bits, and a weight's
    threshold is the sum of its two, modulo 2^16. So thresholds are uniform and independent in pairs, which gives any
    weighted sum of the errors the variance that independent ones would, and the host draws few numbers.
    """
    columns = math.prod(values.shape[1:])
    rows = values.numel() // columns
    of_columns = signs.upload(_top_bits(key.words(0, columns)), values.device)
    of_rows = signs.upload(_top_bits(key.words(columns + first_row, rows)), values.device)
    thresholds = (of_rows.unsqueeze(1) + of_columns).bitwise_and_(2**16 - 1)
    bits = thresholds.view(values.shape).add_(values.view(torch.int32))
    return bits.bitwise_and_(-1 << 16).view(torch.float32).bfloat16()


def rounds_products(device: torch.device) -> bool:
    """Whether the user has let float32 matrix products round their inputs to TF32 or bf16."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("none", "ieee")
