"""The baseline's PPO beside Stable-Baselines3's, with equal settings."""

from __future__ import annotations

from functools import partial

from backprop_baseline.command import make_learner
from backprop_baseline.settings import BASELINE
from es.run.command_line import Request
from es.run.loop import Run
from experiments.ppo.run import stable_baselines
from experiments.speed.measure import Case, Contender, Setting
from experiments.speed.networks import after_first_step


def step(setting: Setting, environment: str) -> Case:
    """A rollout and its epochs, with the environment's default settings."""
    config = BASELINE.resolve({"task": f"gym:{environment}", "lr_schedule": "constant", "threads": 1})
    yield after_first_step(partial(make_learner(Run(Request(BASELINE, config))).step, None, 1.0))
    learn = partial(stable_baselines(config).learn, config["rollout_steps"], reset_num_timesteps=False)
    learn()
    yield Contender("Stable-Baselines3", learn)
