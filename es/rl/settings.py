"""`gym:ID` and `gym:FILE.py:NAME`: a policy for a Gymnasium environment."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from es.core.errors import InputError
from es.core.readers import choice, integer, number, switch, text
from es.core.settings.base import setting
from es.core.settings.common import RunSettings
from es.core.settings.paths import anchor_reference, is_reference
from es.data.kinds.kind import Kind
from es.run.settings import EsSettings

if TYPE_CHECKING:
    from es.data.task import Built, LoadedTask

_PREFIX = "gym:"


def _reference(name: str, value: object) -> str:
    if not is_reference(reference := text(name, value)):
        raise InputError(f"{name} must be FILE.py:NAME, not {value!r}")
    return reference


@dataclass(frozen=True, kw_only=True)
class GymSettings(EsSettings):
    episodes: int | None = setting("N", integer(1), "for gym: episodes for each member")
    max_steps: int | None = setting("N", integer(1), "for gym: cut training episodes at N steps")
    survival_bonus: float | None = setting(
        "R", number(zero=True), "for gym: taken off each step's reward while training"
    )
    episode_seeds: str | None = setting(
        "WHO", choice(("shared", "pairs")), "for gym: shared by all members, or by pairs"
    )
    observation_norm: bool | None = setting("ON", switch, "for gym: on or off")
    eval_episodes: int | None = setting(
        "N", integer(1, 10**6), "for gym: episodes in a validation or test", fixed=False
    )
    confirm_episodes: int | None = setting(
        "N", integer(0, 10**6), "for gym: further episodes that must confirm --target", fixed=False, when_absent=0
    )
    cost_limit: float | None = setting(
        "C", number(zero=True), 'for gym: the most for an episode\'s summed info["cost"]'
    )
    fallback: str | None = setting(
        "FILE.py:NAME",
        _reference,
        "for gym: your own controller, which takes over from the policy",
        anchor=anchor_reference,
    )
    scale_actions: bool | None = setting(
        "ON", switch, "whether a built-in policy ends with a scale for the actions", has_flag=False, when_absent=False
    )

    @property
    def is_stored(self) -> bool:
        """Whether they were read from a run. Every run has this setting, and no flag gives it."""
        return "scale_actions" in self.given

    @property
    def environment(self) -> str:
        return self.task.removeprefix(_PREFIX)

    @property
    def family(self) -> str:
        """The environment's name without its version."""
        return re.sub(r"-v\d+$", "", self.environment)


_ANY_ENVIRONMENT = GymSettings(method="ars", validate_every=10, device="cpu")
_BY_METHOD = {
    "ars": GymSettings(population=64, top=8, sigma=0.15, lr=0.15),
    "openes": GymSettings(population=32, sigma=0.1, lr=0.05),
    "pgpe": GymSettings(population=32, sigma=0.1),
    **dict.fromkeys(("cma", "sepcma", "lmma", "snes"), GymSettings(population=32, sigma=0.3)),
}


class _Tuned(NamedTuple):
    any_method: GymSettings
    ars: GymSettings


