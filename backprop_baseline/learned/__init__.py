"""The learned optimizer: a small meta-trained network that takes the place of a learning rate and its schedule."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from backprop_baseline.learned.controller import LOSS_DECAYS, MEMORY, Controller
from backprop_baseline.learned.elementwise import Elementwise
from es.core import tensor_files
from es.core.errors import InputError, check_integer, check_same

SHIPPED = Path(__file__).with_name("shipped.safetensors")


def load_network(path: str | os.PathLike[str]) -> Controller | Elementwise:
    """A file of weights is a network's `state_dict`, whose names say which kind it is."""
    tensors = tensor_files.load(Path(path))
    with torch.device("meta"):
        network = Elementwise() if "mix.weight" in tensors else Controller()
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
        weights: the optimizer's own weights, as a safetensors file. By default the shipped ones.
        maximize: raise the loss instead of lowering it.
    """

    def __init__(
        self,
        params: Any,
        steps: int,
        *,
        weights: str | os.PathLike[str] | Controller | None = None,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {})
        self._steps, self._sign = check_integer("steps", steps, 1), -1.0 if maximize else 1.0
        self._all: list[Tensor] = [p for group in self.param_groups for p in group["params"]]
        if any(hasattr(p, "placements") or p.dtype != torch.float32 for p in self._all):
            raise InputError("the learned optimizer needs whole float32 tensors: use it alone or with ddp")
        first = self._all[0]
        self._network = (
            weights if isinstance(weights, Controller) else load_network(weights or SHIPPED).to(first.device)
        )
        for p in self._all:
            self.state[p] = {"moments": p.new_zeros(4, p.numel())}
        # What belongs to the run is kept with the first tensor: the steps, and the first, recent and older loss.
        # A controller counts the steps downwards.
        self.state[first] |= {"run": first.new_zeros(4), "memory": first.new_zeros(2, len(self._all), MEMORY // 2)}
        self._bind()

    def _bind(self) -> None:
        moments = [self.state[p]["moments"] for p in self._all]
        self._update = self._network.updater(self._all, moments, self.state[self._all[0]]["memory"], self._steps)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._bind()

    def step(self, closure: Callable[[], Any] | None = None, *, loss: Any = None) -> Any:
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if loss is None:
            raise InputError("the learned optimizer needs each step's loss: call step(loss=loss), or give a closure")
        with torch.no_grad():
            run, now = self.state[self._all[0]]["run"], self._sign * float(loss)
            count, *averages = run.tolist()
            taken, mark = abs(count), -1 if isinstance(self._network, Controller) else 1
            if count * mark < 0:  # The state is the other kind of network's. Only Adam's moments mean the same in both.
                self.state[self._all[0]]["memory"].zero_()
                for p in self._all:
                    self.state[p]["moments"][::2].zero_()
            first, *averages = averages if taken else [now] * 3
            recent, older = (now + decay * (old - now) for old, decay in zip(averages, LOSS_DECAYS, strict=True))
            run.copy_(torch.tensor([mark * (taken + 1), first, recent, older]))
            self._update(taken, [now, recent, older, first], self._sign)
        return loss
