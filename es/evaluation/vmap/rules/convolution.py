"""Convolutions: one shared convolution, and for each member a one-channel one with the filter b, spread by a."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from es.evaluation.vmap.chunk import Chunk

Sizes = int | Sequence[int]


def convolution(
    function: Callable[..., Tensor],
    chunk: Chunk,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    if (factors := chunk.factors(weight)) is None:
        return NotImplemented
    members, rank = factors.left.shape[:2]
    x, batched = _images(chunk, input, weight)
    count, kernel = x.shape[1], weight.shape[2:]
    convolve = partial(function, stride=stride, padding=padding, dilation=dilation)
    shared = convolve(x.flatten(0, 1), weight, groups=groups)
    size = shared.shape[2:]

    # All groups of a member share its filter, so a group is just another image.
    x = x.reshape(len(x), count * groups, *weight.shape[1:2], *x.shape[3:])
    filters = factors.right.to(x.dtype).unflatten(-1, weight.shape[1:])  # [members, rank, channels, *kernel]
    if not batched:
        along = convolve(x[0], filters.flatten(0, 1)).unflatten(1, (members, rank)).transpose(0, 1)
    elif math.prod(kernel) <= 4 * weight.shape[1] and not isinstance(padding, str):
        along = _by_taps(x, filters, size, stride, padding, dilation)
    elif rank == 1 and x.shape[2] > 1:  # A CPU is ten times as fast with one channel a group as with a few.
        each = filters.flatten(0, 2).unsqueeze(1)
        along = convolve(x.transpose(0, 1).flatten(1, 2), each, groups=len(each))
        along = along.unflatten(1, (members, -1)).sum(2).transpose(0, 1)
    else:
        along = convolve(x.transpose(0, 1).flatten(1, 2), filters.flatten(0, 1), groups=members)
        along = along.unflatten(1, (members, rank)).transpose(0, 1)

    out = _with_bias(chunk, shared, batched, bias, count)
    grouped = out.unflatten(2, (groups, -1))  # [members, images, groups, channels, *size]
    along = along.contiguous().view(members, count, groups, rank, *size)
    left = factors.left.to(out.dtype).reshape(members, rank, 1, *grouped.shape[2:4], *[1] * len(size))
    for term in range(rank):
        grouped.addcmul_(along[:, :, :, term : term + 1], left[:, term])
    return chunk.hidden(out if input.ndim == weight.ndim else out.squeeze(1))


def transposed_convolution(
    function: Callable[..., Tensor],
    chunk: Chunk,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    """The weight is [in, out, *kernel], so a mixes the input's channels into one and b is the filter."""
    if groups != 1 or (factors := chunk.factors(weight)) is None:
        return NotImplemented
    x, batched = _images(chunk, input, weight)
    convolve = partial(function, stride=stride, padding=padding, output_padding=output_padding, dilation=dilation)
    out = _with_bias(chunk, convolve(x.flatten(0, 1), weight), batched, bias, x.shape[1])
    mixed = (factors.left.to(x.dtype).unsqueeze(1) @ x.flatten(3)).unflatten(3, x.shape[3:])
    filters = factors.right.to(x.dtype).flatten(0, 1).unflatten(-1, weight.shape[1:])
    noise = convolve(mixed.transpose(0, 1).flatten(1, 2), filters, groups=chunk.size)
    out.add_(noise.unflatten(1, (chunk.size, -1)).transpose(0, 1))
    return chunk.hidden(out if input.ndim == weight.ndim else out.squeeze(1))


def _images(chunk: Chunk, input: Tensor, weight: Tensor) -> tuple[Tensor, bool]:
    """The input as [members or 1, images, channels, *size]."""
    x, batched = chunk.physical(input)
    x = x if batched else x.unsqueeze(0)
    return (x if input.ndim == weight.ndim else x.unsqueeze(1)), batched


def _with_bias(chunk: Chunk, shared: Tensor, batched: bool, bias: Tensor | None, count: int) -> Tensor:
    """The shared output plus each member's bias: [members, images, channels, *size], in torch's memory layout."""
    if batched:
        out = shared = shared.unflatten(0, (chunk.size, count))
    else:
        step = math.prod(shared.shape[1:])
        shape, strides = (chunk.size, *shared.shape), (count * step, step, *shared.stride()[1:])
        out = shared.new_empty_strided(shape, strides)
    if bias is None:
        return out.copy_(shared)
    offset, _ = chunk.physical(bias)
    offset = offset.to(out.dtype).reshape(-1, 1, out.shape[2], *[1] * (out.ndim - 3))
    return torch.add(shared.expand_as(out), offset, out=out)


def _by_taps(x: Tensor, filters: Tensor, size: Sequence[int], stride: Sizes, padding: Sizes, dilation: Sizes) -> Tensor:
    """Convolve each member's images with its own filters: [members, images, rank, *size].

    One matrix product sums over the channels for every tap of the kernel, and the taps are then shifted and added.
    On a CPU that is about ten times as fast as a grouped convolution with one output channel a group.
    """
    rank, kernel = filters.shape[1], filters.shape[3:]
    strides, pads, gaps = (for_each_axis(value, len(kernel)) for value in (stride, padding, dilation))
    taps = filters.flatten(3).mT.flatten(1, 2).unsqueeze(1) @ x.flatten(3)
    taps = taps.view(*x.shape[:2], rank, math.prod(kernel), *x.shape[3:])
    if any(pads):
        taps = F.pad(taps, [side for pad in reversed(pads) for side in (pad, pad)])
    total = taps.new_zeros((*taps.shape[:3], *size), dtype=torch.promote_types(taps.dtype, torch.float32))
    for tap, place in enumerate(itertools.product(*map(range, kernel))):
        window = (
            slice(at * gap, at * gap + (length - 1) * step + 1, step)
            for at, gap, length, step in zip(place, gaps, size, strides, strict=True)
        )
        index: tuple[Any, ...] = (..., tap, *window)
        total.add_(taps[index])
    return total.to(taps.dtype)


def for_each_axis(value: Sizes, dimensions: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * dimensions if len(values) == 1 else values


TRANSPOSED = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
RULES: dict[Any, Callable[..., Any]] = {
    **{function: partial(convolution, function) for function in (F.conv1d, F.conv2d, F.conv3d)},
    **{function: partial(transposed_convolution, function) for function in TRANSPOSED},
}
