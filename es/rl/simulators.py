"""`Rollout`: the returns of a policy in a simulator that is written in torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from es.core.batches import map_leaves, tensors_in, to_device, values_in
from es.core.errors import InputError, check_integer
from es.core.members import from_members, is_compiling, is_tracing, member_numbers, per_member, repeat
from es.core.noise.philox import MAX_SEED, Key, Stream
from es.core.observations import ObservationNorm, counting_only
from es.core.protocols import Objective, Shortened
from es.core.scopes import evaluating, seeded

_GLIMPSE = "glimpse"  # as a batch: the first two actions, which show a change in the weights where returns may not
OPENING = "opening"  # as a batch: the returns of the first 33 steps, before chaos has magnified rounding
_FAILED = -(2**31)  # in place of an episode's count of steps
_DRAWS = {"rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "normal_", "uniform_", "exponential_"}
_LAST_ARGUMENTS = {"std", "num_samples", "replacement", "num_classes"}  # A call that names any other is left to torch.
Measures = Mapping[str, Callable[..., Any]]
_TAKEN_NAMES = ("return", "return_std", "env_steps", "reported", "steps", "cost", "violations", "takeovers", "is_cut")


def checked_measures(measures: Measures | None) -> dict[str, Callable[..., Any]]:
    measures = {} if measures is None else measures
    if not (isinstance(measures, Mapping) and all(isinstance(k, str) and callable(v) for k, v in measures.items())):
        raise InputError(f"measures must be a dict from names to functions, not {measures!r:.100}")
    if taken := [name for name in measures if name in _TAKEN_NAMES]:
        raise InputError(f"the name {taken[0]!r} is taken by a built-in measure: choose another")
    return dict(measures)


class Rows(NamedTuple):
    """Episodes under way. Tensors are [members, episodes, ...], but those of `memory` [members, ...]."""

    running: Tensor  # 1 or 0, as a CPU's compiled code is slow to store booleans
    returns: Tensor
    steps: Tensor
    measures: tuple[Tensor, ...]
    state: Any  # This and the observation stay as they were before an episode's last step.
    observation: Any
    memory: tuple[Any, ...] = ()  # a recurrent policy's state
    action: Any = None


class Rollout(Objective):
    """A policy's return in a simulator written in torch, as a loss for `Trainer`. The strategy needs `maximize=True`.

    Args:
        reset: `reset(count)` returns `(state, observation)` for so many new episodes, which all members share. Both
            are any nesting of tensors with a row for each episode.
        step: `step(state, action)` returns `(state, observation, reward, done)`, and may change its arguments. It
            gets any number of rows, of many members. `action` is the policy's output.
        horizon: the most time steps in an episode.
        episodes: for each member, in each generation. Their returns are averaged.
        measures: by name, functions `measure(so_far, state, action)` that give a new `so_far` [rows] after each time
            step, from the state that it led to. Each starts at 0. They are averaged over episodes, as returns are.
    """

    is_reward = True
    has_example_losses = False
    compiled_by = "es.rl.simulator_loop:CompiledRollouts"

    def __init__(
        self,
        reset: Callable[[int], Any],
        step: Callable[..., Any],
        *,
        horizon: int,
        episodes: int = 1,
        measures: Measures | None = None,
    ) -> None:
        if not (callable(reset) and callable(step)):
            raise InputError(f"reset and step must be functions, not {type(reset).__name__} and {type(step).__name__}")
        self.reset, self.step, self.horizon = reset, step, check_integer("horizon", horizon, 1)
        self.episodes = self.evaluations_per_member = check_integer("episodes", episodes, 1)
        self.measures = checked_measures(measures)
        self.columns = ("env_steps", *self.measures)
        self._measured: list[dict[int, float]] = [{} for _ in self.columns]  # Lists would wake the garbage collector.
        self._is_recurrent = False  # The glimpse that comes before any compiled step shows it.
        # Of draws that have no rows: those that a glimpse has shown, and those of the episodes under way as well.
        self._glimpsed_sizes, self._other_sizes, self._is_glimpsing = set[int](), set[int](), False

    def count_examples(self, batch: Any) -> int:
        return self.episodes

    def shortened(self, model: Any, batch: Any) -> Shortened:
        return Shortened(_GLIMPSE, _GLIMPSE, self.horizon / 2)

    def measured(self, member: int) -> list[float]:
        return [column[member] for column in self._measured]

    def __call__(self, policy: nn.Module, batch: Any = None) -> Tensor:
        """The return of each episode. `Trainer` seeds the global generators, from which they start."""
        members = member_numbers()
        horizon = min(self.horizon, 2 if batch is _GLIMPSE else 33 if batch is OPENING else self.horizon)
        rows = self._play(policy, len(members), self.episodes, horizon, batch is _GLIMPSE)
        if batch is _GLIMPSE:
            return from_members(torch.cat([part.reshape(len(members), -1) for part in tensors_in(rows.action)], 1))
        if min(steps := rows.steps.sum(1).tolist()) < 0:
            raise InputError("step calls one_hot with an index that is not among its classes")
        columns = steps, *(measure.mean(1).tolist() for measure in rows.measures)
        for by_member, column in zip(self._measured, columns, strict=True):
            by_member.update(zip(members, column, strict=True))
        return from_members(rows.returns)

    def evaluate(self, policy: nn.Module, episodes: int = 20, *, seed: int = 0) -> np.ndarray:
        """The returns [episodes], in eval mode, of episodes that training never sees. `seed` picks them."""
        return self.measure(policy, episodes, seed=seed)["return"]

    def measure(self, policy: nn.Module, episodes: int = 20, *, seed: int = 0) -> dict[str, np.ndarray]:
        """The same by name: the "return", and each of the `measures`."""
        key = Key(check_integer("seed", seed, 0, MAX_SEED), Stream.HELD_OUT)
        with evaluating(policy, key, next(policy.parameters()).device):
            rows = self._play(policy, 1, check_integer("episodes", episodes, 1), self.horizon)
        found = zip(["return", *self.measures], [rows.returns, *rows.measures], strict=True)
        return {name: values[0].cpu().numpy() for name, values in found}

    def held_out_metrics(self, policy: nn.Module, split: str) -> dict[str, Any]:
        """A task's `evaluate`. The run has seeded the generators for the split."""
        found = self.measure(policy, 100, seed=int(torch.randint(2**62, ())))
        return found | {"return_std": found["return"].std()}

    def _play(self, policy: nn.Module, members: int, episodes: int, horizon: int, is_glimpse: bool = False) -> Rows:
        like, self._is_glimpsing = next(policy.parameters()), is_glimpse
        start = _checked("reset", self.reset(episodes), ("state", "observation"), episodes)
        start = map_tensors(lambda part: part.repeat(members, *[1] * part.ndim), to_device(start, like.device))
        returns = torch.zeros(members, episodes, dtype=torch.promote_types(like.dtype, torch.float), device=like.device)
        rows = Rows(returns.int() + 1, returns, returns.int(), tuple(returns.clone() for _ in self.measures), *start)
        self._other_sizes = set(self._glimpsed_sizes)
        # A recurrent policy's state and a norm's sums must have begun before a step is compiled.
        uncompiled = int(self._is_recurrent or any(isinstance(part, ObservationNorm) for part in policy.modules()))
        for taken in range(horizon):
            if taken == uncompiled and is_compiling():
                return cast(Any, repeat)(self.advance, policy, rows, horizon - taken)
            if taken and not rows.running.any():
                break
            rows = self.advance(policy, rows)
        self._is_recurrent = bool(rows.memory)
        return rows

    def advance(self, policy: nn.Module, rows: Rows) -> Rows:
        """One time step, in place. The simulator gets only the running rows, unless a compiler wants fixed shapes."""
        dtype, device = next(policy.parameters()).dtype, rows.running.device
        shown = map_tensors(lambda x: x.to(dtype if x.is_floating_point() else x.dtype, copy=True), rows.observation)
        with counting_only(rows.running.flatten() > 0):
            result = policy(*map_tensors(from_members, (shown, *rows.memory)))
        action, *memory = map_tensors(per_member, result if type(result) is tuple and len(result) == 2 else [result])
        if any(part.shape[:2] != rows.running.shape for part in tensors_in(action)):
            raise InputError(f"the policy must return a row for each of {rows.running.shape[1]} episodes")

        running, returns, steps, measures, *wholes = map_tensors(lambda part: part.flatten(0, 1), list(rows[:6]))
        live = slice(None) if is_tracing() or running.all() else running.nonzero()[:, 0]
        episodes = torch.arange(rows.running.shape[1], device=device).expand_as(rows.running).flatten()[live]
        state = map_tensors(lambda part: part[live].clone(), wholes[0])
        given = map_tensors(lambda part: _widened(part.flatten(0, 1)[live]), action)
        taken = map_tensors(torch.clone, given) if measures else None  # The step may change its arguments.
        with torch.autocast(device.type, enabled=False), nullcontext() if running.is_cpu else device:
            if self._is_glimpsing:  # One row shows which draws have a size of their own.
                with seeded(Key(0, Stream.LOSS), device), _SharedNoise(episodes[:1] * 0, 1, self._glimpsed_sizes):
                    self.step(*map_tensors(lambda part: part[:1].clone(), (state, given)))
                self._other_sizes |= self._glimpsed_sizes
            with _SharedNoise(episodes, rows.running.shape[1], self._other_sizes) as mode:
                result = self.step(state, given)
        *news, reward, done = _checked("step", result, ("state", "observation", "reward", "done"), len(episodes))
        if reward.numel() != len(episodes) or done.numel() != len(episodes):
            raise InputError(f"step's reward and done must be [count], not {[*reward.shape]} and {[*done.shape]}")
        if _forms(news) != _forms(wholes):
            raise InputError(f"step's state and observation are {_forms(news)} for a row, but reset's {_forms(wholes)}")
        goes_on = running[live] * (done.flatten() == 0)
        for (name, measure), so_far in zip(self.measures.items(), measures, strict=True):
            with torch.autocast(device.type, enabled=False):
                value = measure(so_far[live].clone(), news[0], taken)
            if not isinstance(value, Tensor) or value.shape != (len(episodes),):
                raise InputError(f"the measure {name!r} must give a tensor [rows], and for a row gave {_forms(value)}")
            write_rows(so_far, value.to(so_far.dtype), running[live] > 0, live)
        write_rows(wholes, news, goes_on > 0, live)
        returns[live] += reward.flatten().where(running[live] > 0, 0)
        steps += running
        running[live] = goes_on
        for has_failed in mode.checks:  # A compiled step cannot raise, so it leaves a mark that `__call__` finds.
            steps.masked_fill_(has_failed, _FAILED)
        return rows._replace(memory=tuple(memory), action=action)


