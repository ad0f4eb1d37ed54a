"""The loop over time in which members play their episodes, and `Episodes`, which makes a loss of their returns."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from es.core.errors import InputError, check_choice, check_integer, check_number, first_line
from es.core.members import from_members, member_numbers
from es.core.noise.philox import MAX_SEED, Key, Stream
from es.core.protocols import Objective, StepContext
from es.core.scopes import evaluating, seeded
from es.rl.environments import Environments
from es.rl.policies import build_policy, make_actor
from es.rl.safety import Controller, Guard, OutputRange, ranked

_DEFAULT_STEP_LIMIT = 1000
_MAX_EPISODES = 4096
_EVALUATED_TOGETHER = 16
_SEEDS = 2**30  # Training takes seeds below this and evaluation the next as many, so evaluated episodes are fresh.
Watcher = Callable[[np.ndarray], object]  # is shown each time step's outputs, before they are acted on


class Episode:
    """A row of a rollout: the state of one member's play from one seed, until it has ended."""

    def __init__(self, env: Any, seed: int, guard: Guard | None, counts_cost: bool) -> None:
        self._env, self.guard, self._counts_cost = env, guard, counts_cost
        self.observation = env.reset(seed=seed)[0]
        self.steps, self.reward, self.cost = 0, 0.0, 0.0
        self.has_ended = False

    def step(self, action: Any) -> None:
        """`action` is None where the policy has given no valid one."""
        if self.guard is not None:
            action = self.guard(self.observation, action)
        elif action is None:  # The member has failed. Many environments would raise.
            self.reward, self.has_ended = math.nan, True
            return
        self.observation, reward, terminated, truncated, info = self._env.step(action)
        self.steps += 1
        self.reward += float(reward.item() if isinstance(reward, np.ndarray) else reward)
        self.has_ended = terminated or truncated
        if self._counts_cost:
            if "cost" not in info:
                raise InputError(f'a cost limit needs info["cost"] from every step, and this one has only {list(info)}')
            self.cost += np.asarray(info["cost"]).item()


