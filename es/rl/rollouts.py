"""The loop over time in which members play their episodes, and `Episodes`, which makes a loss of their returns."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from es.core.errors import InputError, check_choice, check_integer, check_number, first_line
from es.core.members import from_members, member_numbers
from es.core.noise.philox import MAX_SEED, Key, Stream
from es.core.protocols import Objective, Shortened, StepContext
from es.core.scopes import evaluating, seeded
from es.rl.actions import invalid_rows
from es.rl.actors import make_actor
from es.rl.environments import SEEDS, Batch, Environments
from es.rl.policies import ConvPolicy, build_policy
from es.rl.safety import Controller, Guard, OutputRange, cost_in, ranked
from es.rl.simulators import Measures, checked_measures

_DEFAULT_STEP_LIMIT = 1000
_MAX_EPISODES = 4096
_EVALUATED_TOGETHER = 16
_ATARI_FPS = 15
_NOISE_STEPS = 64  # time steps whose action noise is drawn at once
_REFERENCE_STEPS, _REFERENCE_GAP = 1024, 8  # of random play, and between two pictures of the reference batch
_PROBE = "probe"  # In place of a batch: no episode is played, and the loss is the policy's outputs for random inputs.
Watcher = Callable[[np.ndarray, np.ndarray], object]  # is shown each time step's inputs and outputs
Played = dict[str, np.ndarray]  # each episode's "return", "steps", "cost" and "takeovers", and whether it "is_cut"


def _action_noise(seeds: list[int], width: int, deviation: float) -> Iterator[np.ndarray]:
    """[rows, width] for each time step. Like its start, a row's noise follows from its seed alone."""
    distinct, rows = np.unique(seeds, return_inverse=True)
    generators = [np.random.default_rng([seed, 1]) for seed in distinct]  # The environment's own has the bare seed.
    while True:
        yield from np.stack([one.normal(0, deviation, (_NOISE_STEPS, width)) for one in generators], 1)[:, rows]


