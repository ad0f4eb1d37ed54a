"""Activation checkpointing that leaves no trace: a block's second run starts as its first did, and is forgotten."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from backprop_baseline import modules as anatomy
from backprop_baseline.snapshot import Generators, Snapshot


def recompute_blocks(model: nn.Module, device: torch.device) -> None:
    for block in anatomy.blocks(model) or [model]:
        block.forward = partial(_recomputed, list(block.modules()), block.forward, device)


class _Again(ExitStack):
    """Around each later run of a block. A pipeline's split backward pass makes more than one."""

    def __init__(self, parts: list[nn.Module], device: torch.device) -> None:
        super().__init__()
        self._snapshot = Snapshot(parts)
        self._generators = Generators(device)

    def __enter__(self) -> _Again:
        self.enter_context(self._snapshot.revisited())
        self.enter_context(self._generators.revisited())
        return self


def _recomputed(
    parts: list[nn.Module], forward: Callable[..., Any], device: torch.device, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    contexts = (nullcontext(), _Again(parts, device))
    return checkpoint(
        partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False, context_fn=lambda: contexts
    )
