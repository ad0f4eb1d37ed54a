"""Weight norm, `g v / |v|`. A member's norms follow from its factors, and its layer is that of `v` with a scale.

For a row v with the noise `a^T B`: `|v + a^T B|^2 = |v|^2 + 2 a . (B v) + a^T (B B^T) a`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from es.core.population import Factors
from es.core.space.parameters import working_dtype
from es.evaluation.vmap.chunk import Chunk, Scaled
from es.evaluation.vmap.rules import convolution, linear

_WHOLE = -1  # as torch's `dim`: one norm for the whole tensor
_LAYERS = linear.RULES | convolution.RULES
_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)


def _squared_row_norms(mean: Tensor, factors: Factors) -> Tensor:
    """[members, rows]."""
    left, right = factors
    cross = F.linear(right, mean)
    own = right @ right.mT @ left
    return (mean.square().sum(1) + (left * (2 * cross + own)).sum(1)).clamp_min(0)


def _squared_norms(chunk: Chunk, v: Tensor, dim: int) -> Tensor:
    """[members or 1, *sizes], with a size of 1 for every axis but `dim`."""
    dtype = working_dtype(v.dtype)
    factors = chunk.factors(v)
    if factors is None or v.numel() in (len(v), v.shape[dim]):  # The formula would lose digits on single numbers.
        members, batched = chunk.physical(v)
        squares = (members if batched else members.unsqueeze(0)).to(dtype).square()
    else:
        mean = v.flatten(1).to(dtype)
        with chunk.without_autocast():
            if dim in (0, _WHOLE):
                squares = _squared_row_norms(mean, factors).unflatten(1, (-1, *[1] * (v.ndim - 1)))
            else:
                columns = _squared_row_norms(mean.T, Factors(factors.right, factors.left))
                squares = columns.unflatten(1, (1, *v.shape[1:]))
    others = [1 + axis for axis in range(v.ndim) if axis != dim]
    return squares.sum(others, keepdim=True) if others else squares


def weight_norm(chunk: Chunk, v: Tensor, g: Tensor, dim: int = 0) -> Any:
    if not (chunk.varies(v) or chunk.varies(g)) or not _WHOLE <= dim < v.ndim:
        return NotImplemented
    sizes = [size if axis == dim else 1 for axis, size in enumerate(v.shape)]
    if list(g.shape) != sizes and (g.ndim or dim != _WHOLE):
        return NotImplemented
    gains, _ = chunk.physical(g)
    scale = gains.reshape(-1, *sizes) / _squared_norms(chunk, v, dim).sqrt()
    if chunk.varies(v) and chunk.factors(v) is None:  # Dense noise: the members exist already.
        members, _ = chunk.physical(v)
        return chunk.hidden((members * scale).to(v.dtype))
    return chunk.defer(Scaled(v, scale, max(dim, 0)))


def layer(
    function: Callable[..., Tensor],
    chunk: Chunk,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *options: Any,
    **named_options: Any,
) -> Any:
    """A scale along the weight's input channels goes on the input, and one along its output channels on the output."""
    scaled = chunk.scaled(weight)
    if scaled is None or scaled.axis > 1 or weight.ndim < 2:
        return NotImplemented
    channels = (-1, *[1] * (weight.ndim - 2))
    scale = chunk.hidden(scaled.scale.reshape(chunk.size, *channels))
    is_on_input = scaled.axis == (0 if function in _TRANSPOSED else 1)

    def rescaled(values: Tensor) -> Tensor:
        """The weight's second axis holds the channels of one group only."""
        groups = values.shape[-len(channels)] // len(scale) if scaled.axis == 1 else 1
        return (values * scale.repeat(groups, *channels[1:])).to(values.dtype)

    x = chunk.substitute(input)
    if is_on_input:
        x = rescaled(x)
    out = _LAYERS[function](chunk, x, scaled.direction, None, *options, **named_options)
    if out is NotImplemented:
        out = function(x, chunk.substitute(scaled.direction), None, *options, **named_options)
    if not is_on_input:
        out = rescaled(out)
    if bias is None:
        return out
    offset = chunk.substitute(bias)
    return out.add_(offset if function is F.linear else offset.view(channels))


RULES: dict[Any, Callable[..., Any]] = {
    torch._weight_norm: weight_norm,
    **{function: partial(layer, function) for function in (F.linear, *_CONVOLUTIONS, *_TRANSPOSED)},
}
