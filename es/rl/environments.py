"""Copies of a Gymnasium environment, and the way between its spaces and a policy's arrays."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from es.core.errors import InputError, first_line


class Environments:
    """`env` is an id, or a function that makes a new environment. Copies are made as they are needed, and kept."""

    def __init__(self, env: str | Callable[..., Any]) -> None:
        try:
            import gymnasium as gym
        except ImportError:
            raise InputError("environments need Gymnasium: install the extra seedwise[gym]") from None
        if not (isinstance(env, str) or callable(env)):
            raise InputError(f"env must be an id or a function that makes an environment, not {type(env).__name__}")
        self.make = partial(_make, env) if isinstance(env, str) else env
        self.first = self.make()
        if not isinstance(self.first, gym.Env):
            raise InputError(f"expected a gymnasium.Env, not {type(self.first).__name__}")
        self._copies = [self.first]
        self.step_limit = _step_limit(self.first)
        self.action_space = self.first.action_space
        self.bounds = output_bounds(self.action_space)
        self.observation_space = space = self.first.observation_space
        if not space.is_np_flattenable:
            raise InputError(f"observations of the space {space} have no fixed size: add an observation wrapper")
        # A Box keeps its shape. Any other observation becomes a vector, whose discrete parts are one-hot.
        self._flatten = None if isinstance(space, gym.spaces.Box) else partial(gym.spaces.flatten, space)
        self.input_shape = (gym.spaces.flatdim(space),) if self._flatten else space.shape or (1,)
        self.has_discrete_observations = isinstance(space, gym.spaces.Discrete)
        self.has_discrete_actions = isinstance(self.action_space, gym.spaces.Discrete)

    def copies(self, count: int) -> list[Any]:
        while len(self._copies) < count:
            with ExitStack() as stack:
                if mujoco := sys.modules.get("mujoco"):  # It would repeat the first copy's warnings for each.
                    stack.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
                    mujoco.set_mju_user_warning(lambda _: None)
                copy = self.make()
            if copy is self.first:
                raise InputError("the function must make a new environment each time, not return the same one")
            self._copies.append(copy)
        return self._copies[:count]

    def inputs(self, observations: Sequence[Any]) -> np.ndarray:
        """What a policy is given: float64 [len(observations), *input_shape]."""
        rows = observations if self._flatten is None else list(map(self._flatten, observations))
        return np.array(rows, np.float64).reshape(len(rows), *self.input_shape)

    def actions(self, outputs: np.ndarray, allow_infinity: bool) -> Any:
        """An action for each row of a policy's outputs [rows, outputs], or None if the row has no valid one."""
        flat = outputs.ravel()
        if math.isfinite(flat.dot(flat)):  # A simulator pushes NumPy's code out of the cache, so each call is dear.
            return decode(self.action_space, outputs)
        is_valid = (~np.isnan(outputs) if allow_infinity else np.isfinite(outputs)).all(1)
        actions = decode(self.action_space, np.where(is_valid[:, None], outputs, 0))
        return [action if valid else None for action, valid in zip(actions, is_valid, strict=True)]

    def close(self) -> None:
        for env in self._copies:
            env.close()


def _make(name: str, **options: Any) -> Any:
    import gymnasium as gym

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
    import gymnasium as gym

    layer = env
    while isinstance(layer, gym.Wrapper):
        if isinstance(layer, gym.wrappers.TimeLimit):
            return int(layer._max_episode_steps)
        layer = layer.env
    return env.spec and env.spec.max_episode_steps


def output_bounds(space: Any) -> np.ndarray:
    """[outputs, 2]: the range to which each output of a policy for this action space is clipped."""
    from gymnasium import spaces

    if isinstance(space, spaces.Box):
        return np.column_stack([space.low.ravel(), space.high.ravel()]).astype(float)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return np.tile([-math.inf, math.inf], (spaces.flatdim(space), 1))
    if isinstance(space, spaces.Tuple | spaces.Dict):
        parts = space.values() if isinstance(space, spaces.Dict) else space
        return np.concatenate([np.empty((0, 2)), *map(output_bounds, parts)])
    raise InputError(f"actions of the space {space} have no fixed size: add an action wrapper")


def decode(space: Any, outputs: np.ndarray) -> Any:
    """From a policy's outputs [rows, outputs] to a sequence of actions. The parts of a space take them in turn."""
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return (outputs.argmax(1) + space.start).tolist()
    if isinstance(space, spaces.Box):
        values = np.minimum(np.maximum(outputs.reshape(-1, *space.shape), space.low), space.high)
        return (values if space.dtype.kind == "f" else values.round()).astype(space.dtype, copy=False)
    if isinstance(space, spaces.MultiBinary):
        return (outputs > 0).astype(space.dtype).reshape(-1, *space.shape)
    if isinstance(space, spaces.MultiDiscrete):
        highest = np.column_stack([scores.argmax(1) for scores in _split(outputs, space.nvec.ravel().tolist())])
        return (highest.reshape(-1, *space.shape) + space.start).astype(space.dtype)
    parts = space.values() if isinstance(space, spaces.Dict) else space
    actions = zip(*map(decode, parts, _split(outputs, list(map(spaces.flatdim, parts)))), strict=True)
    return [dict(zip(space, one, strict=True)) if isinstance(space, spaces.Dict) else one for one in actions]


def _split(outputs: np.ndarray, widths: list[int]) -> list[np.ndarray]:
    return [outputs[:, start:end] for start, end in itertools.pairwise([0, *itertools.accumulate(widths)])]
