"""Evening out the directions of a layer's input, in memory that is linear in its width."""

from __future__ import annotations

import torch
from torch import Tensor

_RANK = 64  # directions that are damped. Later ones are rarely far above the mean, so damping would leave them alone.
_ROWS = 128  # of input, in one refresh
_MEMORY = 8  # refreshes that the estimate spans
_INTERVAL = 32  # generations between refreshes, once the first few are past


def is_due(generation: int) -> bool:
    return generation % _INTERVAL == 0 or generation.bit_count() == 1


def refreshed(state: dict[str, Tensor] | None, rows: Tensor) -> dict[str, Tensor]:
    """Fold `rows` [n, width] into a running second moment, by incremental PCA.

    `sketch` [rank, width] has orthogonal rows, and `sketch^T sketch` is the moment's leading part. `mean` is its mean
    eigenvalue.
    """
    rows = rows[torch.linspace(0, len(rows) - 1, min(len(rows), _ROWS), device=rows.device).long()].nan_to_num(0, 0, 0)
    state = state or {"sketch": rows[:0], "mean": rows.new_zeros(()), "count": rows.new_zeros(())}
    count = (state["count"] + 1).clamp(max=_MEMORY)
    stacked = torch.cat([state["sketch"] * (1 - 1 / count).sqrt(), rows / (count * len(rows)).sqrt()])
    _, vectors = torch.linalg.eigh((stacked @ stacked.T).double().nan_to_num(0, 0, 0))
    sketch = vectors[:, -min(_RANK, rows.shape[1]) :].T.to(rows.dtype) @ stacked
    return {"sketch": sketch, "mean": state["mean"].lerp(rows.square().mean(), 1 / count), "count": count}


def whitened(gradient: Tensor, state: dict[str, Tensor], damping: float) -> Tensor:
    """`gradient` [outputs, ...] times `d (moment + d I)^-1`, where d is `damping` mean eigenvalues."""
    sketch, matrix = state["sketch"], gradient.reshape(len(gradient), -1)
    eigenvalues = sketch.square().sum(1) + damping * state["mean"] + torch.finfo(sketch.dtype).tiny
    return matrix.addmm_((matrix @ sketch.T).div_(eigenvalues), sketch, alpha=-1).view(gradient.shape)
