"""`gym:ID` and `gym:FILE.py:NAME` as tasks."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from torch import nn

from es.errors import InputError
from es.objectives.gym import recording
from es.objectives.gym.episodes import Episodes
from es.settings.paths import is_reference
from es.tasks import user
from es.tasks.kinds.gym import GymSettings
from es.tasks.task import Built, LoadedTask, Task


def make_task(settings: GymSettings, model: str) -> Built:
    name = settings.environment
    if ":" in name and str(Path.cwd()) not in sys.path:  # MODULE:ID may name a module in the current folder
        sys.path.append(str(Path.cwd()))
    environment = user.import_name(name) if is_reference(name) else name
    episodes = Episodes(environment, **settings.keywords(["episodes", "max_steps", "survival_bonus", "episode_seeds"]))
    if is_reference(model):
        if settings.observation_norm is not None:
            raise InputError("--observation-norm is for built-in policies: start your own with es.ObservationNorm")
        policy = user.import_name(model)(episodes.observation_space, episodes.action_space)
    else:
        policy = episodes.policy(model, normalise=settings.observation_norm, seed=settings.seed)

    def evaluate(model: nn.Module, split: str) -> dict[str, float]:
        count = settings.eval_episodes or (10 if split == "validation" else 50)
        returns = episodes.evaluate(model, count, seed=split_seed(settings.seed, split))
        return {"return": float(np.mean(returns)), "return_std": float(np.std(returns))}

    about = f"{type(episodes.observation_space).__name__} observations, {type(episodes.action_space).__name__} actions"
    return Built(Task(model=policy, loss=episodes, evaluate=evaluate, maximize=True), about)


def record_episode(task: LoadedTask, split: str, path: Path) -> None:
    episodes = task.task.loss
    assert isinstance(episodes, Episodes)
    recording.write(path, *episodes.frames(task.task.model, seed=split_seed(task.seed, split)))


def split_seed(seed: int, split: str) -> int:
    return 2 * seed + (split == "test")
