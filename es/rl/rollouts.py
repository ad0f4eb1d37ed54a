"""A policy's return, as a loss for `Trainer`."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from es.core.errors import InputError, check_choice, check_integer, check_number
from es.core.members import from_members, member_numbers
from es.core.noise.philox import MAX_SEED, Key, Stream
from es.core.objectives import evaluating
from es.core.protocols import Objective, Occasion
from es.core.scopes import seeded
from es.data.sizes import build_sized, read_bias, without_biases
from es.rl.actions import Span, scale_of
from es.rl.actors import make_actor
from es.rl.controller import Controller
from es.rl.environments import Environments
from es.rl.policies import ActionScale, Policy
from es.rl.safety import Guard, Watch, ranked

_DEFAULT_STEP_LIMIT = 1000
_MAX_EPISODES = 4096
_EVALUATED_TOGETHER = 16
_SEEDS = 2**30  # Training takes seeds below this and evaluation the next as many, so evaluated episodes are fresh.
_log = logging.getLogger("seedwise")


class _Played(NamedTuple):
    returns: np.ndarray  # [members, episodes]
    costs: np.ndarray  # likewise
    takeovers: np.ndarray  # by slot, as shares of the steps
    was_cut: bool  # any of them


class Episodes(Objective):
    """`es.Trainer(strategy, es.Episodes("CartPole-v1"))` trains a policy. The strategy needs `maximize=True`.

    A worker steps a chunk of members together, with one policy call a time step.

    Args:
        env: a Gymnasium id, or a function that makes a new environment.
        episodes: for each member, in each generation. Their returns are averaged.
        max_steps: cuts training episodes short. An environment with no `TimeLimit` is always cut: by default at
            1,000 steps. If that cuts an evaluation, a notice says so.
        survival_bonus: taken off each step's reward while training, so that standing still does not pay.
        episode_seeds: "shared": all members of a generation play the same episodes, and so compare best.
            "pairs": each pair has its own, so that an update does not fit one start.
        cost_limit: the most that an episode's `info["cost"]` may add up to. One that is over it ranks below all others.
        fallback: the user's own controller, `fallback(observation)`, or a class with one instance for each episode. It
            acts where the policy's output is not finite, or its own `allows(observation, action)` refuses the action.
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
        self.episodes = check_integer("episodes", episodes, 1, _MAX_EPISODES)
        self.evaluations_per_member = self.episodes
        self._max_steps = None if max_steps is None else check_integer("max_steps", max_steps, 1)
        self._bonus = check_number("survival_bonus", survival_bonus, zero=True)
        self._by_pair = check_choice("episode_seeds", episode_seeds, ("shared", "pairs")) == "pairs"
        self._envs = Environments(env)
        self._cost_limit = None if cost_limit is None else check_number("cost_limit", cost_limit, zero=True)
        self.columns = () if cost_limit is None else ("reported",)
        self._returns: dict[int, float] = {}  # each member's latest mean
        self._fallback = fallback
        if fallback is not None:
            Guard(fallback, self._envs.action_space)  # refuses what cannot be called
        self._own_limit = self._envs.step_limit or self._max_steps or _DEFAULT_STEP_LIMIT
        self._told_of_cut = False
        self._span: Span | None = None  # during a first generation
        self.observation_space, self.action_space = self._envs.observation_space, self._envs.action_space

    def policy(self, model: str = "linear", *, normalise: bool | None = None, seed: int = 0) -> nn.Module:
        """A new built-in policy: "linear", "mlp" or "recurrent", with sizes as in "mlp:width=64,depth=2".

        "linear" has no bias and the others have, unless the name says "bias=true" or "bias=false".
        `normalise` starts it with an `ObservationNorm`. That is the default, unless observations are Discrete.
        Its outputs are in the environment's units, and start in the middle of the actions' bounds.
        """
        name = check_choice("policy", model.partition(":")[0], ("linear", "mlp", "recurrent"))
        inputs, normalise = (
            math.prod(self._envs.observation_shape),
            not self._envs.one_hot if normalise is None else normalise,
        )
        build = partial(Policy, inputs, self._envs.outputs, recurrent=name == "recurrent", normalise=normalise)
        sized, has_bias = read_bias(model, usually=name != "linear")
        with seeded(Key(check_integer("seed", seed, 0, MAX_SEED), Stream.MODEL)):
            if name == "linear":
                policy = build_sized(sized, partial(build, width=0, depth=0))
            else:
                policy = build_sized(sized, build, width=16, depth=1)
        centres, units = scale_of(self._envs.bounds)
        if centres.any() or (units != 1).any():
            policy.scale = ActionScale(centres, units).eval()
        return policy if has_bias else without_biases(policy)

    def precompute(self, model: Any, batch: Any, occasion: Occasion) -> Any:
        if occasion.step == 1 and self._span is not None:
            self._span.check()
        self._span = Span(self._envs.bounds) if occasion.step == 0 else None
        return batch

    def count_examples(self, batch: Any) -> int:
        return self.episodes

    def __call__(self, policy: nn.Module, batch: Any = None) -> torch.Tensor:
        """The training return of each episode. The seeds come from NumPy's global generator, which `Trainer` seeds."""
        if not isinstance(policy, nn.Module):
            raise InputError("a policy must be a torch module: build one with Episodes.policy()")
        pairs = [member // 2 if self._by_pair else 0 for member in member_numbers()]
        seeds = np.random.randint(_SEEDS, size=(pairs[-1] + 1, self.episodes))[pairs].tolist()
        limit = self._max_steps or self._own_limit
        returns, costs, *_ = self._play(self._envs, policy, seeds, limit, self._bonus, span=self._span)
        if self._cost_limit is not None:
            self._returns.update(zip(member_numbers(), returns.mean(1), strict=True))
            returns = ranked(returns, costs, self._cost_limit)
        return from_members(torch.from_numpy(returns))

    def measured(self, member: int) -> list[float]:
        return [self._returns[member]]

    def evaluate(self, policy: nn.Module, episodes: int = 20, *, seed: int = 0) -> np.ndarray:
        """The environment's own returns, in eval mode, on episodes that training never sees."""
        return self.measure(policy, episodes, seed=seed)["return"]

    def measure(self, policy: nn.Module, episodes: int = 20, *, seed: int = 0) -> dict[str, np.ndarray]:
        """For each of the same episodes, its "return". With a limit, also its "cost" and whether that is one of the
        "violations". With a fallback, also the share of its steps that were "takeovers".
        """
        seeds = _fresh_seeds(seed, check_integer("episodes", episodes, 1))
        groups = [seeds[start : start + _EVALUATED_TOGETHER] for start in range(0, len(seeds), _EVALUATED_TOGETHER)]
        with evaluating(policy, Key(seed, Stream.HELD_OUT)):
            played = [self._play_out(self._envs, policy, group) for group in groups]
        found = {"return": np.hstack([part.returns for part in played])[0]}
        if self._cost_limit is not None:
            found["cost"] = np.hstack([part.costs for part in played])[0]
            found["violations"] = ~(found["cost"] <= self._cost_limit)  # NaN too
        if self._fallback is not None:
            found["takeovers"] = np.hstack([part.takeovers for part in played])
        return found

    def controller(self, policy: nn.Module) -> Controller:
        """A copy of `policy` as a function from an observation to an action, guarded by the fallback."""
        return Controller(policy, self._envs, self._fallback)

    def frames(self, policy: nn.Module, *, seed: int = 0) -> tuple[list[np.ndarray], float]:
        """The pictures of `evaluate`'s first episode, and how many make a second."""
        try:
            envs = Environments(partial(self._envs.make, render_mode="rgb_array"))
        except TypeError:
            envs = None
        if envs is None or "rgb_array" not in envs.first().metadata.get("render_modes", ()):
            raise InputError('this environment cannot be recorded, as it takes no render_mode="rgb_array"')
        frames: list[np.ndarray] = []
        with closing(envs), evaluating(policy, Key(seed, Stream.HELD_OUT)):
            self._play_out(envs, policy, _fresh_seeds(seed, 1), lambda: frames.append(envs.picture()))
        return frames, envs.first().metadata.get("render_fps", 30)

    def _play_out(
        self, envs: Environments, policy: nn.Module, seeds: list[int], film: Callable[[], None] | None = None
    ) -> _Played:
        """With the environment's own return from each seed. An episode that has to be cut is reported, once."""
        played = self._play(envs, policy, [seeds], self._own_limit, 0.0, film)
        if played.was_cut and not self._told_of_cut:
            self._told_of_cut = True
            _log.warning(
                f"seedwise: an evaluation was cut after {self._own_limit:,} steps, before its episode had ended, so "
                "its return is partial: wrap the environment in gymnasium.wrappers.TimeLimit to set its length"
            )
        return played

    def _play(
        self,
        envs: Environments,
        policy: nn.Module,
        seeds: list[list[int]],
        limit: int,
        bonus: float,
        film: Callable[[], None] | None = None,
        span: Span | None = None,
    ) -> _Played:
        """Every member plays an episode from each of its seeds."""
        shape = len(seeds), len(seeds[0])
        actor = make_actor(policy, envs, *shape)
        starts = envs.reset([seed for own in seeds for seed in own])
        guards = [] if self._fallback is None else [Guard(self._fallback, envs.action_space) for _ in starts]
        watch = Watch(starts, guards, counts_costs=self._cost_limit is not None)
        is_watched = bool(guards) or self._cost_limit is not None

        observations = envs.stack(starts)
        returns = [0.0] * len(starts)
        running = list(range(len(starts)))
        for _ in range(limit):
            if film is not None:
                film()
            outputs = actor.act(running, observations)
            if span is not None:
                span.add(outputs)
            flat = outputs.ravel()
            if not guards and math.isnan(flat.dot(flat)):  # Such a member has failed. Many environments would raise.
                failed = np.isnan(outputs).any(1)
                for slot in itertools.compress(running, failed):
                    returns[slot] = math.nan
                running, outputs = list(itertools.compress(running, ~failed)), outputs[~failed]
            if running:
                observations, running = envs.step(running, outputs, returns, bonus, watch if is_watched else None)
            if not running:
                break
        actor.finish()
        takeovers = np.array([guard.takeovers / guard.steps for guard in guards])
        return _Played(np.reshape(returns, shape), watch.costs.reshape(shape), takeovers, bool(running))

    def close(self) -> None:
        """Close the environments."""
        self._envs.close()


def _fresh_seeds(seed: int, count: int) -> list[int]:
    words = Key(check_integer("seed", seed, 0, MAX_SEED), Stream.HELD_OUT, parameter=2).words(0, count)
    return [_SEEDS + int(word) % _SEEDS for word in words]
