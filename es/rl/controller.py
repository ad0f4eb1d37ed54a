"""A trained policy, as it is put to use."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from es.core.errors import TrainingError
from es.rl.actors import make_actor
from es.rl.conforming import check_observation
from es.rl.environments import Environments
from es.rl.safety import Guard, valid_actions


class Controller:
    """`controller(observation)` is the action, under the same guard as in training. `reset` begins an episode."""

    def __init__(self, policy: nn.Module, envs: Environments, fallback: Callable[..., Any] | None) -> None:
        self._policy = copy.deepcopy(policy).eval()
        self._envs = envs
        self._fallback = fallback
        self.reset()

    def reset(self) -> None:
        self._actor = make_actor(self._policy, self._envs, members=1, episodes=1)
        self._guard = None if self._fallback is None else Guard(self._fallback, self._envs.action_space)

    @property
    def takeovers(self) -> int:
        """How often the fallback has acted in this episode."""
        return 0 if self._guard is None else self._guard.takeovers

    def __call__(self, observation: Any) -> Any:
        check_observation(self._envs.observation_space, observation)
        with torch.no_grad():
            outputs = self._actor.act([0], self._envs.stack([observation]))
        (action,) = valid_actions(outputs, self._envs.decode)
        if self._guard is not None:
            return self._guard(observation, action)
        if action is None:
            raise TrainingError(f"the policy has no finite output for {observation!r:.200}, and no fallback")
        return action
