"""Steps along an estimated gradient.

The built-in steps use only operations that IEEE 754 rounds once: no fused multiply-add, no division by a
scalar (CUDA multiplies by the reciprocal), no `pow`. So every CPU and GPU takes the same step, bit for bit.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from es.errors import InputError, check_choice, check_number
from es.space.parameters import Rows, working_dtype

OptimizerFactory = Callable[[list[torch.Tensor]], torch.optim.Optimizer]
Gradient = Callable[[int, Rows], torch.Tensor]  # of some rows of a parameter, in new memory
_GRADIENT_BLOCK = {"cpu": 2**22, "accelerator": 2**26}  # elements held at once, so that an update adds little memory
_CPU_BLOCK = 2**16  # elements stepped at once, so that Adam's many passes stay in cache


class Optimizer(ABC):
    """Updates tensors in place, with decoupled weight decay. Half-precision tensors get a float32 master."""

    name: str
    lr: float
    decays_to_start = False

    def __init__(self, tensors: list[torch.Tensor], weight_decay: float) -> None:
        self._tensors = tensors
        self._weight_decay = weight_decay
        self._start: list[torch.Tensor] | None = None  # taken at the first step, when the workers are aligned
        self._masters = {
            index: tensor.detach().float()
            for index, tensor in enumerate(tensors)
            if tensor.dtype != working_dtype(tensor.dtype)
        }

    @property
    def largest_gradient(self) -> float:
        """Past this its square overflows, which would stop Adam for good."""
        return 2.0**500 if all(tensor.dtype == torch.float64 for tensor in self._tensors) else 2.0**62

    def step(self, gradient: Gradient, skipped: Container[int] = ()) -> None:
        """The tensors numbered in `skipped` are views of others, and move with those."""
        for index, master in self._masters.items():
            tensor = self._tensors[index].detach()
            # Where the user has written to the weights since the last step, theirs is the value.
            torch.where(master.to(tensor.dtype) == tensor, master, tensor, out=master)
        weights = {index: weight for index, weight in enumerate(self._weights()) if index not in skipped}
        with self._undone_on_error(weights):
            self._decay(weights)
            self._descend(weights, gradient)
        for index, master in self._masters.items():
            if index not in skipped:
                self._tensors[index].detach().copy_(master)

    def _undone_on_error(self, weights: dict[int, torch.Tensor]) -> AbstractContextManager[None]:
        """The built-in steps raise nothing of their own, so they pay for no copy."""
        return nullcontext()

    def _decay(self, weights: dict[int, torch.Tensor]) -> None:
        kept = 1 - self.lr * self._weight_decay
        if self.decays_to_start:
            self._start = self._start or [tensor.detach().clone() for tensor in self._tensors]
            for index, weight in weights.items():
                weight.sub_(self._start[index]).mul_(kept).add_(self._start[index])
        elif self._weight_decay:
            for weight in weights.values():
                weight.mul_(kept)

    def _weights(self) -> list[torch.Tensor]:
        return [self._masters.get(index, tensor.detach()) for index, tensor in enumerate(self._tensors)]

    @abstractmethod
    def _descend(self, weights: dict[int, torch.Tensor], gradient: Gradient) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {"lr": self.lr, "masters": list(self._masters.values()), "start": self._start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lr = state["lr"]
        _copy_all(list(self._masters.values()), state["masters"])
        pairs = zip(state["start"] or [], self._tensors, strict=False)
        self._start = [start.to(tensor.device, copy=True) for start, tensor in pairs] or None


class SGD(Optimizer):
    name = "sgd"

    def _descend(self, weights: dict[int, torch.Tensor], gradient: Gradient) -> None:
        for index, weight in weights.items():
            for rows in _row_blocks(weight):
                weight[rows].sub_(gradient(index, rows).mul_(self.lr))


class Adam(Optimizer):
    """Kingma and Ba 2015, with torch's constants."""

    name = "adam"
    BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8

    def __init__(self, tensors: list[torch.Tensor], weight_decay: float) -> None:
        super().__init__(tensors, weight_decay)
        self._first = [weight.new_zeros(weight.shape) for weight in self._weights()]
        self._second = [weight.new_zeros(weight.shape) for weight in self._weights()]
        self._powers = [1.0, 1.0]  # beta ** steps

    def _descend(self, weights: dict[int, torch.Tensor], gradient: Gradient) -> None:
        self._powers = [self._powers[0] * self.BETA1, self._powers[1] * self.BETA2]
        root = math.sqrt(1 - self._powers[1])
        rate = self.lr * root / (1 - self._powers[0])
        for index, rows in ((index, rows) for index, whole in weights.items() for rows in _row_blocks(whole)):
            parts = weights[index][rows], gradient(index, rows), self._first[index][rows], self._second[index][rows]
            for weight, grad, first, second in _blocks(*parts):
                scratch = grad * (1 - self.BETA1)
                first.mul_(self.BETA1).add_(scratch)
                second.mul_(self.BETA2).add_(grad.mul_(grad).mul_(1 - self.BETA2))
                _exact_sqrt(second, out=scratch).add_(self.EPSILON * root)
                weight.sub_(torch.div(first, scratch, out=scratch).mul_(rate))

    def state_dict(self) -> dict[str, Any]:
        own = {"first": self._first, "second": self._second, "powers": self._powers}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        _copy_all(self._first + self._second, state["first"] + state["second"])
        self._powers = list(state["powers"])


