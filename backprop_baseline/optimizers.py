"""The optimizer's step. It sees only the plain tensors that a worker holds, so it is the same for every scheme."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from backprop_baseline.learned import LearnedOptimizer
from backprop_baseline.settings import BaselineSettings
from backprop_baseline.shards import local
from es.core import muon
from es.core.muon import Role
from es.core.space.parameters import working_dtype


class MuonOptimizer(torch.optim.Optimizer):
    """Muon for the hidden matrices and Adam for the rest, with the very steps that ES takes under that name.

    Unlike `torch.optim.Muon`, it takes convolutions, stays in float32, and steps matrices of one shape together.
    """

    def __init__(self, params: Any, lr: float, roles: Mapping[Tensor, Role], maximize: bool = False) -> None:
        super().__init__(params, {"lr": lr})
        self._sign = 1 if maximize else -1
        self._by_role = {role: [p for p in self.param_groups[0]["params"] if roles[p] is role] for role in Role}
        groups = [{"params": self._by_role[role]} for role in (Role.OTHER, Role.EMBEDDING)]
        self._adam = torch.optim.AdamW(groups, weight_decay=0, maximize=maximize, fused=True)
        self._adam.state = self.state

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        lr = self.param_groups[0]["lr"]
        others, embeddings = self._adam.param_groups
        others["lr"], embeddings["lr"] = lr, lr * muon.EMBEDDING_RATE
        self._adam.step()

        alike: dict[Any, list[Any]] = defaultdict(list)
        for matrix in self._by_role[Role.MATRIX]:
            if matrix.grad is not None:
                alike[matrix.shape, matrix.dtype].append(matrix)
                if not self.state[matrix]:
                    self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        for matrices in alike.values():
            gradients = [matrix.grad for matrix in matrices]
            momenta = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
            torch._foreach_mul_(momenta, muon.MOMENTUM)
            torch._foreach_add_(momenta, gradients)
            ahead = torch.stack(torch._foreach_add(gradients, momenta, alpha=muon.MOMENTUM))  # Nesterov's
            steps = muon.matrix_steps(ahead.to(working_dtype(ahead.dtype)), lr)
            torch._foreach_add_(matrices, steps.unbind(), alpha=self._sign)


class LocalOptimizer:
    """Steps this worker's parts of `parameters`. Torch's optimizer sees a plain tensor for each, its *leaf*.

    With `offload` a leaf is a copy on the host, where the state then lives too (Ren et al. 2021, ZeRO-Offload).
    """

    def __init__(
        self, parameters: dict[str, Tensor], roles: dict[str, Role], options: BaselineSettings, maximize: bool
    ) -> None:
        self._parameters = parameters
        self._offload = options.offload
        self._decay = 0.0 if options.optimizer == "adamw" else options.weight_decay  # SGD's own is not decoupled.
        self._leaves = {name: local(parameter).detach() for name, parameter in parameters.items()}
        if options.offload:
            self._leaves = {name: leaf.to("cpu", copy=True) for name, leaf in self._leaves.items()}
        groups = [{"params": list(self._leaves.values())}]
        self._optimizer: torch.optim.Optimizer
        if options.optimizer == "learned":
            steps, weights = options.steps or 0, options.optimizer_weights
            self._optimizer = LearnedOptimizer(groups, steps, weights=weights, maximize=maximize)
            return
        if options.optimizer == "sgd":
            momentum = 0.9 if options.momentum is None else options.momentum
            self._optimizer = torch.optim.SGD(groups, 0.0, momentum, maximize=maximize)
        elif options.optimizer == "muon":
            leaf_roles = {leaf: roles[name] for name, leaf in self._leaves.items()}
            self._optimizer = MuonOptimizer(groups, 0.0, leaf_roles, maximize)
        else:
            decay = options.weight_decay
            self._optimizer = torch.optim.AdamW(groups, 0.0, weight_decay=decay, maximize=maximize, fused=True)
        self._make_state()

    def _make_state(self) -> None:
        """A checkpoint is loaded into the state, which torch makes only in a step. So take one at a rate of 0."""
        for leaf in self._leaves.values():
            leaf.grad = torch.zeros_like(leaf)
        self._optimizer.step()
        self._optimizer.zero_grad()
        for state in self.state().values():
            for tensor in state.values():
                tensor.zero_()

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live state of each parameter."""
        return {name: self._optimizer.state[leaf] for name, leaf in self._leaves.items()}

    @torch.no_grad()
    def step(self, gradients: dict[str, Tensor], lr: float | None, loss: float) -> None:
        """`gradients` are this worker's parts. A parameter that has none gets no step and no decay."""
        stepped = {}
        for name in self._leaves.keys() & gradients.keys():
            leaf, gradient = self._leaves[name], gradients[name]
            stepped[leaf] = weights = local(self._parameters[name])  # FSDP or the caller may have changed them.
            if self._offload:
                leaf.copy_(weights)
            else:
                leaf.data = weights
            fits = gradient.stride() == leaf.stride() and gradient.device == leaf.device
            leaf.grad = gradient if fits else torch.empty_like(leaf).copy_(gradient)  # Fused kernels ignore strides.
        if isinstance(self._optimizer, LearnedOptimizer) or lr is None:
            self._optimizer.step(loss=loss)  # type: ignore[call-overload]
        elif stepped:
            if self._decay:
                torch._foreach_mul_(list(stepped), 1 - lr * self._decay)
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        for leaf, weights in stepped.items():
            leaf.grad = None
            if self._offload:
                weights.copy_(leaf)