_LINEAR = GymSettings(model="linear", lr_schedule="constant")
# Large steps drive the actions to their bounds. That suits these, and spoils a task that needs exact ones.
_COARSE = ("CartPole", "Acrobot", "MountainCar", "MountainCarContinuous", "InvertedPendulum", "FrozenLake")
_BY_ENVIRONMENT = {
    **dict.fromkeys(_COARSE, _Tuned(GymSettings(), GymSettings(sigma=0.3, lr=0.3))),
    "Pendulum": _Tuned(
        GymSettings(steps=160, episodes=4, max_steps=100),
        GymSettings(population=32, top=4, sigma=0.5, lr=0.5),
    ),
    "LunarLander": _Tuned(
        GymSettings(),
        GymSettings(model="linear:bias=true", population=32, top=8, sigma=0.1, lr=0.05, steps=400, max_steps=400),
    ),
    # It falls only from a few starts, and early, so several short episodes teach more than a long one.
    "InvertedDoublePendulum": _Tuned(
        GymSettings(model="linear"),
        GymSettings(population=32, top=4, sigma=0.1, lr=0.05, steps=150, episodes=4, max_steps=100),
    ),
    "Swimmer": _Tuned(
        _LINEAR | GymSettings(steps=500),
        GymSettings(population=8, top=2, sigma=1.0, lr=0.5, steps=200, starts=4, start_steps=40, validate_every=4),
    ),
    "HalfCheetah": _Tuned(
        _LINEAR | GymSettings(steps=100),
        GymSettings(population=16, top=3, sigma=0.05, lr=0.02, steps=400, starts=4, start_steps=25)
        | GymSettings(max_steps=350, episode_seeds="shared"),
    ),
    # Without a bias, the action in the mean state is 0, and about half of all searches settle in a slow gait.
    "Hopper": _Tuned(
        _LINEAR | GymSettings(steps=500, survival_bonus=1.0),
        GymSettings(model="linear:bias=true", population=16, top=4, sigma=0.04, lr=0.02),
    ),
    # ARS V2-t in Mania, Guy and Recht 2018, whose directions are half of our population.
    "Walker2d": _Tuned(
        _LINEAR | GymSettings(steps=500, survival_bonus=1.0),
        GymSettings(population=80, top=30, sigma=0.025, lr=0.03),
    ),
}


def _within_budget(tuned: GymSettings, given: GymSettings) -> GymSettings:
    """With only as many starts as the budget is sure to finish, unless the user says how many."""
    if tuned.starts is None:
        return tuned
    run = given.over(tuned)
    assert run.start_steps is not None
    fitting = 0 if run.seconds or run.steps is None else run.steps // run.start_steps
    starts = given.starts or min(tuned.starts, fitting)
    return tuned | GymSettings(starts=starts) if starts > 1 else tuned.without("starts", "start_steps")


class Gym(Kind[GymSettings]):
    form = "gym:ID"
    settings = GymSettings
    main_metrics = MappingProxyType({"return": True})
    model: str = "mlp"
    steps = 200
    recorded = GymSettings(confirm_episodes=50, scale_actions=True)
    eval_device = "cpu"
    has_gradient = False
    has_batches = False
    plays_episodes = True

    @property
    def label(self) -> str:
        return _PREFIX

    def recognises(self, task: str) -> bool:
        return task.startswith(_PREFIX)

    def anchor(self, task: str, folder: Path) -> str:
        return _PREFIX + anchor_reference(task.removeprefix(_PREFIX), folder)

    def short_name(self, task: str) -> str:
        return Path(task.removeprefix(_PREFIX)).name

    def check(self, given: GymSettings) -> None:
        super().check(given)
        if given.batch_size is not None:
            raise InputError("--batch-size does not apply to an environment: use --episodes")

    def defaults(self, given: GymSettings) -> list[RunSettings]:
        method = given.over(_ANY_ENVIRONMENT).method
        layers = [*super().defaults(given), _ANY_ENVIRONMENT]
        if method in _BY_METHOD:
            layers.append(_BY_METHOD[method])
        if not given.is_stored and (tuned := _BY_ENVIRONMENT.get(given.family)):
            layers.append(tuned.any_method)
            if method == "ars":
                layers.append(_within_budget(tuned.ars, given))
        usual = GymSettings().over(*layers)
        if given.population and usual.population and usual.top:  # ARS uses the same share of another population.
            layers.append(GymSettings(top=max(1, usual.top * given.population // usual.population)))
        return layers

    def load(self, settings: GymSettings) -> Built:
        from es.rl.task import make_task

        return make_task(settings, settings.model or self.model)

    def input_files(self, settings: GymSettings) -> list[Path]:
        from es.data import user

        return user.source_files([settings.environment, settings.model or "", settings.fallback or ""])

    def record_episode(self, task: LoadedTask, split: str, path: Path) -> None:
        from es.rl.task import record_episode

        record_episode(task, split, path)
