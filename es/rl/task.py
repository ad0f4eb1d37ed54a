"""`gym:ID` and `gym:FILE.py:NAME` as tasks."""

from __future__ import annotations

import math
import sys
from pathlib import Path

import numpy as np
from torch import nn

from es.core.errors import InputError
from es.core.noise.philox import Key, Stream
from es.core.settings import is_reference
from es.data import user
from es.data.task import LoadedTask, Task
from es.rl import recording
from es.rl.rollouts import Episodes
from es.rl.settings import VIOLATIONS, GymSettings

_OF_EPISODES = ("episodes", "max_steps", "survival_bonus", "episode_seeds", "cost_limit")
_STANDARD_ERRORS = 2.0


def make_task(settings: GymSettings) -> LoadedTask:
    name, model = settings.environment, str(settings.model)
    if ":" in name and str(Path.cwd()) not in sys.path:  # MODULE:ID may name a module in the current folder
        sys.path.append(str(Path.cwd()))
    environment = user.import_name(name) if is_reference(name) else name
    fallback = None if settings.fallback is None else user.import_name(settings.fallback)
    episodes = Episodes(environment, fallback=fallback, **{key: getattr(settings, key) for key in _OF_EPISODES})
    if is_reference(model):
        if settings.observation_norm is not None:
            raise InputError("--observation-norm is for built-in policies: start your own with es.ObservationNorm")
        policy = user.import_name(model)(episodes.observation_space, episodes.action_space)
    else:
        policy = episodes.policy(model, normalise=settings.observation_norm, seed=settings.seed)
        if not settings.scale_actions and hasattr(policy, "scale"):
            del policy.scale

    def evaluate(model: nn.Module, split: str) -> dict[str, float]:
        count = settings.eval_episodes or (10 if split == "validation" else 50)
        found = episodes.measure(model, count, seed=split_seed(settings.seed, split))
        means = {name: float(np.mean(values)) for name, values in found.items()}
        return {"return": means["return"], "return_std": float(np.std(found["return"]))} | means

    def confirm(model: nn.Module, target: float, step: int) -> bool:
        """Each try has episodes of its own, and their mean must be above the target by more than chance."""
        seed = int(Key(settings.seed, Stream.HELD_OUT, step, parameter=3).words(0, 1)[0]) >> 1
        found = episodes.measure(model, settings.confirm_episodes, seed=seed)
        returns = found["return"]
        lowest = returns.mean() - _STANDARD_ERRORS * returns.std() / math.sqrt(len(returns))
        return bool(lowest >= target and not np.any(found.get(VIOLATIONS, False)))

    about = f"{type(episodes.observation_space).__name__} observations, {type(episodes.action_space).__name__} actions"
    task = Task(model=policy, loss=episodes, evaluate=evaluate, maximize=True)
    sources = user.source_files([name, model, settings.fallback or ""])
    return LoadedTask(task, about, confirm=confirm if settings.confirm_episodes else None, sources=sources)


def record_episode(task: LoadedTask, split: str, path: Path) -> None:
    episodes = task.task.loss
    assert isinstance(episodes, Episodes)
    recording.write(path, *episodes.frames(task.task.model, seed=split_seed(task.seed, split)))


def split_seed(seed: int, split: str) -> int:
    return 2 * seed + (split == "test")
