"""Atari's games with the usual preprocessing. Unlike the rest of this package, it imports Gymnasium at once."""

from __future__ import annotations

from typing import Any

import ale_py
import gymnasium as gym
import numpy as np

from es.core.errors import InputError, first_line

_FRAMES_PER_SECOND, _FRAMES_PER_STEP, _MOST_FRAMES = 60, 4, 108_000
gym.register_envs(ale_py)


class _Game(gym.Env[np.ndarray, int]):
    """ALE's vector environment does the preprocessing. It has one row, as a larger one cannot drop those that end."""

    def __init__(self, name: str) -> None:
        self._env = gym.make_vec(name, 1, num_threads=1, reward_clipping=False)
        self.observation_space, self.action_space = self._env.single_observation_space, self._env.single_action_space
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": _FRAMES_PER_SECOND / _FRAMES_PER_STEP}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        (self._frames,), _ = self._env.reset(seed=seed)
        return self._frames, {}

    def step(self, action: int) -> Any:
        frames, rewards, terminated, truncated, _ = self._env.step(np.array([action]))
        self._frames = frames[0]
        return self._frames, rewards[0], terminated[0], truncated[0], {}

    def render(self) -> Any:
        """The newest of the grey frames that the policy sees."""
        return self._frames[-1, :, :, None].repeat(3, 2)


def make_game(name: str, render_mode: str | None = None) -> gym.Env[Any, Any]:
    """`name` is ALE/GAME-v5. It renders in any mode."""
    try:
        return gym.wrappers.TimeLimit(_Game(name), _MOST_FRAMES // _FRAMES_PER_STEP)
    except gym.error.Error as error:
        raise InputError(f"unknown game {name}: {first_line(error)}") from None
