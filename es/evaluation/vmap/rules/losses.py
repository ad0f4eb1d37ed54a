"""Cross-entropy. vmap's own rule for it is a slow chain of Python calls, so members are folded into the batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from es.evaluation.vmap.chunk import Chunk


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
    """Torch passes every option on by name."""
    unusual = any(value is not None for value in rest.values()) or reduction not in ("none", "mean", "sum")
    if unusual or input.ndim < 2 or target.is_floating_point() or target.shape[:1] != input.shape[:1]:
        return NotImplemented
    logits, batched = chunk.physical(input)
    if not batched:
        return NotImplemented
    labels = chunk.physical(target)[0].expand(chunk.size, *target.shape)
    each = F.cross_entropy(
        logits.flatten(0, 1),
        labels.flatten(0, 1),
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).view(labels.shape)
    if reduction == "none":
        return chunk.hidden(each)
    total = each.flatten(1).sum(1)
    return chunk.hidden(total if reduction == "sum" else total / (labels != ignore_index).flatten(1).sum(1))


RULES: dict[Any, Callable[..., Any]] = {F.cross_entropy: cross_entropy}
