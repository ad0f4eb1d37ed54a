"""The multilayer perceptron and the convolutional network."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import nn


def mlp(inputs: int, outputs: int, *, width: int, depth: int) -> nn.Sequential:
    """`depth` hidden layers. With none it is a linear model."""
    layers: list[nn.Module] = [nn.Flatten()]
    for _ in range(depth):
        layers += [nn.Linear(inputs, width), nn.ReLU()]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


def nearest(grid: Sequence[int], among: Sequence[int]) -> list[int]:
    """For each cell of a `grid` of [rows, columns], the nearest cell of another over the same image, row by row."""
    rows, columns = (
        [(2 * place + 1) * other // (2 * own) for place in range(own)] for own, other in zip(grid, among, strict=True)
    )
    return [row * among[1] + column for row in rows for column in columns]


class _Spread(nn.Flatten):
    """The features of a smaller image are first repeated, to fill the grid of `size`."""

    def __init__(self, size: list[int]) -> None:
        super().__init__()
        self._size = tuple(size)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.shape[2:] == self._size:
            return super().forward(input)
        places = nearest(self._size, input.shape[2:])
        return input.flatten(2).index_select(2, torch.tensor(places, device=input.device)).flatten(1)


def cnn(shape: tuple[int, ...], outputs: int, *, width: int, depth: int) -> nn.Sequential:
    """`depth` pooled 3 x 3 convolutions, of `width` channels and then twice as many each, and a linear layer."""
    channels, *size = shape
    layers: list[nn.Module] = []
    for level in range(depth):
        following = width << min(level, 8)
        # Pooling before the ReLU gives the same function with a quarter of the ReLUs.
        layers += [nn.Conv2d(channels, following, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
        channels, size = following, [math.ceil(side / 2) for side in size]
    model = nn.Sequential(*layers, _Spread(size), nn.Linear(channels * math.prod(size), outputs))
    for parameter in model.parameters():
        if parameter.ndim == 4:  # On a CPU, pooling is over ten times as fast in this layout.
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    return model
