"""`gym:ID` and `gym:FILE.py:NAME` as tasks."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from es.errors import InputError
from es.objectives.gym.episodes import Episodes
from es.tasks import names, user
from es.tasks.task import Task


def make_task(name: str, model: str, seed: int, options: Mapping[str, Any]) -> tuple[Task, str, int]:
    """The task, a line about it, and 0 for the checksum, as it has no data. `options` are a run's settings."""
    if ":" in name and str(Path.cwd()) not in sys.path:  # MODULE:ID may name a module in the current folder
        sys.path.append(str(Path.cwd()))
    given = {
        key: options[key] for key in ("episodes", "max_steps", "survival_bonus", "episode_seeds") if key in options
    }
    episodes = Episodes(user.import_name(name) if names.is_reference(name) else name, **given)
    if names.is_reference(model):
        if "observation_norm" in options:
            raise InputError("--observation-norm is for built-in policies: start your own with es.ObservationNorm")
        policy = user.import_name(model)(episodes.observation_space, episodes.action_space)
    else:
        policy = episodes.policy(
            model, normalise={"on": True, "off": False}.get(options.get("observation_norm", "")), seed=seed
        )

    def evaluate(model: nn.Module, split: str) -> dict[str, float]:
        count = options.get("eval_episodes", 10 if split == "validation" else 50)
        returns = episodes.evaluate(model, count, seed=split_seed(seed, split))
        return {"return": float(np.mean(returns)), "return_std": float(np.std(returns))}

    about = f"{type(episodes.observation_space).__name__} observations, {type(episodes.action_space).__name__} actions"
    return Task(model=policy, loss=episodes, evaluate=evaluate, maximize=True), about, 0


def split_seed(seed: int, split: str) -> int:
    return 2 * seed + (split == "test")
