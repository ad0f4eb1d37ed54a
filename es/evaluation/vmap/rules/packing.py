"""Packed sequences. Members travel as one more feature dimension, so the lengths stay an ordinary tensor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from es.evaluation.vmap.chunk import Chunk, outside_vmap


def repack(
    function: Callable[..., Any], before: int, after: int, chunk: Chunk, data: Tensor, sizes: Tensor, *options: Any
) -> Any:
    """`before` and `after` count the dimensions in front of the features: 2 if padded, and 1 if packed."""
    if chunk.varies(sizes) or not chunk.varies(data):
        return NotImplemented
    values, _ = chunk.physical(data)
    with outside_vmap():
        values, sizes = function(values.movedim(0, before), sizes, *options)
    return chunk.hidden(values.movedim(after, 0)), sizes


RULES: dict[Any, Callable[..., Any]] = {
    torch._pack_padded_sequence: partial(repack, torch._pack_padded_sequence, 2, 1),
    torch._pad_packed_sequence: partial(repack, torch._pad_packed_sequence, 1, 2),
}
