"""Steps along an estimated gradient.

The built-in steps use only operations that IEEE 754 rounds once: no fused multiply-add, no division by a
scalar (CUDA multiplies by the reciprocal), no `pow`. So every CPU and GPU takes the same step, bit for bit.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from es.core import muon
from es.core.batches import copy_of
from es.core.errors import InputError
from es.core.muon import Role
from es.core.noise.philox import Key
from es.core.noise.rounding import round_update
from es.core.protocols import Team
from es.core.space.parameters import Rows, Space, working_dtype
from es.strategies.sharing import Sharing, row_blocks

OptimizerFactory = Callable[[list[torch.Tensor]], torch.optim.Optimizer]
Gradient = Callable[[Sequence[int], Rows], torch.Tensor]  # of some rows of a group: [parameters, ...], in new memory
Steps = Gradient  # likewise what to subtract from them, but for reading only
Moments = list[dict[int, torch.Tensor]]  # each by group
_GRADIENT_BLOCK = {"cpu": 2**22, "accelerator": 2**26}  # elements held at once, so that an update adds little memory
_ROUNDED_BLOCK = {"cpu": 2**18, "accelerator": 2**24}  # the same where rounding needs several copies of them
_CPU_BLOCK = 2**16  # elements stepped at once, so that Adam's many passes stay in cache


class Optimizer(ABC):
    """Updates tensors in place, with decoupled weight decay. Half-precision tensors get a float32 master.

    Without `masters`, each step of such a tensor is taken in float32, some rows at a time, and rounded at random.

    It works on the space's groups of like tensors, so that a deep model takes few operations. What it keeps for a group
    is one tensor [parameters, *shape].

    In a team that has memory, each worker writes the steps and the new moments of some rows there, and then takes all
    the steps. The old moments stay as they are, so that another worker can take over from one that is lost.
    """

    name: str
    lr: float
    decays_to_start = False
    scales: list[float] | None = None  # by which each tensor's step is multiplied
    can_be_shared = True
    is_exact = True  # If the gradient's bits differ between machines anyway, False allows quicker kernels.
    _is_borrowing = False  # whether the moments lie in a team's memory, which a worker alone must not write to
    _sharing: Sharing | None = None

    def __init__(self, space: Space, weight_decay: float, masters: bool = True) -> None:
        self._tensors = space.tensors
        self._groups = self._grouped(space)
        self._weight_decay = weight_decay
        self._moments: Moments = []
        self._start: list[torch.Tensor] | None = None  # taken at the first step, when the workers are aligned
        halves = {number: group for number, group in enumerate(self._groups) if _is_half(self._tensors[group[0]])}
        self._masters = {number: self._stacked(group).float() for number, group in halves.items() if masters}

    def _grouped(self, space: Space) -> list[list[int]]:
        return space.groups

    def _stacked(self, group: Sequence[int]) -> torch.Tensor:
        """For reading only."""
        if len(group) == 1:
            return self._tensors[group[0]].detach().unsqueeze(0)
        return torch.stack([self._tensors[index].detach() for index in group])

    def _by_parameter(self, by_group: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        """Views, in the parameters' order."""
        views: dict[int, torch.Tensor] = {}
        for number, stacked in by_group.items():
            views.update(zip(self._groups[number], stacked.unbind(), strict=True))
        return dict(sorted(views.items()))

    @property
    def largest_gradient(self) -> float:
        """Past this its square overflows, which would stop Adam for good."""
        return 2.0**500 if all(tensor.dtype == torch.float64 for tensor in self._tensors) else 2.0**62

    def step(
        self, gradient: Gradient, skipped: Container[int] = (), key: Key | None = None, team: Team | None = None
    ) -> None:
        """The tensors numbered in `skipped` are views of others, and move with those. Rounding needs the `key`."""
        steps = self._together(gradient, team) if team is not None and team.has_memory else self._alone(gradient)
        if self.scales is not None:
            steps = partial(_scaled, steps, self.scales)
        for number, master in self._masters.items():
            current = self._stacked(self._groups[number])
            # Where the user has written to the weights since the last step, theirs is the value.
            torch.where(master.to(current.dtype) == current, master, current, out=master)
        weights = {index: weight for index, weight in enumerate(self._weights()) if index not in skipped}
        with self._undone_on_error(weights):
            if self.decays_to_start:
                self._start = self._start or [tensor.detach().clone() for tensor in self._tensors]
            self._decay({index: weight for index, weight in weights.items() if not _is_half(weight)})
            self._descend(weights, steps, key)
        for number in self._masters:
            if stepped := [index for index in self._groups[number] if index in weights]:
                targets = [self._tensors[index].detach() for index in stepped]
                torch._foreach_copy_(targets, [weights[index] for index in stepped])

    def _alone(self, gradient: Gradient) -> Steps:
        self._own_moments()
        places = self._places()

        def steps(group: Sequence[int], rows: Rows) -> torch.Tensor:
            moments = [by_group[places[group[0]][0]][:, rows] for by_group in self._moments]
            found = gradient(group, rows).contiguous()
            return self._steps(found, moments, moments, out=found)

        return steps

    def _together(self, gradient: Gradient, team: Team) -> Steps:
        def write(memory: np.ndarray, place: int, count: int) -> None:
            views = self.sharing.views(memory)
            for number, mine in self.sharing.rows_of(place, count).items():
                group = self._groups[number]
                for rows in row_blocks(self._tensors[group[0]], _GRADIENT_BLOCK, mine):
                    out, *new = (by_group[number][:, rows] for by_group in views)
                    old = [by_group[number][:, rows] for by_group in self._moments]
                    self._steps(gradient(group, rows).contiguous(), old, new, out)

        found, *self._moments = self.sharing.views(team.fill(write))
        self._is_borrowing = True
        places = self._places()

        def steps(group: Sequence[int], rows: Rows) -> torch.Tensor:
            number, first = places[group[0]]
            return found[number][first : first + len(group), rows]

        return steps

    @property
    def sharing(self) -> Sharing:
        if self._sharing is None:
            self._sharing = Sharing(self._tensors, self._groups, copies=1 + len(self._moments))
        return self._sharing

    def _places(self) -> dict[int, tuple[int, int]]:
        """Each tensor's group, and its place there."""
        groups = enumerate(self._groups)
        return {index: (number, place) for number, group in groups for place, index in enumerate(group)}

    def _own_moments(self) -> None:
        if self._is_borrowing:
            self._moments = copy_of(self._moments)
            self._is_borrowing = False

    def _steps(
        self, gradient: torch.Tensor, old: list[torch.Tensor], new: list[torch.Tensor], out: torch.Tensor
    ) -> torch.Tensor:
        """Fill in `out` and the `new` moments, which may be `gradient` and the `old`. It may overwrite the gradient."""
        return out.copy_(gradient)

    def _undone_on_error(self, weights: dict[int, torch.Tensor]) -> AbstractContextManager[None]:
        """The built-in steps raise nothing of their own, so they pay for no copy."""
        return nullcontext()

    def _decay(self, weights: dict[int, torch.Tensor], rows: Rows = ...) -> None:
        """`weights` are these rows of their tensors."""
        if not weights:
            return
        kept = 1 - self.lr * self._weight_decay
        values = list(weights.values())
        if self.decays_to_start and self._start:
            starts = [self._start[index][rows] for index in weights]
            torch._foreach_sub_(values, starts)
            torch._foreach_mul_(values, kept)
            torch._foreach_add_(values, starts)
        elif self._weight_decay:
            torch._foreach_mul_(values, kept)

    def _weights(self) -> list[torch.Tensor]:
        masters = self._by_parameter(self._masters)
        return [masters[index] if index in masters else tensor.detach() for index, tensor in enumerate(self._tensors)]

    @abstractmethod
    def _descend(self, weights: dict[int, torch.Tensor], steps: Steps, key: Key | None) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        masters = list(self._by_parameter(self._masters).values())
        return {"lr": self.lr, "masters": masters, "start": self._start, "scales": self.scales}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.lr = state["lr"]
        self.scales = copy_of(state["scales"])
        _copy_all(list(self._by_parameter(self._masters).values()), state["masters"])
        pairs = zip(state["start"] or [], self._tensors, strict=False)
        self._start = [start.to(tensor.device, copy=True) for start, tensor in pairs] or None


