"""Environments and a policy as a user would write them."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torch import nn


class Corridor(gym.Env):
    """Walk to cell 4. Actions are -1, 0 and 1."""

    observation_space = spaces.Discrete(5)
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.steps = int(self.np_random.integers(4)), 0
        return self.cell, {}

    def step(self, action):
        assert action in self.action_space
        self.cell, self.steps = max(0, self.cell + action), self.steps + 1
        return self.cell, -1.0, self.cell == 4, self.steps == 12, {}


class Pointer(gym.Env):
    """Repeat the goal, ten times."""

    observation_space = spaces.Dict(goal=spaces.Box(-1, 1, (2,)), extra=spaces.Dict(light=spaces.Discrete(2)))
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        self.goal = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return {"goal": self.goal, "extra": {"light": self.steps % 2}}

    def step(self, action):
        assert action in self.action_space
        self.steps += 1
        reward = -np.abs(action - self.goal).sum()
        return self.observe(), reward, False, self.steps == 10, {}


class Breaks(Pointer):
    calls = 0

    def step(self, action):
        Breaks.calls += 1
        if Breaks.calls == 500:
            raise RuntimeError("the simulator broke")
        return super().step(action)


def policy(observation_space, action_space):
    return nn.Linear(spaces.flatdim(observation_space), spaces.flatdim(action_space))
