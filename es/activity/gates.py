"""Calls that treat each unit apart from the others: activation functions and max-pooling.

When only such calls read a layer's output, they are run once for all its probes, and they show which units cannot
matter. Nothing is assumed of a gate but that it keeps units apart. Any other function is just run for each probe.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_NAMES = (
    *("relu", "relu_", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "softplus", "hardswish"),
    *("tanh", "sigmoid", "hardtanh", "hardsigmoid", "clamp", "abs", "sign", "round", "floor", "ceil"),
)
POOLS = {F.max_pool1d, F.max_pool2d, F.max_pool3d}
GATES = POOLS | {getattr(home, name) for home in (torch, F, Tensor) for name in _NAMES if hasattr(home, name)}


class Gate(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_place: bool

    def __call__(self, x: Tensor, **more: Any) -> Any:
        return self.function(x.clone() if self.in_place else x, *self.args, **self.kwargs | more)


def through(gates: Sequence[Gate], x: Tensor) -> Tensor:
    for gate in gates:
        x = gate(x)
    return x


def live(gates: Sequence[Gate], z: Tensor, sigma: float) -> Tensor:
    """1 for the units of `z` that win their pools, and for which `z + sigma` and `z - sigma` end differently; else 0.

    The others' estimates would be noise and nothing else.
    """
    winners, high, low = [], z + sigma, z - sigma
    for place, gate in enumerate(gates):
        if gate.function in POOLS:
            pooled, index = gate(through(gates[:place], z), return_indices=True)
            winners.append((high, index.flatten(2)))
            high, low = (side.flatten(2).gather(2, winners[-1][1]).view(pooled.shape) for side in (high, low))
        else:
            high, low = gate(high), gate(low)
    mask = high.sub_(low).abs_().sign_()
    for like, index in reversed(winners):
        mask = torch.zeros_like(like).flatten(2).scatter_(2, index, mask.flatten(2)).view(like.shape)
    return mask
