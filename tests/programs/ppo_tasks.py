"""Small environments and simulators for PPO."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import es


class Match(gym.Env):
    """Each time step shows a sign, and pays for an action that has it. `score` is an action as numbers from -1 to 1."""

    def __init__(self, action_space, score, observation_space=None):
        self.action_space, self.score = action_space, score
        self.observation_space = observation_space or spaces.Box(-50, 150, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.observe(), {}

    def observe(self):
        self.sign, space = self.np_random.choice([-1, 1]), self.observation_space
        return space.high if self.sign > 0 else space.low

    def step(self, action):
        assert self.action_space.contains(action)
        reward, self.age = float(self.sign * np.mean(self.score(action))), self.age + 1
        return self.observe(), reward, self.age == 4, False, {}


def discrete():
    return Match(spaces.Discrete(2, start=5), lambda action: 2 * action - 11)


def box():
    return Match(spaces.Box(100, 300, (2, 1)), lambda action: action / 100 - 2)


def mixed():
    parts = spaces.Dict(keys=spaces.MultiBinary(2), dials=spaces.MultiDiscrete([2, 2]))
    return Match(parts, lambda action: 2 * np.concatenate(list(action.values())) - 1)


def pictures():
    return Match(spaces.Discrete(2), lambda action: 2 * action - 1, spaces.Box(0, 255, (1, 20, 20), np.uint8))


def pictures_and_box():
    return Match(box().action_space, box().score, spaces.Box(0, 1, (1, 20, 20)))


def spoilt():
    return Match(spaces.Discrete(2), lambda action: np.nan)


def own_policy(observation_space, action_space):
    return nn.Sequential(es.ObservationNorm(1), nn.Linear(1, 8), nn.Dropout(0.1), nn.Linear(8, 2))


def reset(count):
    place = 4 * torch.rand(count, 1) - 2
    return {"place": place}, place


def step(state, action):
    """A point is to be steered to 0, and falls off at 2.5. The state and the action are changed in place."""
    place = state["place"].add_(action.clamp_(-1, 1))
    return state, place, 2 - place[:, 0].abs(), place[:, 0].abs() > 2.5


def simulator():
    policy = nn.Sequential(es.ObservationNorm(1), nn.Linear(1, 1))
    nn.init.zeros_(policy[1].weight)
    return es.Task(model=policy, loss=es.Rollout(reset, step, horizon=6))
