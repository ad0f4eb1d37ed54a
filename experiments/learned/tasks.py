"""The families of tasks that the optimizer is meta-trained on. A family has fixed shapes, so it is compiled once.

Their data are distorted digits, patches of two photographs, Python's own help text, and random teacher networks.
"""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from es.data import datasets

Data = tuple[Tensor, Tensor]


class Family(NamedTuple):
    model: Callable[[], nn.Module]
    data: Callable[[], Data]  # It draws from the global generators.
    batch: int
    steps: tuple[int, int]


def criterion(outputs: Tensor, targets: Tensor) -> Tensor:
    if targets.is_floating_point():
        return (outputs - targets).square().mean()
    return -outputs.log_softmax(-1).gather(-1, targets[..., None]).mean()


def network(inputs: int, width: int, depth: int, outputs: int, activation: type = nn.ReLU, norm: bool = False) -> Any:
    layers: list[nn.Module] = []
    for _ in range(depth):
        layers += [nn.Linear(inputs, width), *[nn.LayerNorm(width)] * norm, activation()]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


def convolutional() -> nn.Module:
    blocks = [layer for pair in ((1, 8), (8, 16)) for layer in (nn.Conv2d(*pair, 3, 2, 1), nn.ReLU())]
    return nn.Sequential(nn.Unflatten(1, (1, 16, 16)), *blocks, nn.Flatten(), nn.Linear(256, 10))


class Transformer(nn.Module):
    def __init__(self, width: int = 32, length: int = 16) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(64, width), nn.Embedding(length, width)
        self.first, self.mixed, self.back = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), network(width, 2 * width, 1, width, nn.GELU))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 64))

    def forward(self, text: Tensor) -> Tensor:
        x = self.tokens(text) + self.places.weight
        query, key, value = self.mixed(self.first(x)).chunk(3, -1)
        scores = query @ key.mT / x.shape[-1] ** 0.5 + torch.full([text.shape[1]] * 2, -1e9).triu(1)
        x = x + self.back(scores.softmax(-1) @ value)
        return self.head(x + self.mlp(x))


def _scaled(x: Tensor) -> Tensor:
    """In one of the ways that people do."""
    way = random.choice(("as it is", "as a whole", "as a whole", "by column"))
    if way == "by column":
        return (x - x.mean(0)) / (x.std(0) + 0.1 * x.std())
    return x if way == "as it is" else (x - x.mean()) / x.std()


@cache
def _distorted(side: int, count: int = 20_000) -> Data:
    arrays, generator = datasets.read_digits(), torch.Generator().manual_seed(side)
    picked = torch.randint(len(arrays.y), [count], generator=generator)
    pictures = torch.tensor(arrays.x, dtype=torch.float32).view(-1, 1, 8, 8)[picked]
    warps = 1.15 * torch.eye(2, 3) + 0.12 * torch.randn(count, 2, 3, generator=generator)
    x = F.grid_sample(pictures, F.affine_grid(warps, [count, 1, side, side], False), align_corners=False).flatten(1)
    return x / x.max() * (0.3 + 0.7 * torch.rand(count, 1, generator=generator)), torch.tensor(arrays.y)[picked]


def digits(side: int) -> Data:
    count = random.choice((3000, 20_000, 20_000))
    x, y = (part[:count] for part in _distorted(side))
    y = y.where(torch.rand(len(y)) > 0.1 * random.random(), torch.randint_like(y, 10))
    return _scaled(x + 0.2 * random.random() * torch.randn(997, x.shape[1])[torch.arange(len(x)) % 997]), y


@cache
def _photographs() -> Tensor:
    from sklearn.datasets import load_sample_images

    return torch.stack([torch.tensor(picture).float().mean(2) / 255 for picture in load_sample_images().images])


def patches(side: int) -> Data:
    every = _photographs().unfold(1, side, 5).unfold(2, side, 5).reshape(-1, side * side)
    return (x := _scaled(every[torch.randint(len(every), [8000])])), x


def taught(inputs: int, outputs: int, has_classes: bool) -> Data:
    count, causes = random.choice((200, 500, 2000, 10_000)), random.choice((4, 12, inputs))
    x = torch.randn(count, causes) @ torch.randn(causes, inputs) / causes**0.5 + 0.3 * torch.randn(count, inputs)
    y = network(inputs, 32, random.choice((1, 2)), outputs)(random.choice((1, 3, 10)) * x)
    y = (y - y.mean(0)) / y.std(0) + (0.1 + 0.8 * random.random()) * torch.randn_like(y)
    return _scaled(x + random.choice((0, 0, 1))), y.argmax(1) if has_classes else y


@cache
def _help_text() -> Tensor:
    from pydoc_data.topics import topics

    return torch.tensor([*" ".join(" ".join(topics.values()).upper().split()).encode()]).sub(32).clamp(0, 63)


def text(length: int, only_the_last: bool) -> Data:
    windows = _help_text().unfold(0, length + 1, 1)
    windows = windows[torch.randint(len(windows), [20_000])]
    return windows[:, :-1], windows[:, -1] if only_the_last else windows[:, 1:]


def _next_letter() -> nn.Module:
    return nn.Sequential(nn.Embedding(64, 12), nn.Flatten(), network(48, 64, 1, 64, nn.Tanh))


FAMILIES = {
    "tiny": Family(partial(network, 16, 10, 2, 4), partial(taught, 16, 4, True), 16, (10, 300)),
    "regression": Family(partial(network, 8, 80, 3, 1), partial(taught, 8, 1, False), 24, (30, 500)),
    "normed": Family(partial(network, 64, 40, 2, 10, nn.Tanh, True), partial(digits, 8), 16, (10, 800)),
    "long": Family(partial(network, 144, 32, 2, 10), partial(digits, 12), 48, (600, 3000)),
    "linear": Family(partial(network, 576, 0, 0, 10), partial(digits, 24), 48, (30, 1500)),
    "wide": Family(partial(network, 576, 48, 2, 10), partial(digits, 24), 48, (50, 800)),
    "widest": Family(partial(network, 900, 160, 1, 10), partial(digits, 30), 32, (20, 200)),
    "autoencoder": Family(partial(network, 196, 24, 1, 196), partial(patches, 14), 24, (30, 600)),
    "convolution": Family(convolutional, partial(digits, 16), 16, (50, 400)),
    "transformer": Family(Transformer, partial(text, 16, False), 8, (50, 500)),
    "next letter": Family(_next_letter, partial(text, 4, True), 48, (30, 800)),
}