class TorchOptimizer(Optimizer):
    """The user's own `torch.optim` optimizer. Its steps are the same bits on like hardware only."""

    def __init__(self, tensors: list[torch.Tensor], weight_decay: float, factory: OptimizerFactory) -> None:
        super().__init__(tensors, weight_decay)
        self._leaves = self._weights()  # aliases, so that the module's own .grad is left alone
        self._inner = factory(list(self._leaves))
        if not isinstance(self._inner, torch.optim.Optimizer):
            raise InputError(f"the optimizer factory returned {type(self._inner).__name__}, not a torch optimizer")
        self.name = f"torch.optim.{type(self._inner).__name__}"
        self._ratios = [group["lr"] / self.lr if self.lr else 1.0 for group in self._inner.param_groups]

    @property
    def lr(self) -> float:
        """The first group's rate. Setting it keeps the other groups in proportion."""
        return float(self._inner.param_groups[0]["lr"])

    @lr.setter
    def lr(self, value: float) -> None:
        for group, ratio in zip(self._inner.param_groups, self._ratios, strict=True):
            group["lr"] = value * ratio

    @contextmanager
    def _undone_on_error(self, weights: dict[int, torch.Tensor]) -> Iterator[None]:
        saved_weights = [weight.clone() for weight in weights.values()]
        saved_state = {leaf: copy.deepcopy(state) for leaf, state in self._inner.state.items()}
        saved_groups = [dict(group) for group in self._inner.param_groups]
        saved_start = self._start
        try:
            yield
        except BaseException:
            _copy_all(list(weights.values()), saved_weights)
            self._inner.state.clear()
            self._inner.state.update(saved_state)
            for group, saved in zip(self._inner.param_groups, saved_groups, strict=True):
                group.update(saved)
            self._inner.zero_grad()
            self._start = saved_start
            raise

    def _descend(self, weights: dict[int, torch.Tensor], gradient: Gradient) -> None:
        for index, weight in weights.items():
            leaf = self._leaves[index]
            leaf.data = weight  # follows a module whose storage was swapped
            leaf.grad = gradient(index, ...)
        self._inner.step()
        self._inner.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"inner": self._inner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._inner.load_state_dict(copy.deepcopy(state["inner"]))


def make_optimizer(
    choice: str | OptimizerFactory, tensors: list[torch.Tensor], lr: float | None, default_lr: float, decay: float
) -> Optimizer:
    """Build what `optimizer=` names. With no `lr`, a factory's optimizer keeps its own."""
    decay = check_number("weight_decay", decay, zero=True)
    optimizer: Optimizer
    if isinstance(choice, torch.optim.Optimizer):
        raise InputError("optimizer takes a factory, not an instance: lambda params: torch.optim.Adam(params)")
    if callable(choice):
        optimizer = TorchOptimizer(tensors, decay, choice)
    else:
        optimizer = (Adam if check_choice("optimizer", choice, ("adam", "sgd")) == "adam" else SGD)(tensors, decay)
        optimizer.lr = default_lr
    if lr is not None:
        optimizer.lr = check_number("lr", lr, zero=True)
    return optimizer


def _exact_sqrt(values: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """A correctly rounded square root, which torch's float32 one is not."""
    if values.device.type == "cpu":
        np.sqrt(values.numpy(), out=out.numpy())
        return out
    return out.copy_(values.double().sqrt_())


def _row_blocks(tensor: torch.Tensor) -> list[Rows]:
    """They start at multiples of 8, and so at whole bytes of signs."""
    most = _GRADIENT_BLOCK["cpu" if tensor.device.type == "cpu" else "accelerator"]
    if tensor.numel() <= most:
        return [...]
    rows = max(8, most * len(tensor) // tensor.numel() // 8 * 8)
    return [slice(start, start + rows) for start in range(0, len(tensor), rows)]


def _blocks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching slices of tensors of one shape."""
    first = tensors[0]
    if first.device.type != "cpu" or first.numel() <= _CPU_BLOCK:
        return iter([tensors])
    rows = max(1, _CPU_BLOCK * len(first) // first.numel())
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def _copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
