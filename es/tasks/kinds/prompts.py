"""`FILE.jsonl`: prompts, on which a language model is fine-tuned."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from es.errors import InputError, check_choice
from es.settings.base import setting
from es.settings.common import RunSettings
from es.settings.evolution import EsSettings
from es.settings.paths import anchor_reference, is_reference
from es.settings.readers import choice, integer, number, switch, text
from es.tasks.kinds.kind import FileKind

if TYPE_CHECKING:
    from es.tasks.task import Built


def _reward(name: str, value: object) -> str:
    reward = text(name, value)
    if is_reference(reward):
        return reward
    return check_choice(name, reward, ("exact", "countdown", "FILE.py:NAME"))


@dataclass(frozen=True, kw_only=True)
class PromptSettings(EsSettings):
    reward: str | None = setting("R", _reward, "for prompts: exact, countdown or FILE.py:NAME", anchor=anchor_reference)
    objective: str | None = setting("NAME", choice(("reward", "likelihood")), "for prompts: reward or likelihood")
    max_new_tokens: int | None = setting("N", integer(1), "for prompts: where generation stops")
    temperature: float | None = setting("T", number(zero=True), "for prompts: 0 is greedy")
    chat: bool | None = setting("ON", switch, "for prompts: the chat template, on or off")
    dtype: str | None = setting(
        "TYPE", choice(("float32", "bfloat16")), "for prompts: the weights' type, float32 or bfloat16"
    )


_ANY_METHOD = EsSettings(batch_size=8, steps=200, validate_every=20, checkpoint_seconds=600.0)
_SIGMA = 1e-3
_OPENES = EsSettings(population=32, sigma=_SIGMA, shaping="zscore", optimizer="sgd", lr_schedule="constant")


class Prompts(FileKind[PromptSettings]):
    form = "FILE.jsonl"
    settings = PromptSettings
    main_metrics = MappingProxyType({"reward": True})
    has_gradient = False
    fine_tunes = True

    def check(self, given: PromptSettings) -> None:
        super().check(given)
        if given.model is None:
            raise InputError("prompts need a language model: add --model NAME_OR_FOLDER")

    def defaults(self, given: PromptSettings) -> list[RunSettings]:
        if given.method != "openes":
            return [_ANY_METHOD]
        if given.optimizer == "adam":
            return [_ANY_METHOD, _OPENES, EsSettings(lr=1e-4)]
        # With SGD a z-score's step is lr / sigma, so the rate must follow a sigma that the user gives.
        sigma = given.sigma or _SIGMA
        return [_ANY_METHOD, _OPENES, EsSettings(lr=sigma**2 / 2)]

    def load(self, settings: PromptSettings) -> Built:
        from es.tasks.language.task import make_task

        return make_task(settings)

    def input_files(self, settings: PromptSettings) -> list[Path]:
        from es.tasks import user

        return [*user.source_files([settings.reward or ""]), Path(settings.task)]
