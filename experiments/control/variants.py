"""Two tasks that are said to harm policy gradients and not ES (Salimans et al. 2017)."""

from __future__ import annotations

from typing import Any

import gymnasium as gym

FINER = 10


class PaidAtTheEnd(gym.Wrapper):
    """An episode's last step pays its whole return, and the other steps pay nothing."""

    def reset(self, **options: Any) -> Any:
        self._owed = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._owed += float(reward)
        # The time limit is a true end too. Otherwise PPO would add the value of a future that has no reward left.
        has_ended = terminated or truncated
        return observation, self._owed if has_ended else 0.0, has_ended, False, info


def delayed_hopper() -> gym.Env:
    return PaidAtTheEnd(gym.make("Hopper-v5", disable_env_checker=True))


def fine_cheetah() -> gym.Env:
    """HalfCheetah with ten times the decisions, in the same 50 simulated seconds and for the same total reward.

    A decision lasts 5 ms and is one step of the physics. HalfCheetah's own lasts 50 ms, and is five steps.
    """
    usual: Any = gym.make("HalfCheetah-v5")
    steps, seconds = usual.spec.max_episode_steps * FINER, usual.unwrapped.dt / FINER
    env: Any = gym.make("HalfCheetah-v5", frame_skip=1, max_episode_steps=steps, disable_env_checker=True)
    env.unwrapped.model.opt.timestep = seconds
    return gym.wrappers.TransformReward(env, lambda reward: reward / FINER)
