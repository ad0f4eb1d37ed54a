"""Mixed precision."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch


def autocast(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    if precision == "float32":
        return nullcontext()
    if device.type == "cuda":
        _widen_cross_entropy()
    return torch.autocast(device.type, torch.bfloat16)


@cache
def _widen_cross_entropy() -> None:
    """CUDA's autocast rounds the log-probabilities to the logits' type. The host's computes them in float32."""
    torch.library.register_autocast("aten::cross_entropy_loss", "cuda", torch.float32)
