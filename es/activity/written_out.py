"""Kernels that a tape runs as their definitions, because a hop suits each part of those."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from es.core.space.parameters import working_dtype

aten = torch.ops.aten
unseen = torch._C._DisableTorchDispatch  # A tape records no kernel in this context.
_UNREDUCED = 0


def _lowered(x: Tensor, dim: int) -> Tensor:
    """With a largest value of 0. A softmax is the same under any shift, so this one is a constant to the tape."""
    with unseen():
        largest = x.amax(dim, keepdim=True).to(working_dtype(x.dtype))
    return x - largest


def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not (x.ndim and x.numel()):
        return NotImplemented
    weights = _lowered(x, dim).exp()
    result = weights / weights.sum(dim, keepdim=True)
    return result if half_to_float else result.to(x.dtype)


def _log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not (x.ndim and x.numel()):
        return NotImplemented
    lowered = _lowered(x, dim)
    result = lowered - lowered.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    if reduction != _UNREDUCED or x.ndim < 2 or target.shape != (len(x), *x.shape[2:]):
        return NotImplemented
    with unseen():
        is_ignored = target == ignored
        classes = target.long().masked_fill(is_ignored, 0).unsqueeze(1)
        unused_total = x.new_zeros(())
    losses = x.gather(1, classes).squeeze(1).neg()
    if weight is not None:
        losses = losses * weight[classes.squeeze(1)]
    return losses.masked_fill(is_ignored, 0), unused_total


def _added_product(added: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = left.bmm(right) if alpha == 1 else left.bmm(right) * alpha
    if beta == 0:  # Torch then ignores even a NaN.
        return product
    return product + (added if beta == 1 else added * beta)


def _average_pool(x: Tensor, kernel: list[int], stride: list[int] | None = None, *unusual: Any) -> Any:
    """Only where the windows do not overlap, and the layout is plain: a later view may need any other."""
    if unusual or not x.is_contiguous() or (stride and list(stride) != list(kernel)):
        return NotImplemented
    height, width = kernel[0], kernel[-1]
    tiled = x[..., : x.shape[-2] // height * height, : x.shape[-1] // width * width]
    return tiled.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).mean((-3, -1)).contiguous()


def _adaptive_average_pool(x: Tensor, size: list[int]) -> Any:
    if 0 in size or x.shape[-2] % size[0] or x.shape[-1] % size[1]:
        return NotImplemented
    return _average_pool(x, [x.shape[-2] // size[0], x.shape[-1] // size[1]])


WRITTEN_OUT: dict[Any, Callable[..., Any]] = {
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _log_softmax,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss2d_forward.default: _nll_loss,
    aten.baddbmm.default: _added_product,
    aten.avg_pool2d.default: _average_pool,
    aten._adaptive_avg_pool2d.default: _adaptive_average_pool,
}
