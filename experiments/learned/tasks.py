"""The small tasks that the optimizer is meta-trained on, and one inner run."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from es.data import datasets


class Problem(NamedTuple):
    model: nn.Module
    loss: Callable[[nn.Module, Any], torch.Tensor]
    batch: Callable[[int], Any]  # of the step
    steps: int
    final: Any  # the large batch that the final loss is measured on


def final_loss(problem: Problem, step: Callable[[int, torch.Tensor], object]) -> float:
    """Train, calling `step(number, loss)` after each backward pass. NaN if the run diverges."""
    with torch.enable_grad():
        for number in range(problem.steps):
            problem.model.zero_grad()
            loss = problem.loss(problem.model, problem.batch(number)).mean()
            if not math.isfinite(loss.item()):
                return math.nan
            loss.backward()
            step(number, loss.detach())
    with torch.no_grad():
        return problem.loss(problem.model, problem.final).mean().item()


def network(inputs: int, width: int, depth: int, outputs: int, activation: type = nn.ReLU, norm: bool = False) -> Any:
    layers: list[nn.Module] = []
    for _ in range(depth):
        layers += [nn.Linear(inputs, width), *[nn.LayerNorm(width)] * norm, activation()]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


def on_arrays(model: nn.Module, x: torch.Tensor, y: torch.Tensor, size: int, steps: int) -> Problem:
    criterion, rows = F.mse_loss if y.is_floating_point() else F.cross_entropy, torch.randint(len(x), (steps, size))
    return Problem(model, lambda m, b: criterion(m(b[0]), b[1]), lambda i: (x[rows[i]], y[rows[i]]), steps, (x, y))


@cache
def _digits() -> tuple[torch.Tensor, torch.Tensor]:
    arrays = datasets.read_digits()
    x = torch.tensor(arrays.x, dtype=torch.float32).flatten(1)
    return (x - x.mean(0)) / x.std(), torch.tensor(arrays.y)


@torch.no_grad()
def draw(seed: int) -> Problem:
    """Widths from 12 to 96 and 20 to 150 steps, on digits or on what a random network or Markov chain makes."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    width, steps, size = (round(low * (high / low) ** choose.random()) for low, high in ((12, 96), (20, 150), (8, 64)))
    kind = choose.choice(("noisy digits", "autoencoder", "convolution", "regression", "classes", "chain"))
    style = choose.choice((nn.ReLU, nn.ReLU, nn.Tanh, nn.GELU)), choose.random() < 0.25
    (x, y), outputs, front = _digits(), 10, []
    if kind in ("noisy digits", "convolution"):
        x = x + torch.randn_like(x) * 1.5 * choose.random()
    elif kind == "autoencoder":
        y, outputs = x, 64
    elif kind == "chain":
        x, outputs, front = torch.randint(32, (2000, 2)), 32, [nn.Embedding(32, 8), nn.Flatten()]
        y = (2 * torch.randn(32, 32)[x[:, 0]] + torch.randn(32, 32)[x[:, 1]]).softmax(1).multinomial(1)[:, 0]
    else:
        inputs = choose.choice((8, 32, 128))
        x = torch.randn(2000, 12) @ torch.randn(12, inputs) / 3 + 0.3 * torch.randn(2000, inputs)
        y = network(inputs, 32, 1, 10)(3 * x)
        y = (y - y.mean(0)) / y.std(0) + 0.5 * choose.random() * torch.randn_like(y)
        y = y.argmax(1) if kind == "classes" else y
    inputs = 16 if kind == "chain" else x.shape[1]
    if kind == "convolution":
        front, inputs = [nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3, stride=2), nn.ReLU(), nn.Flatten()], 72
    model = nn.Sequential(*front, network(inputs, width, choose.choice((1, 2)), outputs, *style))
    return on_arrays(model, x, y, size, steps)
