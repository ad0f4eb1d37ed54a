"""What the strategies that estimate a gradient share: a fixed sigma, and an optimizer."""

from __future__ import annotations

from typing import Any, ClassVar

from es.errors import check_number
from es.strategies.base import P, Strategy
from es.strategies.parts.optimizers import OptimizerFactory, make_optimizer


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
        self._optimizer = make_optimizer(optimizer, self.space, lr, default_lr, weight_decay, masters)
        self._weight_decay = float(weight_decay)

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
