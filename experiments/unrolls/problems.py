"""Long inner loops, for `es.Unrolled`. Each function gives a model, `start` and `advance`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CELLS, POSITIVE = 23, 10


class Numbers(nn.Module):
    def __init__(self, *values: float) -> None:
        super().__init__()
        self.values = nn.Parameter(torch.tensor(values))


def influence() -> tuple[nn.Module, Any, Any]:
    """Influence balancing (Tallec and Ollivier 2017). The parameter pulls the first cell up at once, and down later.

    A cell becomes the mean of itself and the next, plus or minus the parameter. The first should be 1, as at -1/6.
    """
    signs = torch.where(torch.arange(CELLS) < POSITIVE, 1.0, -1.0)
    mixing = (torch.eye(CELLS) + torch.eye(CELLS + 1)[1:, :-1]) / 2

    def advance(model: Any, state: Tensor, _: None) -> tuple[Tensor, Tensor]:
        state = mixing @ state + signs * model.values
        return (state[0] - 1).square() / 2, state

    return Numbers(0.5), lambda: torch.ones(CELLS), advance


def lorenz() -> tuple[nn.Module, Any, Any]:
    """The parameter is the r of Lorenz's chaotic system, whose time step is 0.005.

    The output is a running mean of z, less 0.3 (r - 28), and should be 23.5, as it is near r = 28. So a higher r lowers
    it at once, and raises it later.
    """

    def advance(model: Any, state: Tensor, _: None) -> tuple[Tensor, Tensor]:
        x, y, z, mean = state
        rates = torch.stack([10 * (y - x), x * (model.values[0] - z) - y, x * y - 8 / 3 * z, (z - mean) / 2])
        return (mean - 0.3 * (model.values[0] - 28) - 23.5).square(), state + 0.005 * rates

    return Numbers(40.0), lambda: torch.tensor([1.0, 1.0, 20.0, 23.5]) + torch.randn(4), advance


def schedule(horizon: int) -> tuple[nn.Module, Any, Any]:
    """The log of SGD's learning rate at five points of a run, for a small MLP on digits. The loss is its training's."""
    from es.data.datasets import read_digits

    arrays = read_digits()
    x, y = torch.tensor(arrays.x, dtype=torch.float32).flatten(1), torch.tensor(arrays.y)
    x = (x - x.mean()) / x.std()

    def start() -> dict[str, Any]:
        return {"weights": [torch.randn(64, 32) / 8, torch.randn(32, 10) / 6], "time": torch.zeros(())}

    def loss(weights: list[Tensor], rows: Tensor) -> Tensor:
        return -((x[rows] @ weights[0]).relu() @ weights[1]).log_softmax(1).gather(1, y[rows, None]).mean()

    def advance(model: Any, state: dict[str, Any], _: None) -> tuple[Tensor, dict[str, Any]]:
        nearness = (1 - (4 * state["time"] / horizon - torch.arange(5)).abs()).relu()
        gradients, value = torch.func.grad_and_value(loss)(state["weights"], torch.randint(len(x), [16]))
        rate = (nearness @ model.values).exp()
        weights = [old - rate * gradient for old, gradient in zip(state["weights"], gradients, strict=True)]
        return value, {"weights": weights, "time": state["time"] + 1}

    return Numbers(*[-6.0] * 5), start, advance
