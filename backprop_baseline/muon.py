"""Muon, with the very steps that ES takes under that name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from es.core import muon
from es.core.muon import Role
from es.core.space.parameters import working_dtype


def state_keys(role: Role) -> list[str]:
    return ["momentum_buffer"] if role is Role.MATRIX else ["step", "exp_avg", "exp_avg_sq"]


def zero_state(key: str, parameter: Tensor) -> Tensor:
    return parameter.new_zeros((), dtype=torch.float32) if key == "step" else torch.zeros_like(parameter)


class Muon(torch.optim.Optimizer):
    """`roles` has each parameter's. Like matrices are stepped together, and the other parameters by fused Adam."""

    def __init__(self, params: Any, lr: float, roles: Mapping[Tensor, Role], maximize: bool = False) -> None:
        super().__init__(params, {"lr": lr})
        self._roles = roles
        self._maximize = maximize

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        kinds: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                role = self._roles[parameter]
                kinds[role, role is Role.MATRIX and parameter.shape, parameter.dtype].append(parameter)
                for key in state_keys(role):
                    if key not in self.state[parameter]:
                        self.state[parameter][key] = zero_state(key, parameter)
        for (role, *_), parameters in kinds.items():
            if role is Role.MATRIX:
                self._step_matrices(parameters, group["lr"])
            else:
                self._step_adam(parameters, group["lr"] * (muon.EMBEDDING_RATE if role is Role.EMBEDDING else 1))

    def _step_matrices(self, parameters: list[Any], lr: float) -> None:
        gradients = [parameter.grad for parameter in parameters]
        momenta = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        torch._foreach_mul_(momenta, muon.MOMENTUM)
        torch._foreach_add_(momenta, gradients)
        ahead = torch.stack(torch._foreach_add(gradients, momenta, alpha=muon.MOMENTUM))
        steps = muon.matrix_steps(ahead.to(working_dtype(ahead.dtype)), lr)
        torch._foreach_add_(parameters, steps.unbind(), alpha=1 if self._maximize else -1)

    def _step_adam(self, parameters: list[Any], lr: float) -> None:
        counts, firsts, seconds = ([self.state[p][key] for p in parameters] for key in state_keys(Role.OTHER))
        gradients = [parameter.grad for parameter in parameters]
        constants: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}
        adamw(
            parameters, gradients, firsts, seconds, [], counts, fused=True, lr=lr, maximize=self._maximize, **constants
        )
