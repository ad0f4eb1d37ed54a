"""A small learned optimizer in the shape of VeLO (Metz et al. 2022). Its weights are our own, not VeLO's.

A recurrent network reads each tensor's statistics, the loss and the progress. It sets the tensor's step size, and mixes
a bank of tiny MLPs into the one that then updates each of its elements. Unlike in VeLO, that MLP's output is added to
Adam's direction, so an untrained network is Adam at its default rate.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from es.core import tensor_files
from es.core.errors import InputError, check_integer, check_same

SHIPPED = Path(__file__).with_name("learned.safetensors")
_DECAYS, _SQUARE_DECAY, _LOSS_DECAYS = (0.5, 0.9, 0.99), 0.999, (0.8, 0.97)
_FEATURES, _HIDDEN, _BANK, _MEMORY = 6, 4, 4, 16
_MILESTONES = (0.03, 0.1, 0.3, 0.6, 0.9)  # of the run; each gives an input that switches on there
_BASE_RATE, _TINY = 1e-3, 1e-16


class Network(nn.Module):
    """The optimizer's own weights. A file of them is this module's `state_dict`."""

    def __init__(self) -> None:
        super().__init__()
        self.memory = nn.LSTMCell(len(_MILESTONES) + 5 + 2 + _FEATURES, _MEMORY)
        self.mix, self.rate = nn.Linear(_MEMORY, _BANK), nn.Linear(_MEMORY, 1)
        self.first = nn.Parameter(torch.randn(_BANK, _HIDDEN, _FEATURES + 1) / 2)  # with the bias last
        self.second = nn.Parameter(torch.zeros(_BANK, 2, _HIDDEN))
        for parameter in self.rate.parameters():
            nn.init.zeros_(parameter)


def load_network(path: str | os.PathLike[str]) -> Network:
    with torch.device("meta"):
        network = Network()
    tensors = tensor_files.load(Path(path))
    shapes = [{name: list(t.shape) for name, t in named.items()} for named in (tensors, network.state_dict())]
    check_same(f"{path} does not hold weights of the learned optimizer", *shapes)
    network.load_state_dict({name: tensor.float() for name, tensor in tensors.items()}, assign=True)
    return network


class LearnedOptimizer(torch.optim.Optimizer):
    """An optimizer that is a small meta-trained network. It has no learning rate or schedule.

    Give each step its loss, as `step(loss=loss)` or through a closure.

    Args:
        params: the parameters to train, or groups of them. They must be whole float32 tensors on one device.
        steps: how many steps the whole run will have.
        weights: the optimizer's own weights, as a safetensors file or a `Network`. By default the shipped ones.
        maximize: raise the loss instead of lowering it.
    """

    def __init__(
        self,
        params: Any,
        steps: int,
        *,
        weights: str | os.PathLike[str] | Network | None = None,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {})
        self._steps, self._sign = check_integer("steps", steps, 1), -1.0 if maximize else 1.0
        self._all: list[Tensor] = [p for group in self.param_groups for p in group["params"]]
        if any(hasattr(p, "placements") or p.dtype != torch.float32 for p in self._all):
            raise InputError("the learned optimizer needs whole float32 tensors: use it alone or with ddp")
        device = self._all[0].device
        self._network = weights if isinstance(weights, Network) else load_network(weights or SHIPPED).to(device)
        self._rates = 1 - torch.tensor(_DECAYS, device=device).unsqueeze(1)
        shapes = [(p.ndim > 1, math.log(max(p.numel() // len(p) if p.ndim else 1, 1)) / 3 - 1) for p in self._all]
        self._shapes = torch.tensor(shapes, dtype=torch.float32, device=device)
        for p in self._all:
            self.state[p] = {"moments": p.new_zeros(len(_DECAYS) + 1, p.numel())}
        # What belongs to the run is kept with the first tensor: the steps, and the first, recent and older loss.
        self.state[self._all[0]] |= {
            "run": self._shapes.new_zeros(4),
            "memory": self._shapes.new_zeros(2, len(self._all), _MEMORY),
        }

    def step(self, closure: Callable[[], Any] | None = None, *, loss: Any = None) -> Any:
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if loss is None:
            raise InputError("the learned optimizer needs each step's loss: call step(loss=loss), or give a closure")
        with torch.no_grad():
            count, context = self._advance(self._sign * float(loss))
            corrections = self._rates.new_tensor([1 / (1 - decay**count) for decay in _DECAYS]).unsqueeze(1)
            features, statistics = zip(*(self._features(p, count, corrections) for p in self._all), strict=True)
            scales = torch.stack(statistics).add_(_TINY).log_().div_(8).clamp_(-3, 3)
            network, memory = self._network, self.state[self._all[0]]["memory"]
            inputs = torch.cat([scales.new_tensor(context).expand(len(scales), -1), self._shapes, scales], 1)
            memory.copy_(torch.stack(network.memory(inputs, tuple(memory))))
            mix, rates = (
                network.mix(memory[0]).softmax(1),
                network.rate(memory[0])[:, 0].mul_(3).exp_().mul_(_BASE_RATE),
            )
            firsts, seconds = (torch.tensordot(mix, bank, 1) for bank in (network.first, network.second))
            for p, x, first, second, rate in zip(self._all, features, firsts, seconds, rates, strict=True):
                if p.grad is not None:
                    direction, size = second @ torch.addmm(first[:, -1:], first[:, :-1], x).relu_()
                    p.addcmul_(direction.add_(x[1]).mul_(size.tanh_().exp_()).view(p.shape), rate, value=-1)
        return loss

    def _advance(self, loss: float) -> tuple[float, list[float]]:
        """The number of this step, and the inputs that all tensors share."""
        run = self.state[self._all[0]]["run"]
        count, first, *averages = run.tolist() if run[0] else (0, loss, loss, loss)
        recent, older = (loss + decay * (old - loss) for old, decay in zip(averages, _LOSS_DECAYS, strict=True))
        run.copy_(torch.tensor([count + 1, first, recent, older]))
        progress = min(count / self._steps, 1.0)
        trends = [
            math.tanh((new - old) / (abs(old) + _TINY))
            for new, old in ((loss, recent), (recent, older), (older, first))
        ]
        clock = [math.tanh(10 * (progress - milestone)) for milestone in _MILESTONES]
        return count + 1, [*clock, 2 * progress - 1, math.tanh(math.log(self._steps / 100) / 2), *trends]

    def _features(self, p: Tensor, count: float, corrections: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs [features, elements] that do not depend on the gradient's scale, and the mean square behind each."""
        moments, weight = self.state[p]["moments"], p.reshape(-1)
        gradient = torch.zeros_like(weight) if p.grad is None else p.grad.reshape(-1) * self._sign
        moments[:-1].lerp_(gradient, self._rates)
        moments[-1].lerp_(gradient.square(), 1 - _SQUARE_DECAY)
        x = weight.new_empty(_FEATURES, len(weight))
        deviation = torch.div(moments[-1], 1 - _SQUARE_DECAY**count, out=x[5]).add_(_TINY).sqrt_()
        torch.mul(moments[:-1], corrections, out=x[:3])
        x[3], x[4] = gradient, weight
        x[:4].div_(deviation)
        squares = torch.linalg.vector_norm(x, dim=1).square_().div_(len(weight))
        x[4:].mul_((squares[4:, None] + _TINY).rsqrt_()).clamp_(-4, 4)
        return x, squares
