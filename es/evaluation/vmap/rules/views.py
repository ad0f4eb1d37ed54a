"""Uses of a parameter that need no members: its shape and type, and views of it.

A view, such as a transpose or one expert of a stack, stays low-rank: the same view is taken of the noise's factors.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from es.core.members import from_members, per_member
from es.evaluation.vmap.chunk import Chunk, Outer


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


def describe(function: Callable[..., Any], chunk: Chunk, *args: Any, **kwargs: Any) -> Any:
    """The function reads no element of its first argument."""
    return function(*args[:1], *chunk.substitute(args[1:]), **chunk.substitute(kwargs))


def convert(function: Callable[..., Any], chunk: Chunk, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The function reads no element of its other arguments, and often returns its first unchanged."""
    result = function(tensor, *args, **kwargs)
    if result is tensor or not chunk.is_searched(tensor):
        return result
    return function(chunk.substitute(tensor), *args, **kwargs)


def alias(function: Callable[..., Any], chunk: Chunk, input: Tensor) -> Any:
    noise = chunk.noise(input)
    return NotImplemented if noise is None else chunk.add_view(function(input), input, noise)


def permute(function: Callable[..., Tensor], chunk: Chunk, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The function reorders the axes."""
    if (noise := chunk.outer(input)) is None:
        return NotImplemented
    numbered = input.new_empty(tuple(range(input.ndim)))  # each axis is as long as its number
    order = [0, 1, *(2 + axis for axis in function(numbered, *args, **kwargs).shape)]
    view = function(input, *args, **kwargs)
    return chunk.add_view(view, input, Outer(noise.left.permute(order), noise.right.permute(order)))


def split(function: Callable[..., Any], chunk: Chunk, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The function cuts along one axis, as attention does to its packed projection."""
    if (noise := chunk.outer(input)) is None:
        return NotImplemented
    views = function(input, *args, **kwargs)
    axis = next((axis for view in views for axis in range(input.ndim) if view.shape[axis] != input.shape[axis]), 0)
    sizes = [view.shape[axis] for view in views]
    for view, *factors in zip(views, *(factor.split(sizes, 2 + axis) for factor in noise), strict=True):
        chunk.add_view(view, input, Outer(*factors))
    return views


def unbind(chunk: Chunk, input: Tensor, dim: int = 0) -> Any:
    """A loop over a tensor calls this too."""
    if (noise := chunk.outer(input)) is None:
        return NotImplemented
    views = input.unbind(dim)
    for view, *factors in zip(views, *(factor.unbind(2 + dim % input.ndim) for factor in noise), strict=True):
        chunk.add_view(view, input, Outer(*factors))
    return views


def index(chunk: Chunk, input: Tensor, key: Any) -> Any:
    if not chunk.is_searched(input):
        return NotImplemented
    keys = key if isinstance(key, tuple) else (key,)
    if not all(_gives_a_view(chunk, item) for item in keys) or (noise := chunk.outer(input)) is None:
        return NotImplemented
    view = input[key]
    keys = (slice(None), slice(None), *keys)
    return chunk.add_view(view, input, Outer(noise.left[keys], noise.right[keys]))


def _gives_a_view(chunk: Chunk, key: Any) -> bool:
    if isinstance(key, Tensor):
        return key.ndim == 0 and key.dtype in (torch.int32, torch.int64) and not chunk.varies(key)
    return key is None or type(key) in (int, slice, EllipsisType)


def show_members(chunk: Chunk, tensor: Tensor) -> Tensor:
    data, batched = chunk.physical(tensor, wanted=True)
    return data if batched else data.expand(chunk.size, *data.shape)


DESCRIPTIONS = {
    *map(_getter, ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad", "grad_fn", "is_leaf")),
    *map(_getter, ("is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "is_quantized")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.element_size, Tensor.__len__),
    *(Tensor.is_floating_point, Tensor.is_complex, Tensor.is_contiguous, torch.numel, torch.is_floating_point),
    *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_tensor),
}
CONVERSIONS: list[Any] = [Tensor.to, Tensor.type_as, Tensor.float, Tensor.double, Tensor.contiguous]
_TRANSPOSES = [_getter("T"), _getter("mT"), Tensor.t, torch.t, Tensor.transpose, torch.transpose]

RULES: dict[Any, Callable[..., Any]] = {
    **{function: partial(describe, function) for function in DESCRIPTIONS},
    **{function: partial(convert, function) for function in CONVERSIONS},
    **{function: partial(alias, function) for function in (_getter("data"), Tensor.detach)},
    **{function: partial(permute, function) for function in (*_TRANSPOSES, Tensor.permute, torch.permute)},
    **{function: partial(split, function) for function in (Tensor.split, Tensor.chunk, torch.chunk)},
    **dict.fromkeys((torch.unbind, Tensor.unbind), unbind),
    Tensor.__getitem__: index,
    per_member: show_members,
    from_members: Chunk.hidden,
}
