"""Steer a puck to the origin against gusts of wind, in a simulator that is written in torch.

Run it as a script, or with `es train examples/torch_simulator.py:task --sigma 0.1 --lr 0.05 --steps 50`.
"""

import torch
from torch import nn

import es


def observe(state):
    return torch.cat([state["place"], state["speed"]], 1)


def reset(count):
    state = {"place": 2 * torch.rand(count, 2) - 1, "speed": torch.zeros(count, 2)}
    return state, observe(state)


def step(state, action):
    state["speed"] += 0.1 * action.clamp(-1, 1) + 0.01 * torch.randn_like(action)
    state["place"] += 0.1 * state["speed"]
    distance = state["place"].norm(dim=1)
    return state, observe(state), -distance, distance < 0.05


def task():
    policy = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
    return es.Task(model=policy, loss=es.Rollout(reset, step, horizon=50, episodes=4))


if __name__ == "__main__":
    torch.manual_seed(0)
    puck = task()
    trainer = es.Trainer(es.OpenES(puck.model, population=128, sigma=0.1, lr=0.05, maximize=True), puck.loss)
    before = puck.loss.evaluate(puck.model, 100).mean()
    for _ in range(20):
        trainer.step()
    after = puck.loss.evaluate(puck.model, 100).mean()
    print(f"held-out return: {before:.1f} before, {after:.1f} after")