def write_rows(wholes: Any, news: Any, chosen: Tensor, live: Tensor | slice = slice(None)) -> None:
    """Overwrite the `chosen` of the `live` rows, in two like nestings whose keys may be in any order."""
    for whole, new in zip(values_in(wholes), values_in(news), strict=True):
        if isinstance(new, Tensor):
            whole[live] = new.where(chosen.view(-1, *[1] * (new.ndim - 1)), whole[live])


def _widened(action: Tensor) -> Tensor:
    return action.to(torch.float32 if action.dtype in (torch.bfloat16, torch.float16) else action.dtype, copy=True)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def _forms(value: Any) -> list[str]:
    return [f"{part.dtype}{[*part.shape[1:]]}" if isinstance(part, Tensor) else str(part) for part in values_in(value)]


def _checked(function: str, result: Any, names: tuple[str, ...], count: int) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise InputError(f"{function} must return ({', '.join(names)}), not {_forms(result)!r:.200}")
    for name, part in zip(names, result, strict=True):
        shapes = [[*tensor.shape] for tensor in tensors_in(part)]
        if not shapes or any(shape[:1] != [count] for shape in shapes):
            raise InputError(f"{function}'s {name} must be tensors of {count} rows, not {shapes or repr(part)[:80]}")
    return result


