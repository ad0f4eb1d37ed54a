"""What the strategies that estimate a gradient share: a fixed sigma, and an optimizer."""

from __future__ import annotations

from typing import Any, ClassVar

import torch

from es.errors import InputError, check_choice, check_number
from es.space.parameters import Space
from es.strategies.base import P, Strategy
from es.strategies.parts.muon import Muon
from es.strategies.parts.optimizers import SGD, Adam, Optimizer, OptimizerFactory, TorchOptimizer


class SteppingStrategy(Strategy[P]):
    _STATE: ClassVar[tuple[str, ...]] = ("sigma", "optimizer")

    def _begin_stepping(
        self,
        sigma: float,
        optimizer: str | OptimizerFactory,
        lr: float | None,
        default_lr: float,
        weight_decay: float,
        masters: bool = True,
    ) -> None:
        self.sigma = sigma
        self._weight_decay = check_number("weight_decay", weight_decay, zero=True)
        self._optimizer = self._make_optimizer(optimizer, masters)
        if lr is not None:
            self.lr = lr
        elif not callable(optimizer):  # A factory's optimizer keeps its own.
            self.lr = default_lr

    def _make_optimizer(self, choice: str | OptimizerFactory, masters: bool) -> Optimizer:
        if isinstance(choice, torch.optim.Optimizer):
            raise InputError("optimizer takes a factory, not an instance: lambda params: torch.optim.Adam(params)")
        if not masters:
            _check_roundable(choice, self.space)
        if callable(choice):
            return TorchOptimizer(self.space, self._weight_decay, choice)
        if check_choice("optimizer", choice, ("adam", "sgd", "muon")) == "muon":
            return Muon(self.space, self._weight_decay, masters)
        kind = Adam if choice == "adam" else SGD
        return kind(self.space, self._weight_decay, masters)

    @property
    def sigma(self) -> float:
        return self._sigma

    @sigma.setter
    def sigma(self, value: float) -> None:
        self._sigma = check_number("sigma", value)

    @property
    def lr(self) -> float:
        return self._optimizer.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._optimizer.lr = check_number("lr", value, zero=True)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"optimizer": self._optimizer.name, "weight_decay": self._weight_decay}

    def controls(self) -> dict[str, float]:
        return {"lr": self.lr, "sigma": self.sigma}


def _check_roundable(choice: str | OptimizerFactory, space: Space) -> None:
    for name, tensor in space.named().items():
        if tensor.dtype == torch.float16:
            raise InputError(f"masters=False is for bfloat16, and {name} is float16: convert it, or keep the masters")
        if tensor.dtype == torch.bfloat16 and callable(choice):
            raise InputError('an optimizer of your own steps the float32 masters: keep them, or use "sgd" or "adam"')
