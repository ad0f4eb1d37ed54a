"""Attention: the fused kernel has no vmap rule on a CPU, so members are folded into its batch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from es.evaluation.arithmetic import HALVES
from es.evaluation.vmap.chunk import Chunk, outside_vmap

_MOST_ROWS = 65_535  # of the batch, in one launch of a fused CUDA kernel


def scaled_dot_product_attention(
    chunk: Chunk,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    dimensions = query.ndim
    given = [item for item in (query, key, value, attn_mask) if item is not None]
    operands: list[Any] = [_autocast(chunk.substitute(item)) for item in given]
    attend: Any = F.scaled_dot_product_attention
    if dropout_p or key.ndim != dimensions or value.ndim != dimensions:
        # Folded into the batch, members would not share a dropout mask. The fused kernels would not either.
        with sdpa_kernel(SDPBackend.MATH):
            return attend(*operands, dropout_p=dropout_p, is_causal=is_causal, **options)
    physical = [chunk.physical(operand) for operand in operands]
    if not any(batched for _, batched in physical):
        with outside_vmap():
            return attend(*operands, is_causal=is_causal, **options)
    count = max(len(query), len(key), len(value))

    def fold(data: Tensor, batched: bool, is_mask: bool) -> Tensor:
        data = data if batched else data.unsqueeze(0)
        data = data.view(len(data), *[1] * (dimensions + 1 - data.ndim), *data.shape[1:])
        if dimensions < 4:
            return data if is_mask else data.expand(chunk.size, *data.shape[1:])
        if is_mask and data.shape[:2] == (1, 1):
            return data[0]
        return data.expand(chunk.size, count, *data.shape[2:]).flatten(0, 1)

    q, k, v, *mask = (fold(data, batched, index == 3) for index, (data, batched) in enumerate(physical))
    with outside_vmap():
        out = _in_pieces(partial(attend, is_causal=is_causal, **options), q, k, v, *mask)
    return chunk.hidden(out if dimensions < 4 else out.unflatten(0, (chunk.size, count)))


def _in_pieces(attend: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """The first operand has the whole batch. A mask may have one row for all."""
    rows = len(operands[0])
    if rows <= _MOST_ROWS:
        return attend(*operands)
    pieces = [slice(start, start + _MOST_ROWS) for start in range(0, rows, _MOST_ROWS)]
    return torch.cat([attend(*(item[piece] if len(item) > 1 else item for item in operands)) for piece in pieces])


def _autocast(operand: Tensor) -> Tensor:
    """Inside vmap, attention checks that its operands have one type before autocast has given them one."""
    kind = operand.device.type
    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and operand.dtype in (torch.float32, *HALVES):
        return operand.to(torch.get_autocast_dtype(kind))
    return operand


RULES: dict[Any, Callable[..., Any]] = {F.scaled_dot_product_attention: scaled_dot_product_attention}
