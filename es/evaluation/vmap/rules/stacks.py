"""Views of a stack of matrices, such as one expert's: the same view is taken of both factors of the noise."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from es.evaluation.vmap.chunk import Chunk, Outer
from es.evaluation.vmap.rules import views


def _gives_a_view(chunk: Chunk, key: Any) -> bool:
    if isinstance(key, Tensor):
        return key.ndim == 0 and key.dtype in (torch.int32, torch.int64) and not chunk.varies(key)
    return key is None or type(key) in (int, slice, EllipsisType)


def index(chunk: Chunk, input: Tensor, key: Any) -> Any:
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


RULES: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: index,
    **dict.fromkeys((torch.unbind, Tensor.unbind), unbind),
    **{function: partial(permute, function) for function in (*views.ALIASES, *views.TRANSPOSES, torch.permute)},
}
