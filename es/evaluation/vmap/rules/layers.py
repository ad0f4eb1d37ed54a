"""Attention, norms, PReLU and cross-entropy, for which vmap has no rule, a slow one, or one that copies the weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from es.core.population import Factors
from es.core.space.parameters import working_dtype
from es.evaluation.precision import autocast_dtype, is_autocasting
from es.evaluation.vmap.chunk import Chunk, Scaled, outside_vmap
from es.evaluation.vmap.rules import convolution, products

_WHOLE = -1  # as weight norm's `dim`: one norm for the whole tensor
_FEW_CLASSES = 16  # With fewer than fill a vector register, a CPU's softmax is ten times as slow.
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
    """The fused kernel has no vmap rule on a CPU, so members are folded into its batch."""
    dimensions = query.ndim
    operands = chunk.substitute([item for item in (query, key, value, attn_mask) if item is not None])
    if is_autocasting():  # Inside vmap, attention wants operands of one type before autocast has given them one.
        operands = [item.to(autocast_dtype(item)) for item in operands]
    attend: Any = F.scaled_dot_product_attention
    if dropout_p or key.ndim != dimensions or value.ndim != dimensions:
        # Folded into the batch, members would not share a dropout mask. The fused kernels would not either.
        with sdpa_kernel(SDPBackend.MATH):
            return attend(*operands, dropout_p=dropout_p, is_causal=is_causal, **options)
    physical = [chunk.physical(operand) for operand in operands]
    if not any(batched for _, batched in physical):
        with outside_vmap():
            return attend(*operands, is_causal=is_causal, **options)
    count = max(query.shape[0], key.shape[0], value.shape[0])

    def fold(data: Tensor, batched: bool, is_mask: bool) -> Tensor:
        if batched and data.ndim == dimensions + 1 > 4 and data.shape[1] == count:  # the usual case
            return data.flatten(0, 1)
        data = data if batched else data.unsqueeze(0)
        data = data.view(len(data), *[1] * (dimensions + 1 - data.ndim), *data.shape[1:])
        if dimensions < 4:
            return data if is_mask else data.expand(chunk.size, *data.shape[1:])
        if is_mask and data.shape[:2] == (1, 1):
            return data[0]
        return data.expand(chunk.size, count, *data.shape[2:]).flatten(0, 1)

    with outside_vmap():
        q, k, v, *mask = (fold(data, batched, index == 3) for index, (data, batched) in enumerate(physical))
        out = _in_pieces(partial(attend, is_causal=is_causal, **options), q, k, v, *mask)
        out = out if dimensions < 4 else out.view(chunk.size, count, *out.shape[1:])
    return chunk.hidden(out)


def _in_pieces(attend: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """The first operand has the whole batch. A mask may have one row for all."""
    rows = len(operands[0])
    if rows <= _MOST_ROWS:
        return attend(*operands)
    pieces = [slice(start, start + _MOST_ROWS) for start in range(0, rows, _MOST_ROWS)]
    return torch.cat([attend(*(item[piece] if len(item) > 1 else item for item in operands)) for piece in pieces])


def cross_entropy(
    chunk: Chunk,
    input: Tensor,
    target: Tensor,
    *,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    **rest: Any,
) -> Any:
    """vmap's rule is a slow chain of Python calls, so members are folded into the batch. Options come by name."""
    unusual = any(value is not None for value in rest.values()) or reduction not in ("none", "mean", "sum")
    if unusual or input.ndim < 2 or target.is_floating_point() or target.shape[:1] != input.shape[:1]:
        return NotImplemented
    logits, batched = chunk.physical(input)
    if not batched:
        return NotImplemented
    labels = chunk.physical(target)[0].expand(chunk.size, *target.shape)
    scores, classes = logits.flatten(0, 1), labels.flatten(0, 1)
    if scores.is_cpu and scores.ndim == 2 and scores.shape[1] < _FEW_CLASSES and not chunk.is_traced:
        scores, classes = scores.T[None], classes[None]  # Vectors then run along the examples.
    options: Any = {"ignore_index": ignore_index, "reduction": "none", "label_smoothing": label_smoothing}
    each = F.cross_entropy(scores, classes, **options).view(labels.shape)
    if reduction == "none":
        return chunk.hidden(each)
    total = each.flatten(1).sum(1)
    return chunk.hidden(total if reduction == "sum" else total / (labels != ignore_index).flatten(1).sum(1))


