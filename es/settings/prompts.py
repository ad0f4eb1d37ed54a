"""How a file of prompts is read, and how a model's answers are scored."""

from __future__ import annotations

from dataclasses import dataclass

from es.errors import check_choice
from es.settings.base import setting
from es.settings.paths import anchor_reference, is_reference
from es.settings.pretrained import PretrainedSettings
from es.settings.readers import choice, integer, number, switch, text

OBJECTIVES = ("reward", "likelihood", "choice")


def _reward(name: str, value: object) -> str:
    reward = text(name, value)
    if is_reference(reward):
        return reward
    return check_choice(name, reward, ("exact", "countdown", "FILE.py:NAME"))


@dataclass(frozen=True, kw_only=True)
class PromptSettings(PretrainedSettings):
    reward: str | None = setting("R", _reward, "for prompts: exact, countdown or FILE.py:NAME", anchor=anchor_reference)
    objective: str | None = setting("NAME", choice(OBJECTIVES), f"for prompts: {', '.join(OBJECTIVES)}")
    max_new_tokens: int | None = setting("N", integer(1), "for prompts: where generation stops")
    temperature: float | None = setting("T", number(zero=True), "for prompts: 0 is greedy")
    chat: bool | None = setting("ON", switch, "for prompts: the chat template, on or off")
