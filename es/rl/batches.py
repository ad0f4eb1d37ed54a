"""Episodes that are stepped together, a row each: in copies of one environment, in a vector environment, in EnvPool."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from es.core.errors import InputError

if TYPE_CHECKING:
    from es.rl.environments import Environments

Stepped = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]  # a policy's inputs, rewards, terminated, truncated


class Batch(ABC):
    """Arguments and results have an entry for each row that is kept. Environments are made as they are needed."""

    observations: Any  # the latest, in the environment's own form

    def __init__(self, envs: Environments) -> None:
        self._envs = envs
        self._made: dict[int, Any] = {}

    @abstractmethod
    def reset(self, seeds: list[int]) -> np.ndarray:
        """Begin an episode for each seed, and return a policy's inputs."""

    @abstractmethod
    def act(self, actions: Any) -> Stepped:
        """Take a time step. A row that ends gives its last observation, and must then be dropped or restarted."""

    def step(self, outputs: np.ndarray) -> Stepped:
        """The same from a policy's outputs."""
        return self.act(self._envs.actions(outputs))

    @abstractmethod
    def costs(self) -> np.ndarray:
        """The last time step's `info["cost"]`."""

    @abstractmethod
    def keep(self, rows: np.ndarray) -> None:
        """Drop all rows but these."""

    def restart(self, rows: np.ndarray, seeds: list[int]) -> np.ndarray:
        """`reset` for some of the rows."""
        raise InputError("the episodes of a vector environment cannot be restarted one by one: give a single one")

    def close(self) -> None:
        while self._made:
            self._made.popitem()[1].close()


class Copies(Batch):
    """Each row has an environment of its own."""

    def reset(self, seeds: list[int]) -> np.ndarray:
        for row in range(len(self._made), len(seeds)):
            with ExitStack() as stack:
                if mujoco := sys.modules.get("mujoco"):  # It would repeat the first copy's warnings for each.
                    stack.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
                    mujoco.set_mju_user_warning(lambda _: None)
                copy = self._envs.make()
            if copy is self._made.get(0):
                raise InputError("the function must make a new environment each time, not return the same one")
            self._made[row] = copy
        self.running = [self._made[row] for row in range(len(seeds))]
        self.observations = [None] * len(seeds)
        return self.restart(np.arange(len(seeds)), seeds)

    def restart(self, rows: np.ndarray, seeds: list[int]) -> np.ndarray:
        for row, seed in zip(rows, seeds, strict=True):
            self.observations[row] = self.running[row].reset(seed=seed)[0]
        return self._envs.inputs([self.observations[row] for row in rows])

    def act(self, actions: Any) -> Stepped:
        results = [env.step(action) for env, action in zip(self.running, actions, strict=True)]
        observations, rewards, terminated, truncated, self._infos = zip(*results, strict=True)
        self.observations = list(observations)
        paid = np.array([float(reward.item() if isinstance(reward, np.ndarray) else reward) for reward in rewards])
        ends = np.fromiter(map(bool, terminated + truncated), bool)
        return self._envs.inputs(observations), paid, ends[: len(paid)], ends[len(paid) :]

    def costs(self) -> np.ndarray:
        for info in self._infos:
            if "cost" not in info:
                raise InputError(f'a cost limit needs info["cost"] from every step, and this one has only {list(info)}')
        return np.array([np.asarray(info["cost"]).item() for info in self._infos], float)

    def keep(self, rows: np.ndarray) -> None:
        self.running = [self.running[row] for row in rows]
        self.observations = [self.observations[row] for row in rows]


