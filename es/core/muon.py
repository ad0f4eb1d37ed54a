"""What both trainers' Muon has in common (Jordan et al. 2024), with the step size of Liu et al. 2025.

A hidden layer's matrix steps along its momentum, with all singular values made about equal. The step is as large as a
typical one of Adam's, which the other parameters take. So one learning rate serves for all.
"""

from __future__ import annotations

import math
from enum import Enum

import torch
from torch import Tensor, nn

MOMENTUM = 0.8
EMBEDDING_RATE = 3.0  # times the learning rate, as a step moves few of an embedding's rows
_ADAM_STEP = 0.2  # the root mean square of a step, at a rate of 1
_ITERATIONS = 5
_A, _B, _C = 3.4445, -4.7750, 2.0315  # Each iteration takes a singular value s to a s + b s^3 + c s^5.
_GRID = 2.0**24  # With entries on this grid, every partial sum of the products here is exact in float64.
_COARSE_GRID = 2.0**10  # likewise for the sum of up to 2^33 squares


class Role(Enum):
    MATRIX = "matrix"
    EMBEDDING = "embedding"
    OTHER = "other"  # vectors, and the output layer


class WithRoles(nn.ModuleList):
    """A stand-in for a module, which has the roles of that module's parameters on record."""

    def __init__(self, modules: list[nn.Module], roles: list[str]) -> None:
        super().__init__(modules)
        self.roles = list(map(Role, roles))


def roles_of(module: nn.Module | None, tensors: list[Tensor]) -> list[Role]:
    """The output layer is taken to be the module's last `nn.Linear`."""
    if isinstance(module, WithRoles):
        return module.roles
    parts = [] if module is None else list(module.modules())
    heads = [part for part in parts if isinstance(part, nn.Linear)][-1:]
    known = {id(own): Role.OTHER for head in heads for own in head.parameters()}
    for part in parts:
        if isinstance(part, nn.Embedding | nn.EmbeddingBag):
            known |= {id(own): Role.EMBEDDING for own in part.parameters()}

    def by_shape(tensor: Tensor) -> Role:
        return Role.MATRIX if tensor.ndim > 1 and 1 < len(tensor) < tensor.numel() else Role.OTHER

    return [known.get(id(tensor)) or by_shape(tensor) for tensor in tensors]


def matrix_steps(momenta: Tensor, lr: float, exact: bool = False) -> Tensor:
    """What to subtract from some like matrices [count, outputs, ...]. An `exact` step has the same bits anywhere."""
    matrices = momenta.flatten(2)
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    scaled = wide / wide.abs().amax((1, 2), keepdim=True).clamp_(min=torch.finfo(wide.dtype).tiny)
    evened = _exactly_evened(scaled) if exact else _evened(scaled)
    steps = (evened.mT if is_tall else evened) * (lr * _ADAM_STEP * math.sqrt(wide.shape[2]))
    return steps.reshape(momenta.shape).to(momenta.dtype)


def _evened(x: Tensor) -> Tensor:
    """Newton-Schulz iterations bring the singular values near 1. A matrix's largest entry must be 1, or 0."""
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_(min=1)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


def _exactly_evened(x: Tensor) -> Tensor:
    """The same on a grid, so that the order of a sum's terms cannot matter."""
    x = x.double()
    squares = _snapped(x, _COARSE_GRID).square_().sum((1, 2), keepdim=True)
    x = _snapped(x / squares.sqrt_().float().clamp_(min=1))
    for _ in range(_ITERATIONS):
        gram = _snapped(x @ x.mT)
        mixer = _snapped(gram * _B + (gram @ gram) * _C)
        x = _snapped(x * _A + mixer @ x)
    return x


def _snapped(values: Tensor, grid: float = _GRID) -> Tensor:
    return (values * grid).round_().mul_(1 / grid)
