"""Copies of a Gymnasium environment, stepped together."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from es.core.errors import InputError, first_line
from es.rl.actions import decoder_of
from es.rl.safety import Watch


def _gymnasium() -> Any:
    try:
        import gymnasium
    except ImportError:
        raise InputError("environments need Gymnasium: install the extra seedwise[gym]") from None
    return gymnasium


def _make(name: str, **options: Any) -> Any:
    gym = _gymnasium()
    try:
        return gym.make(name, disable_env_checker=True, **options)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise InputError(f"environment {name} needs a package that is not installed: {first_line(error)}") from None
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        raise InputError(
            f"unknown environment {name}: {first_line(error).strip()} If it comes from another package, install that "
            f"and write PACKAGE:{name.rpartition(':')[2]}"
        ) from None
    except gym.error.Error as error:
        raise InputError(f"cannot make environment {name}: {first_line(error)}") from None


def _step_limit(env: Any) -> int | None:
    """That of the outermost TimeLimit. Only a registered environment has a spec to say it."""
    gym = _gymnasium()
    layer = env
    while isinstance(layer, gym.Wrapper):
        if isinstance(layer, gym.wrappers.TimeLimit):
            return int(layer._max_episode_steps)
        layer = layer.env
    limit: int | None = env.spec and env.spec.max_episode_steps
    return limit


@contextmanager
def _without_repeated_warnings() -> Iterator[None]:
    """MuJoCo prints what it thinks of a model for every copy. The first has said it."""
    mujoco = sys.modules.get("mujoco")
    if mujoco is None:
        yield
        return
    previous = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous)


class Environments:
    """`env` is an id, or a function that makes a new environment. Copies are made as they are needed, and kept.

    A Box observation keeps its shape. Any other is flattened into a vector, with discrete parts one-hot.
    """

    def __init__(self, env: str | Callable[..., Any]) -> None:
        gym = _gymnasium()
        if not (isinstance(env, str) or callable(env)):
            raise InputError(f"env must be an id or a function that makes an environment, not {type(env).__name__}")
        self.make = partial(_make, env) if isinstance(env, str) else env
        self._copies = [first := self.make()]
        if not isinstance(first, gym.Env):
            raise InputError(f"expected a gymnasium.Env, not {type(first).__name__}")
        self.observation_space, self.action_space = observed, actions = first.observation_space, first.action_space
        self.step_limit = _step_limit(first)
        self.discrete = isinstance(actions, gym.spaces.Discrete)
        self.bounds, self.decode = decoder_of(actions)
        self.outputs = len(self.bounds)
        if not observed.is_np_flattenable:
            raise InputError(f"observations of the space {observed} have no fixed size: add an observation wrapper")
        boxed = isinstance(observed, gym.spaces.Box)
        self._flatten = None if boxed else partial(gym.spaces.flatten, observed)
        self.observation_shape: tuple[int, ...] = (observed.shape or (1,)) if boxed else (gym.spaces.flatdim(observed),)
        self.one_hot = isinstance(observed, gym.spaces.Discrete)

    def reset(self, seeds: list[int]) -> list[Any]:
        """Start an episode in each of the first copies, and give their observations."""
        while len(self._copies) < len(seeds):
            with _without_repeated_warnings():
                copy = self.make()
            if copy is self._copies[0]:
                raise InputError("the function must make a new environment each time, not return the same one")
            self._copies.append(copy)
        return [env.reset(seed=seed)[0] for env, seed in zip(self._copies, seeds, strict=False)]

    def step(
        self, running: list[int], outputs: np.ndarray, returns: list[float], bonus: float, watch: Watch | None
    ) -> tuple[np.ndarray, list[int]]:
        """Step the copies `running` by a policy's outputs [len(running), outputs], and add to their `returns`.

        Gives the observations of the copies that go on, and their numbers. A simulator pushes NumPy's code out of the
        cache, so that each call of it costs microseconds, and plain Python is quicker.
        """
        copies, observations, going = self._copies, [], []
        actions = self.decode(outputs) if watch is None else watch.actions(running, outputs, self.decode)
        for slot, action in zip(running, actions, strict=True):
            observation, reward, terminated, truncated, info = copies[slot].step(action)
            if watch is not None:
                watch.note(slot, observation, info)
            returns[slot] += float(reward.item() if isinstance(reward, np.ndarray) else reward) - bonus
            if not (terminated or truncated):
                observations.append(observation)
                going.append(slot)
        return self.stack(observations), going

    def stack(self, observations: Any) -> np.ndarray:
        """float64 [len(observations), *observation_shape]."""
        rows = observations if self._flatten is None else [self._flatten(item) for item in observations]
        return np.array(rows, np.float64).reshape(len(rows), *self.observation_shape)

    def first(self) -> Any:
        return self._copies[0]

    def picture(self) -> np.ndarray:
        """What the first copy shows: uint8 [height, width, 3]."""
        try:
            return np.array(self.first().render())
        except Exception as error:
            raise InputError(
                f"the environment cannot render ({first_line(error)}). Without a display, MuJoCo needs MUJOCO_GL=egl "
                "or osmesa"
            ) from None

    def close(self) -> None:
        for env in self._copies:
            env.close()