def rollout(
    policy: nn.Module, envs: Environments, rows: list[Episode], members: int, limit: int, watch: Watcher | None
) -> None:
    """Play for up to `limit` time steps, and drop each row as it ends. `rows` has each member's episodes in turn."""
    actor = make_actor(policy, envs, members, len(rows) // members)
    running = list(range(len(rows)))
    for _ in range(limit):
        outputs = actor.act(running, envs.inputs([rows[row].observation for row in running]))
        if watch is not None:
            watch(outputs)
        for row, action in zip(running, envs.actions(outputs, allow_infinity=rows[0].guard is None), strict=True):
            rows[row].step(action)
        if not (running := [row for row in running if not rows[row].has_ended]):
            break
    actor.flush()


class Episodes(Objective):
    """A policy's return in a Gymnasium environment, as a loss for `Trainer`. The strategy needs `maximize=True`.

    Args:
        env: a Gymnasium id, or a function that makes a new environment.
        episodes: for each member, in each generation. Their returns are averaged.
        max_steps: cuts training episodes at so many time steps. If the environment has no `TimeLimit`, evaluations
            are cut too, with a warning, and the default is 1,000.
        survival_bonus: is taken off each step's reward in training, so that merely staying alive does not pay.
        episode_seeds: with "shared", all members of a generation play the same episodes, and so compare best.
            With "pairs", each pair has its own, so that an update does not fit one start.
        cost_limit: the most that an episode's `info["cost"]` may add up to. One that is over it ranks below all others.
        fallback: your own controller: a function from an observation to an action, or a class that is instantiated
            for each episode. It acts where the policy's output is not finite, or where its own method
            `allows(observation, action)`, if it has one, returns false.

    Attributes:
        observation_space: the environment's.
        action_space: the environment's.
    """

    is_reward = True
    has_example_losses = False
    runs_outside_torch = True

    def __init__(
        self,
        env: str | Callable[..., Any],
        *,
        episodes: int = 1,
        max_steps: int | None = None,
        survival_bonus: float = 0.0,
        episode_seeds: str = "shared",
        cost_limit: float | None = None,
        fallback: Callable[..., Any] | None = None,
    ) -> None:
        self.episodes = self.evaluations_per_member = check_integer("episodes", episodes, 1, _MAX_EPISODES)
        self._max_steps = None if max_steps is None else check_integer("max_steps", max_steps, 1)
        self._bonus = check_number("survival_bonus", survival_bonus, zero=True)
        self._by_pair = check_choice("episode_seeds", episode_seeds, ("shared", "pairs")) == "pairs"
        self._cost_limit = None if cost_limit is None else check_number("cost_limit", cost_limit, zero=True)
        self._envs, self._fallback = Environments(env), fallback
        self.observation_space, self.action_space = self._envs.observation_space, self._envs.action_space
        self._guard()  # refuses a fallback that cannot be called
        self._own_limit = self._envs.step_limit or self._max_steps or _DEFAULT_STEP_LIMIT
        self.columns = () if cost_limit is None else ("reported",)
        self._returns: dict[int, float] = {}  # each member's latest mean, whatever its cost
        self._first_outputs: OutputRange | None = None  # during a first generation
        self._has_told_of_cut = False

    def policy(self, model: str = "linear", *, normalise: bool | None = None, seed: int = 0) -> nn.Module:
        """A new built-in policy. Its outputs are in the environment's units, and start in the middle of their bounds.

        Args:
            model: "linear", "mlp" or "recurrent", with sizes as in "mlp:width=64,depth=2". "linear" has no bias and
                the others have, unless the name says "bias=true" or "bias=false".
            normalise: begin with an `ObservationNorm`. That is the default, unless observations are Discrete.
            seed: of the initial weights.
        """
        normalise = not self._envs.has_discrete_observations if normalise is None else normalise
        with seeded(Key(check_integer("seed", seed, 0, MAX_SEED), Stream.MODEL)):
            return build_policy(model, self._envs, normalise)

    def precompute(self, model: Any, batch: Any, context: StepContext) -> Any:
        if context.step == 1 and self._first_outputs is not None:
            self._first_outputs.check()
        self._first_outputs = OutputRange(self._envs.bounds) if context.step == 0 else None
        return batch

    def count_examples(self, batch: Any) -> int:
        return self.episodes

    def __call__(self, policy: nn.Module, batch: Any = None) -> torch.Tensor:
        """The training return of each episode. The seeds come from NumPy's global generator, which `Trainer` seeds."""
        if not isinstance(policy, nn.Module):
            raise InputError("a policy must be a torch module: build one with Episodes.policy()")
        members = member_numbers()
        pairs = [member // 2 if self._by_pair else 0 for member in members]
        seeds = np.random.randint(_SEEDS, size=(pairs[-1] + 1, self.episodes))[pairs]
        rows = self._start(self._envs, seeds.ravel().tolist())
        watch = None if self._first_outputs is None else self._first_outputs.add
        rollout(policy, self._envs, rows, len(members), self._max_steps or self._own_limit, watch)
        returns = np.reshape([row.reward - self._bonus * row.steps for row in rows], seeds.shape)
        if self._cost_limit is not None:
            self._returns.update(zip(members, returns.mean(1), strict=True))
            returns = ranked(returns, np.reshape([row.cost for row in rows], seeds.shape), self._cost_limit)
        return from_members(torch.from_numpy(returns))

    def measured(self, member: int) -> list[float]:
        return [self._returns[member]]

    def evaluate(self, policy: nn.Module, episodes: int = 20, *, seed: int = 0) -> np.ndarray:
        """The environment's own returns [episodes]. The arguments are those of `measure`."""
        return self.measure(policy, episodes, seed=seed)["return"]

    def measure(self, policy: nn.Module, episodes: int = 20, *, seed: int = 0) -> dict[str, np.ndarray]:
        """Play episodes that training never sees.

        Args:
            policy: it is run in eval mode, and is left as it was.
            episodes: how many to play.
            seed: picks the episodes.

        Returns:
            Arrays [episodes]. "return" is the sum of the environment's own rewards. A cost limit adds the "cost", and
            whether that is one of the "violations". A fallback adds the share of the steps that were "takeovers".
        """
        rows = self._play_held_out(self._envs, policy, seed, check_integer("episodes", episodes, 1))
        found = {"return": np.array([row.reward for row in rows])}
        if self._cost_limit is not None:
            found["cost"] = np.array([row.cost for row in rows])
            found["violations"] = ~(found["cost"] <= self._cost_limit)  # NaN too
        if self._fallback is not None:
            found["takeovers"] = np.array([row.guard.takeovers / row.steps for row in rows if row.guard])
        return found

    def controller(self, policy: nn.Module) -> Controller:
        """A copy of `policy` as a function from an observation to an action, guarded by the fallback."""
        return Controller(policy, self._envs, self._fallback)

    def frames(self, policy: nn.Module, *, seed: int = 0) -> tuple[list[np.ndarray], float]:
        """Film the first episode that `measure` would play with this `policy` and `seed`.

        Returns:
            The pictures, each uint8 [height, width, 3], and how many of them make a second.
        """
        try:
            envs = Environments(partial(self._envs.make, render_mode="rgb_array"))
        except TypeError:
            envs = None
        if envs is None or "rgb_array" not in envs.first.metadata.get("render_modes", ()):
            raise InputError('this environment cannot be recorded, as it takes no render_mode="rgb_array"')
        frames: list[np.ndarray] = []
        with closing(envs):
            self._play_held_out(envs, policy, seed, 1, lambda _: frames.append(_picture(envs.first)))
        return frames, envs.first.metadata.get("render_fps", 30)

    def close(self) -> None:
        """Close the environments."""
        self._envs.close()

    def _guard(self) -> Guard | None:
        return None if self._fallback is None else Guard(self._fallback, self.action_space)

    def _start(self, envs: Environments, seeds: list[int]) -> list[Episode]:
        starts = zip(envs.copies(len(seeds)), seeds, strict=True)
        return [Episode(env, seed, self._guard(), self._cost_limit is not None) for env, seed in starts]

    def _play_held_out(
        self, envs: Environments, policy: nn.Module, seed: int, count: int, watch: Watcher | None = None
    ) -> list[Episode]:
        seeds, played = held_out_seeds(seed, count), []
        with evaluating(policy, Key(seed, Stream.HELD_OUT)):
            for first in range(0, count, _EVALUATED_TOGETHER):
                rows = self._start(envs, seeds[first : first + _EVALUATED_TOGETHER])
                rollout(policy, envs, rows, 1, self._own_limit, watch)
                played += rows
        if not (self._has_told_of_cut or all(row.has_ended for row in played)):
            self._has_told_of_cut = True
            logging.getLogger("seedwise").warning(
                f"seedwise: an evaluation was cut after {self._own_limit:,} steps, before its episode had ended, so "
                "its return is partial: wrap the environment in gymnasium.wrappers.TimeLimit to set its length"
            )
        return played


def held_out_seeds(seed: int, count: int) -> list[int]:
    words = Key(check_integer("seed", seed, 0, MAX_SEED), Stream.HELD_OUT, parameter=2).words(0, count)
    return [_SEEDS + int(word) % _SEEDS for word in words]


def _picture(env: Any) -> np.ndarray:
    try:
        return np.array(env.render())
    except Exception as error:
        raise InputError(
            f"the environment cannot render ({first_line(error)}). Without a display, MuJoCo needs MUJOCO_GL=egl "
            "or osmesa"
        ) from None
