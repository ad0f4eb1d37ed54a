"""Uses of a parameter that need no members: its shape and type, and views that are still low-rank."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from es.core.members import from_members, per_member
from es.core.population import Factors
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
    factors = chunk.factors(input)
    return NotImplemented if factors is None else chunk.add_view(function(input), input, factors)


def transpose(function: Callable[..., Any], chunk: Chunk, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    factors = chunk.factors(input)
    if factors is None or input.ndim != 2:
        return NotImplemented
    view = function(input, *args, **kwargs)
    if (view.shape, view.stride()) == (input.shape, input.stride()):  # such as transpose(0, 0)
        return chunk.add_view(view, input, factors)
    return chunk.add_view(view, input, Factors(factors.right, factors.left))


def pieces(function: Callable[..., Any], chunk: Chunk, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`split` and `chunk` of a matrix, as attention applies to its packed projection."""
    factors = chunk.factors(input)
    if factors is None or input.ndim != 2:
        return NotImplemented
    views = function(input, *args, **kwargs)
    row = column = 0
    for view in views:
        rows, columns = view.shape
        left, right = factors.left[..., row : row + rows], factors.right[..., column : column + columns]
        chunk.add_view(view, input, Factors(left, right))
        row += rows if rows != input.shape[0] else 0
        column += columns if columns != input.shape[1] else 0
    return views


def index(chunk: Chunk, input: Tensor, key: Any) -> Any:
    """Slices of a matrix's rows and columns."""
    keys = key if isinstance(key, tuple) else (key, slice(None))
    if not (chunk.is_searched(input) and input.ndim == len(keys) == 2 and all(isinstance(k, slice) for k in keys)):
        return NotImplemented
    if (factors := chunk.factors(input)) is None:
        return NotImplemented
    return chunk.add_view(input[key], input, Factors(factors.left[..., keys[0]], factors.right[..., keys[1]]))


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
ALIASES = [_getter("data"), Tensor.detach]
TRANSPOSES = [_getter("T"), _getter("mT"), Tensor.t, torch.t, Tensor.transpose, torch.transpose, Tensor.permute]

RULES: dict[Any, Callable[..., Any]] = {
    **{function: partial(describe, function) for function in DESCRIPTIONS},
    **{function: partial(convert, function) for function in CONVERSIONS},
    **{function: partial(alias, function) for function in ALIASES},
    **{function: partial(transpose, function) for function in TRANSPOSES},
    **{function: partial(pieces, function) for function in (Tensor.split, Tensor.chunk, torch.chunk)},
    Tensor.__getitem__: index,
    per_member: show_members,
    from_members: Chunk.hidden,
}


def _gives_a_view(chunk: Chunk, key: Any) -> bool:
    if isinstance(key, Tensor):
        return key.ndim == 0 and key.dtype in (torch.int32, torch.int64) and not chunk.varies(key)
    return key is None or type(key) in (int, slice, EllipsisType)


def stack_index(chunk: Chunk, input: Tensor, key: Any) -> Any:
    if not chunk.is_searched(input):
        return NotImplemented
    keys = key if isinstance(key, tuple) else (key,)
    if not all(_gives_a_view(chunk, item) for item in keys) or (noise := chunk.outer(input)) is None:
        return NotImplemented
    view = input[key]
    keys = (slice(None), slice(None), *keys)
    return chunk.add_view(view, input, Outer(noise.left[keys], noise.right[keys]))


def unbind(chunk: Chunk, input: Tensor, dim: int = 0) -> Any:
    """A loop over a tensor calls this too."""
    if (noise := chunk.outer(input)) is None:
        return NotImplemented
    parts = input.unbind(dim)
    axis = 2 + dim % input.ndim
    for part, left, right in zip(parts, noise.left.unbind(axis), noise.right.unbind(axis), strict=True):
        chunk.add_view(part, input, Outer(left, right))
    return parts


def permute(function: Callable[..., Tensor], chunk: Chunk, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The function reorders the axes, or leaves them as they are."""
    if (noise := chunk.outer(input)) is None:
        return NotImplemented
    numbered = input.new_empty(tuple(range(input.ndim)))  # each axis is as long as its number
    order = [0, 1, *(2 + axis for axis in function(numbered, *args, **kwargs).shape)]
    view = function(input, *args, **kwargs)
    return chunk.add_view(view, input, Outer(noise.left.permute(order), noise.right.permute(order)))


STACK_RULES: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: stack_index,
    **dict.fromkeys((torch.unbind, Tensor.unbind), unbind),
    **{function: partial(permute, function) for function in (*ALIASES, *TRANSPOSES, torch.permute)},
}
