"""The optimizer. It sees only the plain tensors that this worker holds, so it is the same for every scheme."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from backprop_baseline.learned import LearnedOptimizer
from backprop_baseline.muon import Muon, state_keys, zero_state
from backprop_baseline.settings import BaselineSettings
from backprop_baseline.sharded import local
from es.core.muon import Role


def _square_norm(tensors: list[Tensor]) -> float:
    norms = torch.stack(torch._foreach_norm(tensors))
    norms = norms.to(torch.promote_types(norms.dtype, torch.float32))
    return norms.dot(norms).item()


class _OnHost(torch.optim.Optimizer):
    """Steps copies of the parameters on the host, where its state then lives too (Ren et al. 2021, ZeRO-Offload)."""

    def __init__(self, params: Any, make: Callable[..., torch.optim.Optimizer], lr: float) -> None:
        super().__init__(params, {"lr": lr})
        self.copies = {p: p.detach().to("cpu", copy=True) for group in self.param_groups for p in group["params"]}
        self.inner = make([{"params": list(self.copies.values())}], lr=lr)

    def step(self, closure: Any = None) -> Any:
        for parameter, twin in self.copies.items():
            twin.copy_(parameter)  # The caller may have changed it, to clamp it for one.
            twin.grad = None if parameter.grad is None else parameter.grad.cpu()
        self.inner.param_groups[0]["lr"] = self.param_groups[0]["lr"]
        self.inner.step()
        self.inner.zero_grad()
        for parameter, twin in self.copies.items():
            parameter.detach().copy_(twin)


class Stepper:
    """With `partitioned`, each worker keeps the state of some whole tensors only: ZeRO stage 1."""

    def __init__(
        self,
        parameters: dict[str, Tensor],
        options: BaselineSettings,
        maximize: bool,
        partitioned: bool,
        roles: dict[str, Role],
    ) -> None:
        self.parameters = {name: p for name, p in parameters.items() if p.requires_grad}
        self.leaves = {name: local(p) for name, p in self.parameters.items()}
        shared: dict[str, Any] = {"weight_decay": options.weight_decay, "maximize": maximize, "fused": True}
        make: Any = partial(torch.optim.AdamW, **shared)
        self._keys = dict.fromkeys(self.leaves, state_keys(Role.OTHER))
        if options.optimizer == "sgd":
            momentum = 0.9 if options.momentum is None else options.momentum
            make = partial(torch.optim.SGD, momentum=momentum, maximize=maximize)
            self._keys = dict.fromkeys(self.leaves, ["momentum_buffer"] if momentum else [])
        elif options.optimizer == "muon":
            make = partial(Muon, roles={leaf: roles[name] for name, leaf in self.leaves.items()}, maximize=maximize)
            self._keys = {name: state_keys(roles[name]) for name in self.leaves}
        self._decay = 0.0 if options.optimizer == "adamw" else options.weight_decay  # SGD's own is not decoupled
        make = partial(_OnHost, make=make) if options.offload else make
        groups = [{"params": list(self.leaves.values())}]
        self._optimizer: Any
        if options.optimizer == "learned":
            assert options.steps is not None
            self._optimizer = LearnedOptimizer(
                groups, options.steps, weights=options.optimizer_weights, maximize=maximize
            )
            self._keys = {}  # It makes its own state.
        elif partitioned:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self._optimizer = ZeroRedundancyOptimizer(groups, make, lr=0.0)
        else:
            self._optimizer = make(groups, lr=0.0)

    def gradients(self) -> dict[str, Tensor]:
        return {name: local(p.grad) for name, p in self.parameters.items() if p.grad is not None}

    def square_norm(self) -> float:
        """Of this worker's gradients. It is not finite if they are not, or if Adam's squares would overflow."""
        gradients = list(self.gradients().values())
        if not gradients:
            return 0.0
        return _square_norm(gradients)

    def bad_gradients(self) -> list[str]:
        """In words, those that are not finite, or too large to be squared."""
        found = []
        for name, gradient in self.gradients().items():
            if not math.isfinite(_square_norm([gradient])):
                largest = gradient.abs().max().item()
                state = f"overflows, at {largest:.3g}" if math.isfinite(largest) else f"is {largest}"
                found.append(f"the gradient of {name} {state}")
        return found

    def scale(self, factor: float) -> None:
        for gradient in self.gradients().values():
            gradient.mul_(factor)

    def clip(self, limit: float, copies: Callable[[str], int] | None) -> None:
        """`copies(name)` is how many workers hold the same gradient. None: this worker's are the whole."""
        gradients = self.gradients()
        squares = torch.stack([g.norm().square() / (copies(name) if copies else 1) for name, g in gradients.items()])
        total = squares.sum()
        if copies is not None:
            dist.all_reduce(total)
        torch._foreach_mul_(list(gradients.values()), (limit / (total.sqrt() + 1e-6)).clamp(max=1))

    def step(self, lr: float | None, loss: float) -> None:
        for name, parameter in self.parameters.items():
            leaf = self.leaves[name]
            leaf.data = local(parameter)  # FSDP may have moved it
            if parameter.grad is not None:
                gradient = local(parameter.grad)
                # The fused kernel walks both in memory order.
                leaf.grad = gradient if gradient.stride() == leaf.stride() else torch.empty_like(leaf).copy_(gradient)
        if isinstance(self._optimizer, LearnedOptimizer) or lr is None:
            self._optimizer.step(loss=loss)
        else:
            if self._decay:
                torch._foreach_mul_(list(self._own()), 1 - lr * self._decay)
            self._optimizer.param_groups[0]["lr"] = lr
            self._optimizer.step()
        for name, parameter in self.parameters.items():
            self.leaves[name].grad = parameter.grad = None

    def _own(self) -> Iterable[Tensor]:
        return getattr(self._optimizer, "optim", self._optimizer).param_groups[0]["params"]

    def _stepped(self, leaf: Tensor) -> tuple[torch.optim.Optimizer, Tensor]:
        """The innermost optimizer, and the tensor that it steps for `leaf`."""
        optimizer = getattr(self._optimizer, "optim", self._optimizer)
        return (optimizer.inner, optimizer.copies[leaf]) if isinstance(optimizer, _OnHost) else (optimizer, leaf)

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The live state that this worker keeps, by parameter. It starts as zeros, so that it can be loaded into."""
        own, states = set(self._own()), {}
        for name, leaf in self.leaves.items():
            if leaf in own:
                optimizer, tensor = self._stepped(leaf)
                for key in self._keys.get(name, ()):
                    if optimizer.state[tensor].get(key) is None:
                        optimizer.state[tensor][key] = zero_state(key, tensor)
                states[name] = optimizer.state[tensor]
        return states