class SGD(Optimizer):
    name = "sgd"

    def _descend(self, weights: dict[int, torch.Tensor], steps: Steps, key: Key | None) -> None:
        for number, group in enumerate(self._groups):
            like = self._tensors[group[0]]
            is_rounded = _is_half(like) and number not in self._masters
            for rows in row_blocks(like, _ROUNDED_BLOCK if is_rounded else _GRADIENT_BLOCK):
                taken = {index: step for index, step in zip(group, steps(group, rows), strict=True) if index in weights}
                if is_rounded:
                    assert key is not None
                    self._subtract_and_round(taken, rows, key)
                elif taken:
                    targets = [weights[index] if rows is ... else weights[index][rows] for index in taken]
                    torch._foreach_sub_(targets, list(taken.values()))

    def _subtract_and_round(self, steps: dict[int, torch.Tensor], rows: Rows, key: Key) -> None:
        """The decay is rounded with the step: alone, it too would be lost."""
        first_row = rows.start if isinstance(rows, slice) else 0
        for index, step in steps.items():
            weight = self._tensors[index].detach()[rows]
            exact = weight.float()
            self._decay({index: exact}, rows)
            weight.copy_(round_update(exact.sub_(step), key._replace(parameter=index), first_row))

    def _steps(
        self, gradient: torch.Tensor, old: list[torch.Tensor], new: list[torch.Tensor], out: torch.Tensor
    ) -> torch.Tensor:
        return torch.mul(gradient, self.lr, out=out)


