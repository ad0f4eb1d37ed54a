"""`flatten_parameters` of a recurrent layer, which many models call in every forward pass.

On a GPU it reads the weights' addresses and moves them to a new block of memory, for cuDNN. Members have no addresses,
and the batched path does not use cuDNN's recurrent kernels, so the call is skipped there.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn


def recurrent_layers(module: nn.Module | None) -> list[nn.RNNBase]:
    parts = [] if module is None else module.modules()
    return [part for part in parts if isinstance(part, nn.RNNBase) and "flatten_parameters" not in vars(part)]


@contextmanager
def without_flattening(layers: Sequence[nn.RNNBase]) -> Iterator[None]:
    for layer in layers:
        vars(layer)["flatten_parameters"] = _skip
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("flatten_parameters", None)


def _skip() -> None:
    pass