class Episodes(Objective):
    """A policy's return in a Gymnasium environment, as a loss for `Trainer`. The strategy needs `maximize=True`.

    Args:
        env: a Gymnasium id, or a function that makes a new environment.
        vector: in place of `env`, a function that makes a vector environment of so many rows: Gymnasium's, ALE's or
            EnvPool's.
        episodes: for each member, in each generation. Their returns are averaged.
        max_steps: cuts training episodes at so many time steps. If the environment has no `TimeLimit`, evaluations
            are cut too, with a warning, and the default is 1,000.
        survival_bonus: is taken off each step's reward in training, so that merely staying alive does not pay.
        episode_seeds: with "shared", all members of a generation play the same episodes, and so compare best.
            With "pairs", each pair has its own, so that an update does not fit one start. The default is "shared",
            but a vector environment that takes one seed for all its rows allows neither: each row has its own start.
        action_noise: the standard deviation of Gaussian noise that is added to the policy's outputs in training.
        cost_limit: the most that an episode's `info["cost"]` may add up to. One that is over it ranks below all others.
        fallback: your own controller: a function from an observation to an action, or a class that is instantiated
            for each episode. It acts where the policy's output is not finite, or where its own method
            `allows(observation, action)`, if it has one, returns false.
        measures: by name, functions `measure(so_far, observation, action, info)` that give a new number after each
            time step of an episode. Each starts at 0. They are averaged over episodes, as returns are.

    Attributes:
        observation_space: the environment's.
        action_space: the environment's.
    """

    is_reward = True
    has_example_losses = False
    runs_outside_torch = True

    def __init__(
        self,
        env: str | Callable[..., Any] | None = None,
        *,
        vector: Callable[[int], Any] | None = None,
        episodes: int = 1,
        max_steps: int | None = None,
        survival_bonus: float = 0.0,
        episode_seeds: str | None = None,
        action_noise: float = 0.0,
        cost_limit: float | None = None,
        fallback: Callable[..., Any] | None = None,
        measures: Measures | None = None,
    ) -> None:
        self.episodes = self.evaluations_per_member = check_integer("episodes", episodes, 1, _MAX_EPISODES)
        self._max_steps = None if max_steps is None else check_integer("max_steps", max_steps, 1)
        self._bonus = check_number("survival_bonus", survival_bonus, zero=True)
        self._noise = check_number("action_noise", action_noise, zero=True)
        self._by_pair = check_choice("episode_seeds", episode_seeds or "shared", ("shared", "pairs")) == "pairs"
        self._cost_limit = None if cost_limit is None else check_number("cost_limit", cost_limit, zero=True)
        if (env is None) == (vector is None):
            raise InputError("give Episodes either env or vector")
        self.measures = checked_measures(measures)
        if vector is not None and (cost_limit is not None or fallback is not None or self.measures):
            raise InputError("a cost limit, a fallback or a measure needs single environments, and not a vector one")
        self.environments = envs = Environments(env if vector is None else vector, is_vector=vector is not None)
        if episode_seeds is not None and envs.seed_form is None:
            raise InputError(
                "this vector environment takes one seed for all its rows, so members cannot share their starts: leave "
                'episode_seeds out, or make it with vectorization_mode="sync"'
            )
        self._batch, self._fallback = envs.batch(), fallback
        if envs.is_atari:  # ALE reports a leak if an emulator is left when Python ends.
            weakref.finalize(self, self._batch.close)
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self._guards(1)  # refuses a fallback that cannot be called
        self._own_limit = envs.step_limit or self._max_steps or _DEFAULT_STEP_LIMIT
        self.training_limit = self._max_steps or self._own_limit
        self.columns = ("env_steps", *self.measures, *["reported"] * (cost_limit is not None))
        self._measured: dict[int, list[float]] = {}  # by member. Its mean return is reported whatever its cost.
        self._first_outputs: OutputRange | None = None  # during a first generation
        self._has_told_of_cut = False

    def policy(self, model: str = "linear", *, normalise: bool | None = None, seed: int = 0) -> nn.Module:
        """A new built-in policy. Its outputs are in the environment's units, and start in the middle of their bounds.

        Args:
            model: "linear", "mlp", "recurrent" or "cnn", with sizes as in "mlp:width=64,depth=2". "linear" has no bias
                and the others have, unless the name says "bias=true" or "bias=false". "mlp" and "recurrent" take
                "activation=relu" in place of tanh.
            normalise: begin with an `ObservationNorm`, or for "cnn" use virtual batch norm. That is the default,
                unless observations are Discrete.
            seed: of the initial weights, and of the random play that gives "cnn" its reference batch.
        """
        normalise = not self.environments.has_discrete_observations if normalise is None else normalise
        with seeded(Key(check_integer("seed", seed, 0, MAX_SEED), Stream.MODEL)):
            policy, seen = build_policy(model, self.environments, normalise), list[np.ndarray]()
            if isinstance(policy, ConvPolicy) and normalise:
                while left := _REFERENCE_STEPS - len(seen):  # Its outputs are still constant, so noise is random play.
                    seeds = [np.random.randint(SEEDS)]
                    self._rollout(policy, self._batch, seeds, 1, left, lambda inputs, _: seen.append(inputs), 1.0)
                policy.reference.register_buffer("pictures", torch.tensor(np.concatenate(seen[::_REFERENCE_GAP])))
        return policy

    def precompute(self, model: Any, batch: Any, context: StepContext) -> Any:
        if context.step == 1 and self._first_outputs is not None:
            self._first_outputs.check()
        self._first_outputs = OutputRange(self.environments.bounds) if context.step == 0 else None
        return batch

    def count_examples(self, batch: Any) -> int:
        return self.episodes

    def shortened(self, model: Any, batch: Any) -> Shortened:
        """Games are too long to play for a check, and rows that have one seed between them cannot be played alone."""
        needs_probe = isinstance(model, ConvPolicy) or self.environments.seed_form is None
        return Shortened(_PROBE, _PROBE) if needs_probe else Shortened(batch, batch)

    def __call__(self, policy: nn.Module, batch: Any = None) -> torch.Tensor:
        """The training return of each episode. The seeds come from NumPy's global generator, which `Trainer` seeds."""
        if not isinstance(policy, nn.Module):
            raise InputError("a policy must be a torch module: build one with Episodes.policy()")
        members, envs = member_numbers(), self.environments
        if batch is _PROBE:
            actor, rows = make_actor(policy, envs, len(members), self.episodes), np.arange(len(members) * self.episodes)
            outputs = [actor.act(rows, x.repeat(len(rows), 0)) for x in np.random.random((4, 1, *envs.input_shape))]
            return from_members(torch.from_numpy(np.hstack(outputs).reshape(len(members), -1)))
        groups = np.array(members)  # whose members have the same seeds
        if envs.seed_form:
            groups = groups // 2 if self._by_pair else 0 * groups
        seeds = np.random.randint(SEEDS, size=(groups[-1] + 1, self.episodes))[groups].ravel().tolist()
        watch = None if self._first_outputs is None else self._first_outputs.add
        played = self._rollout(policy, self._batch, seeds, len(members), self.training_limit, watch, self._noise)
        returns, steps, costs = (played[name].reshape(len(members), -1) for name in ("return", "steps", "cost"))
        returns = returns - self._bonus * steps
        own = (played[name].reshape(len(members), -1).mean(1) for name in self.measures)
        measured = np.column_stack([steps.sum(1), *own, returns.mean(1)])[:, : len(self.columns)]
        self._measured.update(zip(members, measured.tolist(), strict=True))
        if self._cost_limit is not None:
            returns = ranked(returns, costs, self._cost_limit)
        return from_members(torch.from_numpy(returns))

    def measured(self, member: int) -> list[float]:
        return self._measured[member]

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
            Each of the `measures` has its own name.
        """
        played = self._play_held_out(self._batch, policy, seed, check_integer("episodes", episodes, 1))
        found = {name: played[name] for name in ("return", *self.measures)}
        if self._cost_limit is not None:
            found |= {"cost": played["cost"], "violations": ~(played["cost"] <= self._cost_limit)}  # NaN too
        if self._fallback is not None:
            found["takeovers"] = played["takeovers"] / played["steps"]
        return found

    def controller(self, policy: nn.Module) -> Controller:
        """A copy of `policy` as a function from an observation to an action, guarded by the fallback."""
        return Controller(policy, self.environments, self._fallback)

    def frames(self, policy: nn.Module, *, seed: int = 0) -> tuple[list[np.ndarray], float]:
        """Film the first episode that `measure` would play with this `policy` and `seed`.

        Returns:
            The pictures, each uint8 [height, width, 3], and how many of them make a second.
        """
        frames: list[np.ndarray] = []
        if self.environments.is_atari:  # It cannot render, so this is the newest frame that the policy sees.
            self._play_held_out(self._batch, policy, seed, 1, lambda inputs, _: frames.append(inputs[0, -1].copy()))
            return [frame if frame.ndim == 3 else np.dstack([frame] * 3) for frame in frames], _ATARI_FPS
        if self.environments.is_vector:
            raise InputError("a vector environment cannot be recorded: film the policy in Episodes of a single one")
        try:
            envs = Environments(partial(self.environments.make, render_mode="rgb_array"))
        except TypeError:
            envs = None
        if envs is None or "rgb_array" not in envs.render_modes:
            raise InputError('this environment cannot be recorded, as it takes no render_mode="rgb_array"')
        with closing(envs.batch()) as batch:
            self._play_held_out(batch, policy, seed, 1, lambda *_: frames.append(_picture(batch.copies[0])))
            return frames, batch.copies[0].metadata.get("render_fps", 30)

    def close(self) -> None:
        """Close the environments."""
        self._batch.close()

    def _guards(self, count: int) -> list[Guard]:
        return [] if self._fallback is None else [Guard(self._fallback, self.action_space) for _ in range(count)]

    def _rollout(
        self,
        policy: nn.Module,
        batch: Batch,
        seeds: list[int],
        members: int,
        limit: int,
        watch: Watcher | None,
        deviation: float = 0.0,
    ) -> Played:
        """Play up to `limit` time steps, and drop each row as it ends. `seeds` has each member's episodes in turn."""
        envs, count = self.environments, len(seeds)
        actor, guards = make_actor(policy, envs, members, count // members), self._guards(count)
        noise = _action_noise(seeds, len(envs.bounds), deviation)
        returns, steps, costs = np.zeros(count), np.full(count, limit), np.zeros(count)
        running, sums = np.arange(count), np.zeros(count)  # the rows that have not ended, and their rewards so far
        inputs, own = batch.reset(seeds), {name: np.zeros(count) for name in self.measures}
        for step in range(1, limit + 1):
            outputs = actor.act(running, inputs)
            if watch is not None:
                watch(inputs, outputs)
            if deviation:
                outputs = outputs + next(noise)[running]
            is_invalid = invalid_rows(outputs, allow_infinity=not guards)
            actions = envs.actions(outputs if is_invalid is None else np.where(is_invalid[:, None], 0, outputs))
            if guards:
                actions = [
                    guards[row](batch.observations[at], None if is_invalid is not None and is_invalid[at] else action)
                    for at, (row, action) in enumerate(zip(running, actions, strict=True))
                ]
            inputs, rewards, has_ended = batch.act(actions)
            sums += rewards
            if is_invalid is not None and not guards:  # The member has failed. Many environments would raise on NaN.
                sums[is_invalid], has_ended = np.nan, is_invalid if has_ended is None else has_ended | is_invalid
            if self._cost_limit is not None:
                costs[running] += list(map(cost_in, batch.infos))
            for name, measure in self.measures.items():
                after = zip(own[name][running].tolist(), batch.observations, actions, batch.infos, strict=True)
                own[name][running] = [_one_number(name, measure(*arguments)) for arguments in after]
            if has_ended is not None and has_ended.any():
                returns[running], steps[running[has_ended]] = sums, step
                kept = np.flatnonzero(~has_ended)
                running, sums, inputs = running[kept], sums[kept], inputs.take(kept, 0)
                if not len(kept):
                    break
                batch.keep(kept)
        actor.flush()
        returns[running], is_cut = sums, np.isin(np.arange(count), running)
        takeovers = np.array([guard.takeovers for guard in guards])
        return {"return": returns, "steps": steps, "cost": costs, "takeovers": takeovers, "is_cut": is_cut} | own

    def _play_held_out(
        self, batch: Batch, policy: nn.Module, seed: int, count: int, watch: Watcher | None = None
    ) -> Played:
        seeds = held_out_seeds(seed, count)
        groups = (seeds[first : first + _EVALUATED_TOGETHER] for first in range(0, count, _EVALUATED_TOGETHER))
        with evaluating(policy, Key(seed, Stream.HELD_OUT)):
            parts = [self._rollout(policy, batch, group, 1, self._own_limit, watch) for group in groups]
        played = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if played["is_cut"].any() and not self._has_told_of_cut:
            self._has_told_of_cut = True
            logging.getLogger("seedwise").warning(
                f"seedwise: an evaluation was cut after {self._own_limit:,} steps, before its episode had ended, so "
                "its return is partial: wrap the environment in gymnasium.wrappers.TimeLimit to set its length"
            )
        return played


def _one_number(name: str, value: Any) -> float:
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise InputError(f"the measure {name!r} must give one number, not {value!r:.100}") from None


def held_out_seeds(seed: int, count: int) -> list[int]:
    words = Key(check_integer("seed", seed, 0, MAX_SEED), Stream.HELD_OUT, parameter=2).words(0, count)
    return [SEEDS + int(word) % SEEDS for word in words]


def _picture(env: Any) -> np.ndarray:
    try:
        return np.array(env.render())
    except Exception as error:
        raise InputError(
            f"the environment cannot render ({first_line(error)}). Without a display, MuJoCo needs MUJOCO_GL=egl "
            "or osmesa"
        ) from None