class Adam(SGD):
    """Kingma and Ba 2015, with torch's constants."""

    name = "adam"
    BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8

    def __init__(self, space: Space, weight_decay: float, masters: bool = True) -> None:
        super().__init__(space, weight_decay, masters)
        self._moments = [self._zeros(), self._zeros()]
        self._powers = [1.0, 1.0]  # beta ** steps

    def _zeros(self) -> dict[int, torch.Tensor]:
        likes = ((len(group), self._tensors[group[0]]) for group in self._groups)
        return dict(
            enumerate(like.new_zeros((count, *like.shape), dtype=working_dtype(like.dtype)) for count, like in likes)
        )

    def _next_powers(self) -> list[float]:
        return [self._powers[0] * self.BETA1, self._powers[1] * self.BETA2]

    def _descend(self, weights: dict[int, torch.Tensor], steps: Steps, key: Key | None) -> None:
        super()._descend(weights, steps, key)
        self._powers = self._next_powers()

    def _steps(
        self, gradient: torch.Tensor, old: list[torch.Tensor], new: list[torch.Tensor], out: torch.Tensor
    ) -> torch.Tensor:
        powers = self._next_powers()
        root = math.sqrt(1 - powers[1])
        rate = self.lr * root / (1 - powers[0])
        if not self.is_exact and new is old and all(moment.is_contiguous() for moment in old):
            return self._fused_steps(gradient, old, rate, self.EPSILON * root)
        for grad, old_first, old_second, first, second, step in _blocks(gradient, *old, *new, out):
            torch.mul(old_first, self.BETA1, out=first).add_(grad * (1 - self.BETA1))
            torch.mul(old_second, self.BETA2, out=second).add_(grad.mul_(grad).mul_(1 - self.BETA2))
            _exact_sqrt(second, out=grad).add_(self.EPSILON * root)
            torch.div(first, grad, out=step).mul_(rate)
        return out

    def _fused_steps(
        self, gradient: torch.Tensor, moments: list[torch.Tensor], rate: float, epsilon: float
    ) -> torch.Tensor:
        """Torch's kernel steps zeros backwards. It is told of so many steps that it corrects for no bias itself."""
        steps = torch.zeros_like(gradient)
        count = gradient.new_full((), 1e9, dtype=torch.float32)
        first, second = moments
        constants: dict[str, Any] = {"beta1": self.BETA1, "beta2": self.BETA2, "eps": epsilon, "weight_decay": 0.0}
        tensors: tuple[Any, ...] = [steps], [gradient], [first], [second], [], [count]
        torch._fused_adam_(*tensors, lr=-rate, amsgrad=False, maximize=False, **constants)
        return steps

    def _named_moments(self) -> dict[str, list[torch.Tensor]]:
        both = zip(("first", "second"), self._moments, strict=True)
        return {name: list(self._by_parameter(moments).values()) for name, moments in both}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._named_moments() | {"powers": self._powers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._own_moments()
        for name, moments in self._named_moments().items():
            _copy_all(moments, state[name])
        self._powers = list(state["powers"])


class Muon(Adam):
    """A matrix keeps only a first moment."""

    name = "muon"
    can_be_shared = False  # A matrix's step needs all its rows.

    def __init__(self, space: Space, weight_decay: float, masters: bool) -> None:
        self._roles = muon.roles_of(space.module, space.tensors)
        super().__init__(space, weight_decay, masters)
        for number, group in enumerate(self._groups):
            if self._roles[group[0]] is Role.MATRIX:
                self._moments[1][number] = self._moments[1][number].new_empty(len(group), 0)

    def _grouped(self, space: Space) -> list[list[int]]:
        parts = ([index for index in group if self._roles[index] is role] for group in space.groups for role in Role)
        return [part for part in parts if part]

    def _alone(self, gradient: Gradient) -> Steps:
        adams = super()._alone(gradient)
        places = self._places()

        @lru_cache(maxsize=1)  # The steps of a large matrix are asked for in blocks of rows.
        def whole(group: tuple[int, ...]) -> torch.Tensor:
            found = gradient(group, ...)
            momenta = self._moments[0][places[group[0]][0]].mul_(muon.MOMENTUM).add_(found)
            return muon.matrix_steps(found.add_(momenta * muon.MOMENTUM), self.lr, self.is_exact)

        def steps(group: Sequence[int], rows: Rows) -> torch.Tensor:
            role = self._roles[group[0]]
            if role is Role.MATRIX:
                return whole(tuple(group))[:, rows]
            found = adams(group, rows)
            return found.mul_(muon.EMBEDDING_RATE) if role is Role.EMBEDDING else found

        return steps


class TorchOptimizer(Optimizer):
    """The user's own `torch.optim` optimizer. Its steps are the same bits on like hardware only."""

    def __init__(self, space: Space, weight_decay: float, factory: OptimizerFactory) -> None:
        super().__init__(space, weight_decay)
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

    def _descend(self, weights: dict[int, torch.Tensor], steps: Steps, key: Key | None) -> None:
        for index, weight in weights.items():
            leaf = self._leaves[index]
            leaf.data = weight  # follows a module whose storage was swapped
            leaf.grad = steps([index], ...)[0].clone()  # The optimizer may write to it.
        self._inner.step()
        self._inner.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"inner": self._inner.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._inner.load_state_dict(copy.deepcopy(state["inner"]))


def _scaled(steps: Steps, scales: list[float], group: Sequence[int], rows: Rows) -> torch.Tensor:
    found = steps(group, rows)
    if all(scales[index] == 1 for index in group):
        return found
    return torch.stack(torch._foreach_mul(found.unbind(), [scales[index] for index in group]))


def _is_half(tensor: torch.Tensor) -> bool:
    return tensor.dtype != working_dtype(tensor.dtype)


def _exact_sqrt(values: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """A correctly rounded square root, which torch's float32 one is not."""
    if values.device.type == "cpu":
        np.sqrt(values.numpy(), out=out.numpy())
        return out
    return out.copy_(values.double().sqrt_())


def _blocks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching pieces of tensors of one shape."""
    if not tensors[0].is_cpu or tensors[0].numel() <= _CPU_BLOCK or not all(map(torch.Tensor.is_contiguous, tensors)):
        return iter([tensors])
    return zip(*(tensor.view(-1).split(_CPU_BLOCK) for tensor in tensors), strict=True)


def _copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