def without_running_statistics(
    function: Callable[..., Tensor],
    switch: str,
    chunk: Chunk,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    **options: Any,
) -> Any:
    """In training mode, members use the batch's statistics and leave the running ones to the mean weights.

    Torch passes the options of these functions on by name. `switch` is the one that selects batch statistics.
    """
    if not options.get(switch):
        return NotImplemented
    chunk.outdated.update((id(tensor), tensor) for tensor in (running_mean, running_var) if tensor is not None)
    return function(chunk.substitute(input), None, None, **chunk.substitute(options))


def prelu(chunk: Chunk, input: Tensor, weight: Tensor) -> Any:
    """vmap's rule warns of an output that it resizes."""
    if weight.ndim != 1 or (len(weight) > 1 and input.ndim < 2) or is_autocasting():
        return NotImplemented
    x, slopes = chunk.substitute((input, weight))
    slopes = slopes.view(-1, *[1] * (input.ndim - 2)) if len(weight) > 1 else slopes[0]
    return torch.where(x > 0, x, slopes * x)


def _squared_row_norms(mean: Tensor, factors: Factors) -> Tensor:
    """[members, rows]. For a row v with the noise `a^T B`: `|v + a^T B|^2 = |v|^2 + 2 a . (B v) + a^T (B B^T) a`."""
    left, right = factors
    cross = F.linear(right, mean)
    own = right @ right.mT @ left
    return (mean.square().sum(1) + (left * (2 * cross + own)).sum(1)).clamp_min(0)


def _squared_norms(chunk: Chunk, v: Tensor, dim: int) -> Tensor:
    """[members or 1, *sizes], with a size of 1 for every axis but `dim`."""
    dtype = working_dtype(v.dtype)
    factors = chunk.factors(v)
    if factors is None or v.numel() in (len(v), v.shape[dim]):  # The formula would lose digits on single numbers.
        squares = chunk.with_members(v).to(dtype).square()
    else:
        mean = v.flatten(1).to(dtype)
        with torch._C._DisableAutocast():
            if dim in (0, _WHOLE):
                squares = _squared_row_norms(mean, factors).unflatten(1, (-1, *[1] * (v.ndim - 1)))
            else:
                columns = _squared_row_norms(mean.T, Factors(factors.right, factors.left))
                squares = columns.unflatten(1, (1, *v.shape[1:]))
    others = [1 + axis for axis in range(v.ndim) if axis != dim]
    return squares.sum(others, keepdim=True) if others else squares


def weight_norm(chunk: Chunk, v: Tensor, g: Tensor, dim: int = 0) -> Any:
    """`g v / |v|`. A member's norms follow from its factors, and its layer is that of `v` with a scale."""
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


def scaled_layer(
    function: Callable[..., Tensor],
    rule: Callable[..., Any],
    chunk: Chunk,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *options: Any,
    **named_options: Any,
) -> Any:
    """`rule` is that of a linear layer or a convolution. This extends it to a weight that `weight_norm` has made.

    A scale along the weight's input channels goes on the input, and one along its output channels on the output.
    """
    scaled = chunk.scaled(weight)
    if scaled is None or scaled.axis > 1 or weight.ndim < 2:
        return rule(chunk, input, weight, bias, *options, **named_options)
    channels = (-1, *[1] * (weight.ndim - 2))
    scale = chunk.hidden(scaled.scale.reshape(chunk.size, *channels))
    is_on_input = scaled.axis == (0 if function in convolution.TRANSPOSED else 1)

    def rescaled(values: Tensor) -> Tensor:
        """The weight's second axis holds the channels of one group only."""
        groups = values.shape[-len(channels)] // len(scale) if scaled.axis == 1 else 1
        return (values * scale.repeat(groups, *channels[1:])).to(values.dtype)

    x = chunk.substitute(input)
    if is_on_input:
        x = rescaled(x)
    out = rule(chunk, x, scaled.direction, None, *options, **named_options)
    if out is NotImplemented:
        out = function(x, chunk.substitute(scaled.direction), None, *options, **named_options)
    if not is_on_input:
        out = rescaled(out)
    if bias is None:
        return out
    offset = chunk.substitute(bias)
    return out.add_(offset if function is F.linear else offset.view(channels))


RULES: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: scaled_dot_product_attention,
    F.cross_entropy: cross_entropy,
    F.batch_norm: partial(without_running_statistics, F.batch_norm, "training"),
    F.instance_norm: partial(without_running_statistics, F.instance_norm, "use_input_stats"),
    torch.prelu: prelu,
    torch._weight_norm: weight_norm,
    F.linear: partial(scaled_layer, F.linear, products.linear),
    **{function: partial(scaled_layer, function, rule) for function, rule in convolution.RULES.items()},
}