class _SharedNoise(TorchFunctionMode):
    """A draw with a row for each of the `episodes` is made for just the `count` different ones, and repeated.

    A draw such as a wind's `randn(3)` has no rows, even when three episodes are left. So first sizes that were not the
    number of rows are added to `other_sizes`, and a draw of such a size is left alone.
    """

    def __init__(self, episodes: Tensor, count: int, other_sizes: set[int]) -> None:
        self._episodes, self._count, self._other_sizes = episodes, count, other_sizes
        self.checks: list[Tensor] = []  # whether each that a trace had to put off has failed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = [value if key in _LAST_ARGUMENTS else key for key, value in (kwargs or {}).items()]
        match (name := getattr(func, "__name__", "")), *args, *named:
            case "bernoulli", Tensor() as chances:
                with self:
                    return (torch.rand_like(chances) < chances).to(chances.dtype)
            case "normal", Tensor() as mean, Tensor() | float() as deviation:
                with self:
                    return mean + deviation * torch.randn_like(mean + deviation)
            case ("multinomial", Tensor() as weights, 1) | ("multinomial", Tensor() as weights, 1, bool()):
                with self:
                    return (weights / torch.empty_like(weights).exponential_()).argmax(-1, keepdim=True)
            case "one_hot", Tensor() as indices, int(classes) if classes > 0 and is_tracing():
                # Torch's own would read the indices in Python.
                self.checks.append(((indices < 0) | (indices >= classes)).any())
                return (indices[..., None] == torch.arange(classes, device=indices.device)).long()
        if func in (torch.rand, torch.randn) and args and isinstance(args[0], int):
            args = (args,)
        for place, given in enumerate(args if name in _DRAWS else ()):
            shape = given.shape if isinstance(given, Tensor) else given
            if isinstance(shape, tuple | list) and shape and shape[0] not in self._other_sizes:
                if shape[0] != len(self._episodes):
                    self._other_sizes.add(shape[0])
                    break
                shape = self._count, *shape[1:]
                few = given.new_empty(shape) if isinstance(given, Tensor) else shape
                drawn = func(*args[:place], few, *args[place + 1 :], **(kwargs or {}))[self._episodes]
                return given.copy_(drawn) if name.endswith("_") else drawn
        return func(*args, **(kwargs or {}))
