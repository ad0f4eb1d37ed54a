"""Matrix products and look-ups: `x (W + a^T b)^T = x W^T + (x b^T) a`, with one `x W^T` for all members."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from es.core.members import is_tracing
from es.core.population import Factors
from es.evaluation.vmap.chunk import Chunk


def _project(chunk: Chunk, input: Tensor, weight: Tensor, factors: Factors, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for every member. `weight` is the mean, [out, in]."""
    x, batched = chunk.physical(input)
    rows = input.shape[:-1]
    x = x.reshape(*x.shape[: int(batched)], math.prod(rows), x.shape[-1])  # [members?, rows, in]
    shared = F.linear(x, weight)
    chunk.weights_read += weight.numel()
    chunk.multiplications += weight.numel() * x.shape[-2]
    left = factors.left.to(shared.dtype)
    if batched and left.shape[1] == 1 and is_tracing():  # A compiler fuses this sum into whatever has made x.
        along = (x * factors.right).sum(2, keepdim=True).to(shared.dtype)
    else:
        along = (factors.right.to(x.dtype) @ x.mT).mT  # [members, rows, rank]
    if left.shape[1] > 1:
        out = torch.baddbmm(shared, along, left)
    elif batched:
        out = shared.addcmul_(along, left)
    else:
        out = torch.addcmul(shared, along, left)
    if bias is not None:
        offset, batched = chunk.physical(bias)
        out.add_(offset.unsqueeze(1) if batched else offset)
    return chunk.hidden(out.view(chunk.size, *rows, len(weight)))


def _matrix_factors(chunk: Chunk, weight: Any) -> Factors | None:
    return chunk.factors(weight) if chunk.is_searched(weight) and weight.ndim == 2 else None


def linear(chunk: Chunk, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if (factors := _matrix_factors(chunk, weight)) is None:
        return NotImplemented
    if bias is None or bias.ndim == 1:
        return _project(chunk, input, weight, factors, bias)
    return _project(chunk, input, weight, factors) + chunk.substitute(bias)


def matmul(chunk: Chunk, input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Any:
    if out is not None or not isinstance(input, Tensor) or not isinstance(other, Tensor):
        return NotImplemented
    if (factors := _matrix_factors(chunk, other)) is not None:
        return _project(chunk, input, other.T, Factors(factors.right, factors.left))
    if (factors := _matrix_factors(chunk, input)) is not None:
        if other.ndim == 1:
            return _project(chunk, other, input, factors)
        return _project(chunk, chunk.substitute(other).mT, input, factors).mT.contiguous()
    return NotImplemented


def mm(chunk: Chunk, input: Tensor, mat2: Tensor, **unusual: Any) -> Any:
    return NotImplemented if unusual else matmul(chunk, input, mat2)


def mv(chunk: Chunk, input: Tensor, vec: Tensor, **unusual: Any) -> Any:
    return NotImplemented if unusual else matmul(chunk, input, vec)


def addmm(
    chunk: Chunk, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1, **unusual: Any
) -> Any:
    if unusual:
        return NotImplemented
    if beta == alpha == 1 and input.ndim == 1 and (factors := _matrix_factors(chunk, mat2)) is not None:
        return _project(chunk, mat1, mat2.T, Factors(factors.right, factors.left), input)
    if (product := matmul(chunk, mat1, mat2)) is NotImplemented:
        return NotImplemented
    return alpha * product + beta * chunk.substitute(input) if beta else alpha * product


def embedding(
    chunk: Chunk,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *gradient_options: Any,
    **named_gradient_options: Any,
) -> Any:
    """A padding row needs no care here: its factor is 0."""
    if max_norm is not None or (factors := _matrix_factors(chunk, weight)) is None:
        return NotImplemented
    tokens, batched = chunk.physical(input)
    tokens = tokens.reshape(chunk.size if batched else 1, input.numel())
    shared = torch.embedding(weight, tokens)  # [members or 1, tokens, width]
    picked = factors.left.gather(2, tokens.long().unsqueeze(1).expand(*factors.left.shape[:2], -1))
    out = shared.to(picked.dtype)
    for term in range(picked.shape[1]):
        out = torch.addcmul(out, picked[:, term, :, None], factors.right[:, term, None])
    return chunk.hidden(chunk.rounded(out, weight.dtype).view(chunk.size, *input.shape, weight.shape[1]))


RULES: dict[Any, Callable[..., Any]] = {
    F.linear: linear,
    F.embedding: embedding,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), matmul),
    **dict.fromkeys((torch.mm, Tensor.mm), mm),
    **dict.fromkeys((torch.mv, Tensor.mv), mv),
    **dict.fromkeys((torch.addmm, Tensor.addmm), addmm),
}
