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

from es.core.batches import tensors_in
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


def view(function: Callable[..., Any], chunk: Chunk, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The function gives a view or several, as attention does when it splits its packed projection."""
    if (noise := chunk.outer(input)) is None:
        return NotImplemented

    def views_of(factor: Tensor) -> list[Tensor]:
        """vmap keeps the function away from the axis in front, which here runs over the members and the ranks."""
        parts = tensors_in(function(chunk.hidden(factor.flatten(0, 1)), *args, **kwargs))
        return [chunk.physical(part)[0].unflatten(0, factor.shape[:2]) for part in parts]

    result = function(input, *args, **kwargs)
    for part, left, right in zip(tensors_in(result), *map(views_of, noise), strict=True):
        chunk.add_view(part, input, Outer(left, right).simplified())
    return result


def index(chunk: Chunk, input: Tensor, key: Any) -> Any:
    keys = key if isinstance(key, tuple) else (key,)
    if not chunk.is_searched(input) or not all(_gives_a_view(chunk, item) for item in keys):
        return NotImplemented
    return view(Tensor.__getitem__, chunk, input, key)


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
_CONVERSIONS: list[Any] = [Tensor.to, Tensor.type_as, Tensor.float, Tensor.double, Tensor.contiguous]
_VIEWS = [
    *(_getter("T"), _getter("mT"), Tensor.t, torch.t, Tensor.transpose, torch.transpose, Tensor.permute, torch.permute),
    *(Tensor.split, Tensor.chunk, torch.chunk, Tensor.unbind, torch.unbind),  # A loop over a tensor calls `unbind`.
]

ON_WEIGHTS: dict[Any, Callable[..., Any]] = {
    **{function: partial(describe, function) for function in DESCRIPTIONS},
    **{function: partial(convert, function) for function in _CONVERSIONS},
    **{function: partial(alias, function) for function in (_getter("data"), Tensor.detach)},
    **{function: partial(view, function) for function in _VIEWS},
    Tensor.__getitem__: index,
}
RULES = ON_WEIGHTS | {per_member: show_members, from_members: Chunk.hidden}
