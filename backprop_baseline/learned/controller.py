"""A network that steers Adam, tensor by tensor. Its weights are our own.

As in Celo (Moudgil et al. 2025), the direction is normalised, and its size is learnt apart from it. But nothing is
learnt for single elements, since a pass of a network over them would cost several of Adam's steps. Instead it chooses
how much to take off a matrix's strongest singular direction, along which the loss is often far the most curved.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

LOSS_DECAYS = 0.8, 0.97
MEMORY = 32  # numbers for each tensor. The last two are the latest decision.
DECIDES_EVERY = 3  # steps, since a decision costs as much as a small model's step
EPSILON, TINY = 1e-12, 1e-30
BASE_RATE = 0.004
_LONGEST = 3000  # Meta-training has seen no run of more steps.
_SMOOTHING = 0.5
_FEWEST_TO_DAMP = 256  # elements


def is_damped(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and math.prod(shape) >= _FEWEST_TO_DAMP and 1 < shape[0] < math.prod(shape)


def shape_inputs(shapes: Sequence[Sequence[int]]) -> Tensor:
    """[tensors, 7]. The last is no input, but turns norms into root mean squares."""
    matrices = [place for place, shape in enumerate(shapes) if len(shape) > 1] or [0]
    rows = []
    for place, shape in enumerate(shapes):
        size, outputs = max(math.prod(shape), 1), max(shape[0], 1) if shape else 1
        sizes = [math.log(count) / 2 - 2 for count in (size / outputs, outputs)]
        places = [place == matrices[0], place >= matrices[-1], math.log(len(matrices)) - 1]
        rows.append([len(shape) > 1, *sizes, *places, size**-0.5])
    return torch.tensor(rows)


def clock_inputs(taken: float, steps: int) -> list[float]:
    """The last is no input, but the share of the run that is left."""
    progress, length = min(taken, steps - 1) / steps, math.log(min(steps, _LONGEST) / 200)
    return [1, 2 * progress - 1, length / 2, math.exp(-taken / 5), math.exp(-10 * progress), 1 - progress]


def betas(decays: Tensor, clock: Tensor) -> Tensor:
    """Adam's two, from a controller's `decays` and the run's length."""
    return (clock.new_tensor([2.0, 4.5]) + decays[0] + decays[1] * clock[2]).sigmoid()


class Controller(nn.Module):
    """Untrained, it is Adam with a linear decay, less half of each matrix's strongest direction."""

    def __init__(self) -> None:
        super().__init__()
        inputs = 6 + 5 + 2 + 3
        self.hidden = nn.Parameter(torch.randn(inputs, MEMORY - 2) / 3)
        self.out = nn.Parameter(torch.zeros(inputs + MEMORY - 2, 2))
        self.decays = nn.Parameter(torch.zeros(2, 2))

    def forward(self, shapes: Tensor, clock: Tensor, losses: Tensor, norms: Tensor, memory: Tensor) -> Tensor:
        """The new memory. It ends with the log of a factor on each tensor's rate, and the share to take off.

        Args:
            shapes, clock: as the functions above give them.
            losses: the recent, the older and the first.
            norms: [4, tensors], of Adam's direction, the weights, the momentum and the gradient.
            memory: [tensors, MEMORY].
        """
        trends = (4 * (losses[:2] - losses[1:]) / (losses[1:].abs() + TINY)).tanh()
        logs = (norms * shapes[:, 6] + TINY).log()
        sizes = torch.stack([logs[0] + 1.3, logs[1] / 2 + 1.3, logs[2] - logs[3] + 1.3], 1).clamp(-2, 2)
        inputs = torch.cat([shapes[:, :6], torch.cat([clock[:5], trends]).expand(len(shapes), -1), sizes], 1)
        hidden = memory[:, :-2].lerp((inputs @ self.hidden).tanh(), _SMOOTHING)
        decision = torch.cat([inputs, hidden / 2], 1) @ self.out
        return torch.cat([hidden, decision[:, :1].clamp(-8, 5), (2 * decision[:, 1:]).sigmoid()], 1)

    def updater(self, weights: list[Tensor], moments: list[Tensor], memory: Tensor, steps: int) -> Callable[..., None]:
        """A function `(steps taken, losses, sign)` that takes a step in place, given the state of an optimizer.

        The rows of a tensor's `moments` are Adam's direction, the momentum, the strongest direction's right singular
        vector in its first places, and the mean square. The losses are the latest, and the three that `forward` takes.
        """
        directions, momenta, squares = (
            [part[row].view(p.shape) for p, part in zip(weights, moments, strict=True)] for row in (0, 1, 3)
        )
        shapes, memory = shape_inputs([p.shape for p in weights]).to(memory.device), memory.view(len(weights), -1)
        matrices = {
            at: part[0].view(len(p), -1)
            for at, (p, part) in enumerate(zip(weights, moments, strict=True))
            if is_damped(p.shape)
        }
        damped = {at: (matrix, matrix.T, moments[at][2, : matrix.shape[1]]) for at, matrix in matrices.items()}
        decision = memory[:, -2:].T
        first, second = betas(self.decays, memory.new_tensor(clock_inputs(0, steps))).tolist()
        adam: dict[str, Any] = {
            "lr": 1.0,
            "weight_decay": 1.0,
            "beta1": first,
            "beta2": second,
            "eps": EPSILON,
            "amsgrad": False,
        }

        def update(taken: float, losses: list[float], sign: float) -> None:
            gradients = [
                torch.zeros_like(d) if p.grad is None else p.grad.contiguous()
                for p, d in zip(weights, directions, strict=True)
            ]
            given = memory.new_tensor([taken + 1, *losses[1:], *(clock := clock_inputs(taken, steps))])
            # With a rate and a decay of 1, AdamW leaves nothing in its parameters but its step.
            torch._fused_adamw_(
                directions, gradients, momenta, squares, [], [given[0]] * len(weights), maximize=sign < 0, **adam
            )
            if taken % DECIDES_EVERY == 0:
                norms = torch.stack(torch._foreach_norm([*directions, *weights, *momenta, *gradients])).view(4, -1)
                memory.copy_(self.forward(shapes, given[4:], given[1:4], norms, memory))
            factors, shares = decision.tolist()
            for at, (matrix, transposed, right) in damped.items():  # one step of the power method
                torch.mv(transposed, matrix.mv(right.add_(EPSILON**0.5)), out=right)
                matrix.addr_(matrix.mv(right.div_(right.norm().add_(TINY))), right, alpha=-min(max(shares[at], 0), 1))
            for p, direction, factor in zip(weights, directions, factors, strict=True):
                if p.grad is not None:
                    p.add_(direction, alpha=BASE_RATE * clock[-1] * math.exp(factor))

        return update
