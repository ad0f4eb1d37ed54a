"""What is known of a Gymnasium environment, and the way between its spaces and a policy's arrays."""

from __future__ import annotations

import copy
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from es.core.errors import InputError, first_line
from es.rl.batches import Batch, Copies, Pool, Vector

SEEDS = 2**30  # Training takes seeds below this and evaluation the next as many, so evaluated episodes are fresh.
_ATARI_FRAMES = 108_000  # after which ALE ends an episode itself


class Environments:
    """`env` is an id, or a function that makes a new environment. If it `is_vector`, the function takes a count.

    Attributes:
        seed_form: turns the rows' seeds into what `reset` takes. None if it takes only one seed for all rows.
    """

    def __init__(self, env: str | Callable[..., Any], is_vector: bool = False) -> None:
        try:
            import gymnasium as gym
        except ImportError:
            raise InputError("environments need Gymnasium: install the extra seedwise[gym]") from None
        if is_vector and not callable(env):
            raise InputError(f"vector must be a function from a count to an environment, not {type(env).__name__}")
        if not (isinstance(env, str) or callable(env)):
            raise InputError(f"env must be an id or a function that makes an environment, not {type(env).__name__}")
        self.make, self.is_vector = partial(_make, env) if isinstance(env, str) else env, is_vector
        first = self.make(1) if is_vector else self.make()
        if is_vector != isinstance(first, gym.vector.VectorEnv) or not (is_vector or isinstance(first, gym.Env)):
            raise InputError(f"env must make a gymnasium.Env and vector a VectorEnv, not {type(first).__name__}")
        with closing(first):
            kind, self.seed_form, self.step_limit = _vector_form(first) if is_vector else (Copies, list, _limit(first))
        self._kind: type[Batch] = kind
        self.metadata = first.metadata
        self.action_space = first.single_action_space if is_vector else first.action_space
        self.bounds = output_bounds(self.action_space)
        self.observation_space = space = first.single_observation_space if is_vector else first.observation_space
        if not space.is_np_flattenable:
            raise InputError(f"observations of the space {space} have no fixed size: add an observation wrapper")
        # A Box keeps its shape. Any other observation becomes a vector, whose discrete parts are one-hot.
        self._flatten = None if isinstance(space, gym.spaces.Box) else partial(gym.spaces.flatten, space)
        self.input_shape = (gym.spaces.flatdim(space),) if self._flatten else space.shape or (1,)
        self.has_bytes = space.dtype == np.uint8 and not self._flatten  # as pictures have
        self.has_discrete_observations = isinstance(space, gym.spaces.Discrete)
        self.has_discrete_actions = isinstance(self.action_space, gym.spaces.Discrete)

    def batch(self) -> Batch:
        """A new one, which the caller must close."""
        return self._kind(self)

    def inputs(self, observations: Sequence[Any]) -> np.ndarray:
        """What a policy is given: [len(observations), *input_shape]. It is float64, unless the space holds bytes."""
        rows = observations if self._flatten is None else list(map(self._flatten, observations))
        return np.array(rows, None if self.has_bytes else np.float64).reshape(len(rows), *self.input_shape)

    def actions(self, outputs: np.ndarray) -> Any:
        """An action for each row of a policy's outputs [rows, outputs]."""
        if self.is_vector and self.has_discrete_actions:  # It wants them in an array.
            return outputs.argmax(1) + self.action_space.start
        return decode(self.action_space, outputs)

    def sample(self, count: int, seed: int, every: int = 1) -> np.ndarray:
        """[count, *input_shape]: the inputs at `every` so many time steps of random play."""
        space, seen, has_ended = copy.deepcopy(self.action_space), [], True
        space.seed(seed)
        with closing(self.batch()) as batch:
            for _ in range(count * every):
                if has_ended:
                    batch.reset([int(space.np_random.integers(SEEDS))])
                inputs, _, terminated, truncated = batch.act([space.sample()])
                has_ended = terminated[0] or truncated[0]
                seen.append(inputs)
        return np.concatenate(seen[every - 1 :: every])


def invalid_rows(outputs: np.ndarray, allow_infinity: bool) -> np.ndarray | None:
    """[rows]: whether the outputs give no valid action. None is the quick answer, if all do."""
    flat = outputs.ravel("K")
    if math.isfinite(flat.dot(flat)):  # A simulator pushes NumPy's code out of the cache, so each call is dear.
        return None
    return np.asarray((np.isnan(outputs) if allow_infinity else ~np.isfinite(outputs)).any(1))


def _vector_form(env: Any) -> tuple[type[Batch], Callable[[list[int]], Any] | None, int | None]:
    """The kind of batch that steps it, the form of its seeds, and its step limit."""
    import gymnasium as gym

    core = env.unwrapped
    if isinstance(core, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv):
        with closing(core.env_fns[0]()) as single:
            return Vector, list, _limit(single)
    if (ale := sys.modules.get("ale_py.vector_env")) and isinstance(core, ale.AtariVectorEnv):
        return Vector, np.array, _ATARI_FRAMES
    if (pools := sys.modules.get("envpool.python.envpool")) and isinstance(core, pools.EnvPoolMixin):
        if core is not env:
            raise InputError("an EnvPool is made again for new seeds, which would lose its wrappers: give it bare")
        return Pool, list, core.config["max_episode_steps"]
    return Vector, None, getattr(core, "max_episode_steps", None) or (core.spec and core.spec.max_episode_steps)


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


def _limit(env: Any) -> int | None:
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
