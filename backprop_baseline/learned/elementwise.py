"""A network in the shape of VeLO (Metz et al. 2022), which the weight files of format 1 hold.

An LSTM reads each tensor's statistics, the loss and the progress. It sets the tensor's step size, and mixes a bank of
tiny MLPs into the one that then adds to Adam's direction, for each element.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

_DECAYS, _SQUARE_DECAY = (0.5, 0.9, 0.99), 0.999
_FEATURES, _HIDDEN, _BANK, _MEMORY = 6, 4, 4, 16
_MILESTONES = (0.03, 0.1, 0.3, 0.6, 0.9)  # of the run; each gives an input that switches on there
_BASE_RATE, _TINY = 1e-3, 1e-16


class Elementwise(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory = nn.LSTMCell(len(_MILESTONES) + 5 + 2 + _FEATURES, _MEMORY)
        self.mix, self.rate = nn.Linear(_MEMORY, _BANK), nn.Linear(_MEMORY, 1)
        self.first = nn.Parameter(torch.empty(_BANK, _HIDDEN, _FEATURES + 1))  # with the bias last
        self.second = nn.Parameter(torch.empty(_BANK, 2, _HIDDEN))

    def updater(self, weights: list[Tensor], moments: list[Tensor], memory: Tensor, steps: int) -> Callable[..., None]:
        """As the `Controller`'s."""
        return partial(self._update, weights, moments, memory, steps)

    def _update(
        self,
        weights: list[Tensor],
        moments: list[Tensor],
        memory: Tensor,
        steps: int,
        taken: float,
        losses: list[float],
        sign: float,
    ) -> None:
        progress = min(taken / steps, 1.0)
        context = [math.tanh(10 * (progress - milestone)) for milestone in _MILESTONES]
        context += [2 * progress - 1, math.tanh(math.log(steps / 100) / 2)]
        context += [math.tanh((new - old) / (abs(old) + _TINY)) for new, old in itertools.pairwise(losses)]
        shapes = [[p.ndim > 1, math.log(max(p.numel() // len(p) if p.ndim else 1, 1)) / 3 - 1] for p in weights]
        features, squares = zip(*map(partial(_features, taken + 1, sign), weights, moments), strict=True)
        scales = torch.stack(squares).add_(_TINY).log_().div_(8).clamp_(-3, 3)
        inputs = torch.cat([scales.new_tensor([context + shape for shape in shapes]), scales], 1)
        memory.copy_(torch.stack(self.memory(inputs, tuple(memory))))
        mix, rates = self.mix(memory[0]).softmax(1), self.rate(memory[0])[:, 0].mul_(3).exp_().mul_(_BASE_RATE)
        firsts, seconds = (torch.tensordot(mix, bank, 1) for bank in (self.first, self.second))
        for p, x, first, second, rate in zip(weights, features, firsts, seconds, rates, strict=True):
            if p.grad is not None:
                direction, size = second @ torch.addmm(first[:, -1:], first[:, :-1], x).relu_()
                p.addcmul_(direction.add_(x[1]).mul_(size.tanh_().exp_()).view(p.shape), rate, value=-1)


def _features(count: float, sign: float, p: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
    """Inputs [features, elements] that do not depend on the gradient's scale, and the mean square behind each."""
    weight = p.reshape(-1)
    gradient = torch.zeros_like(weight) if p.grad is None else p.grad.reshape(-1) * sign
    x = weight.new_empty(_FEATURES, len(weight))
    for row, decay in enumerate(_DECAYS):
        torch.div(moments[row].lerp_(gradient, 1 - decay), 1 - decay**count, out=x[row])
    moments[-1].lerp_(gradient.square(), 1 - _SQUARE_DECAY)
    deviation = torch.div(moments[-1], 1 - _SQUARE_DECAY**count, out=x[5]).add_(_TINY).sqrt_()
    x[3], x[4] = gradient, weight
    x[:4].div_(deviation)
    squares = torch.linalg.vector_norm(x, dim=1).square_().div_(len(weight))
    x[4:].mul_((squares[4:, None] + _TINY).rsqrt_()).clamp_(-4, 4)
    return x, squares
