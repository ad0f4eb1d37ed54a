"""Activation functions that have a parameter. vmap's own rule for PReLU warns of an output that it resizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from es.evaluation.arithmetic import is_autocasting
from es.evaluation.vmap.chunk import Chunk


def prelu(chunk: Chunk, input: Tensor, weight: Tensor) -> Any:
    if weight.ndim != 1 or (len(weight) > 1 and input.ndim < 2) or is_autocasting():
        return NotImplemented
    x, slopes = chunk.substitute((input, weight))
    slopes = slopes.view(-1, *[1] * (input.ndim - 2)) if len(weight) > 1 else slopes[0]
    return torch.where(x > 0, x, slopes * x)


RULES: dict[Any, Callable[..., Any]] = {torch.prelu: prelu}
