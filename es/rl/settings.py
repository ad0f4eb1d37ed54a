"""The settings of `gym:ID` and `gym:FILE.py:NAME`."""

from __future__ import annotations

import re
from dataclasses import dataclass

from es.core.errors import InputError
from es.core.readers import choice, integer, number, switch, text
from es.core.settings import Table, anchor_reference, is_reference, setting
from es.data.settings import TaskSettings

VIOLATIONS = "violations"  # the metric for the share of episodes that are over the cost limit


def family_of(task: str) -> str:
    """The name by which presets know it, as they hold for all versions: "Hopper" for "gym:Hopper-v5"."""
    return re.sub(r"^gym:|-v\d+$", "", task)


def is_atari(task: str) -> bool:
    return task.startswith("gym:ALE/") and not is_reference(task)


def _reference(name: str, value: object) -> str:
    if not is_reference(reference := text(name, value)):
        raise InputError(f"{name} must be FILE.py:NAME, not {value!r}")
    return reference


@dataclass(frozen=True, kw_only=True)
class GymSettings(TaskSettings):
    title = "environments (gym:ID). The well-known ones have defaults of their own"

    episodes: int = setting("N", integer(1), "episodes for each member", 1)
    max_steps: int | None = setting("N", integer(1), "cut training episodes at N steps", usually="the time limit")
    survival_bonus: float = setting("R", number(zero=True), "taken off each step's reward while training", 0.0)
    episode_seeds: str = setting("WHO", choice(("shared", "pairs")), "shared by all members, or by pairs", "shared")
    action_noise: float = setting("S", number(zero=True), "Gaussian noise on the outputs while training", 0.0)
    observation_norm: bool | None = setting(
        "ON", switch, "normalise the observations", usually="on, unless they are discrete"
    )
    eval_episodes: int | None = setting(
        "N", integer(1, 10**6), "episodes in a validation or a test", usually="10 and 50", fixed=False
    )
    confirm_episodes: int = setting("N", integer(0, 10**6), "further episodes that confirm --target", 50, fixed=False)
    cost_limit: float | None = setting("C", number(zero=True), 'the most for an episode\'s summed info["cost"]')
    fallback: str | None = setting(
        "FILE.py:NAME", _reference, "your own controller, which takes over from the policy", anchor=anchor_reference
    )
    scale_actions: bool = setting("ON", switch, "a built-in policy ends with its actions' scale", True, has_flag=False)

    @staticmethod
    def check(config: Table) -> None:
        if "batch_size" in config:
            raise InputError("--batch-size does not apply to an environment: use --episodes")

    @property
    def environment(self) -> str:
        return self.task.removeprefix("gym:")
