"""Kernels that a tape runs as their definitions, because each part of those can be probed for all units at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_UNREDUCED = 0


def _lowered(x: Tensor, dim: int) -> Tensor:
    """With a largest value of 0. A softmax is the same under any shift, so this one is a constant to the tape."""
    with torch._C._DisableTorchDispatch():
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
    if reduction != _UNREDUCED or x.ndim != target.ndim + 1 or x.ndim < 2 or x[:, 0].shape != target.shape:
        return NotImplemented
    is_ignored = target == ignored
    classes = target.long().masked_fill(is_ignored, 0)
    picked = x.gather(1, classes.unsqueeze(1)).squeeze(1).masked_fill(is_ignored, 0)
    return picked * (-1 if weight is None else -weight[classes]), x.new_zeros(())


WRITTEN_OUT: dict[Any, Callable[..., Any]] = {
    aten._softmax.default: _softmax,
    aten._log_softmax.default: _log_softmax,
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss2d_forward.default: _nll_loss,
}