class Vector(Batch):
    """A vector environment steps all its rows. Those that were dropped repeat their last action, and are ignored."""

    def reset(self, seeds: list[int]) -> np.ndarray:
        from gymnasium.vector.utils import create_empty_array

        count = len(seeds)
        self._env, observations = self._begin(seeds)
        mode = self._env.metadata.get("autoreset_mode")
        self._resets_itself = getattr(mode, "value", mode) != "Disabled"
        self._rows = np.arange(count)  # where the rows that are kept lie in the environment's results
        actions = create_empty_array(self._envs.action_space, count)
        self._actions = actions if isinstance(actions, np.ndarray) else np.empty(count, object)
        return self._observe(observations)

    def _begin(self, seeds: list[int]) -> tuple[Any, Any]:
        """The environment for so many rows, and its first observations."""
        if (count := len(seeds)) not in self._made:
            env = self._envs.make(count)
            if (size := getattr(env.unwrapped, "batch_size", env.num_envs)) != count:
                raise InputError(f"vector({count}) must step {count} environments at once, and not {size}")
            self._made[count] = env
        form = self._envs.seed_form
        return self._made[count], self._made[count].reset(seed=form(seeds) if form else seeds[0])[0]

    def _observe(self, observations: Any) -> np.ndarray:
        if isinstance(observations, dict | tuple):
            from gymnasium.vector.utils import batch_space, iterate

            each = list(iterate(batch_space(self._envs.observation_space, 1), observations))
            self.observations = [each[row] for row in self._rows]
        else:
            self.observations = np.asarray(observations).take(self._rows, 0)
        return self._envs.inputs(self.observations)

    def act(self, actions: Any) -> Stepped:
        observations, *results, self._info = self._send(actions)
        inputs = self._observe(observations)
        rewards, terminated, truncated = (np.asarray(result).take(self._rows) for result in results)
        if not self._resets_itself and (has_ended := np.logical_or(*results[1:])).any():
            self._env.reset(options={"reset_mask": has_ended})
        return inputs, rewards, terminated, truncated

    def _send(self, actions: Any) -> Any:
        if self._actions.dtype != object:
            self._actions[self._rows] = actions
            return self._env.step(self._actions.copy())
        from gymnasium.vector.utils import concatenate, create_empty_array

        self._actions[self._rows] = np.fromiter(actions, object)
        space = self._envs.action_space
        return self._env.step(concatenate(space, self._actions, create_empty_array(space, len(self._actions))))

    def costs(self) -> np.ndarray:
        """Gymnasium casts all rows' costs to the type of the first, so an integer may be what is left of a fraction."""
        costs, is_known = np.zeros(len(self._actions)), np.zeros(len(self._actions), bool)
        for info in (self._info, self._info.get("final_info", {})):  # The latter if a row restarts in the same step.
            if "cost" in info and info["cost"].dtype.kind == "f":
                costs = np.where(has_cost := info.get("_cost", True), info["cost"].ravel(), costs)
                is_known |= has_cost
        if not is_known[self._rows].all():
            raise InputError('a cost limit needs info["cost"] from every step, and in a vector environment as a float')
        return costs.take(self._rows)

    def keep(self, rows: np.ndarray) -> None:
        self._rows, observations = self._rows[rows], self.observations
        is_list = isinstance(observations, list)
        self.observations = [observations[row] for row in rows] if is_list else observations.take(rows, 0)


class Pool(Vector):
    """EnvPool takes its seeds only when it is made, so each `reset` makes one. It can step just some of its rows."""

    def _begin(self, seeds: list[int]) -> tuple[Any, Any]:
        if not self._made:
            self._made[0] = self._envs.make(1)
        like, count = self._made[0], len(seeds)
        config = like.config | {"num_envs": count, "batch_size": count, "env_seed": seeds}
        pool = type(like)(type(like.spec)(like.spec.gen_config(**config)))
        self._ids = np.arange(count)
        return pool, pool.reset()[0]

    def _send(self, actions: Any) -> Any:
        return self._env.step(np.asarray(actions), self._ids)

    def keep(self, rows: np.ndarray) -> None:
        super().keep(rows)
        self._ids, self._rows = self._ids[rows], np.arange(len(rows))
        self._actions = self._actions[rows]
