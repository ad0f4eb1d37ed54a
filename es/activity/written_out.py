"""Kernels that a tape runs as their definitions, because each part of those can be probed for all units at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
unseen = torch._C._DisableTorchDispatch  # A tape records no kernel in this context.
_UNREDUCED = 0


def _lowered(x: Tensor, dim: int) -> Tensor:
    """With a largest value of 0. A softmax is the same under any shift, so this one is a constant to the tape."""
    with unseen():
        largest = x.amax(dim, keepdim=True).to(torch.promote_types(x.dtype, torch.float32))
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


WRITTEN_OUT: dict[Any, Callable[..., Any]] = {
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _log_softmax,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss2d_forward.default: _nll_loss,
}
