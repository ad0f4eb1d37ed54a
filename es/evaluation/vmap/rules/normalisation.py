"""Norms in training mode: members use the batch's statistics and leave the running ones to the mean weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from es.evaluation.vmap.chunk import Chunk


def without_running_statistics(
    function: Callable[..., Tensor],
    switch: str,
    chunk: Chunk,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    **options: Any,
) -> Any:
    """Torch passes the options of these functions on by name. `switch` is the one that selects batch statistics."""
    if not options.get(switch):
        return NotImplemented
    chunk.outdate(running_mean, running_var)
    return function(chunk.substitute(input), None, None, **chunk.substitute(options))


RULES: dict[Any, Callable[..., Any]] = {
    F.batch_norm: partial(without_running_statistics, F.batch_norm, "training"),
    F.instance_norm: partial(without_running_statistics, F.instance_norm, "use_input_stats"),
}
