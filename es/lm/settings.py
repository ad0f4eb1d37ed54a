"""How a file of prompts is read, and how a model's answers are scored."""

from __future__ import annotations

import json
import os
import re
import string
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from es.core.errors import InputError, check_choice
from es.core.readers import any_number, choice, integer, number, switch, text, texts, word_or
from es.core.settings import tables
from es.core.settings.base import setting
from es.core.settings.common import RunSettings
from es.core.settings.paths import anchor_path, anchor_reference, is_reference
from es.data.settings import CacheSettings, EncodingSettings, SplitSettings


@dataclass(frozen=True, kw_only=True)
class PretrainedSettings(RunSettings):
    dtype: str | None = setting(
        "TYPE", choice(("float32", "bfloat16")), "for prompts: the weights' type, float32 or bfloat16"
    )
    last: int | str | None = setting(
        "N",
        word_or(("mlp", "all"), integer(1)),
        "for prompts: train only the last N blocks; mlp is the last block's MLP, and all is the whole model",
    )
    lora: int | None = setting("RANK", integer(1), "for prompts: train a LoRA adapter of this rank, and save only that")
    quantize: str | None = setting(
        "TYPE", choice(("int8", "4bit")), "for prompts: hold an adapter's frozen base in int8 or 4bit"
    )

    @property
    def trains_a_part(self) -> bool:
        """An adapter on the hub does not count, since only loading it shows what it is."""
        is_adapter = Path(str(self.model)[:255], "adapter_config.json").is_file()
        return bool(self.lora or self.last or self.quantize or is_adapter)


OBJECTIVES = ("reward", "likelihood", "choice")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def with_newlines(typed: str) -> str:
    r"""A shell leaves \n as two characters, so here they stand for a newline. \\n stands for those two."""
    return re.sub(r"\\\\n|\\n", lambda found: "\n" if found[0] == r"\n" else r"\n", typed)


def chat_keywords(options: Iterable[str]) -> dict[str, Any]:
    """From KEY=VALUE. A value is JSON, or True, False or None, or else text."""
    keywords: dict[str, Any] = {}
    for option in options:
        key, equals, value = option.partition("=")
        if not equals or not key.isidentifier():
            raise InputError(f"--chat-option must be KEY=VALUE, such as enable_thinking=false, not {option!r}")
        if key in keywords:
            raise InputError(f"--chat-option sets {key} twice")
        try:
            keywords[key] = json.loads(value)
        except ValueError:
            keywords[key] = _PYTHON_WORDS.get(value, value)
    return keywords


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _rewards(name: str, value: object) -> str | tuple[str, ...]:
    """One reward is stored as a text, and not as a list."""
    rewards = texts(name, value)
    if not rewards:
        raise InputError(f"{name} must name at least one reward")
    for reward in rewards:
        if not is_reference(reward):
            check_choice(name, reward, ("exact", "number", "countdown", "FILE.py:NAME"))
    return rewards[0] if len(rewards) == 1 else rewards


def _weights(name: str, value: object) -> tuple[float, ...]:
    return tuple(any_number(name, item) for item in _listed(value))


def _stops(name: str, value: object) -> tuple[str, ...]:
    """Unlike other texts, a stop may be all white space."""
    for stop in _listed(value):
        if not isinstance(stop, str) or not stop:
            raise InputError(f"{name} must be text, not {stop!r}")
    return tuple(_listed(value))


def _chat_options(name: str, value: object) -> tuple[str, ...]:
    options = texts(name, value)
    chat_keywords(options)
    return options


def _template(name: str, value: object) -> str:
    template = text(name, value)
    braces = "for a brace itself, write {{ or }}"
    try:
        fields = [field for _, field, _, _ in string.Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise InputError(f"{name} cannot be read ({error}): {braces}") from None
    if "" in fields:
        raise InputError(f"{name} has {{}} with no column's name in it: {braces}")
    if not fields:
        raise InputError(f"{name} names no column, so all prompts would be alike: write one as in '{{question}}'")
    return template


@dataclass(frozen=True, kw_only=True)
class PromptSettings(EncodingSettings, CacheSettings, SplitSettings, PretrainedSettings):
    prompt_template: str | None = setting(
        "TEXT", _template, r"for prompts: make each from a row's columns, such as 'Q: {question}\nA:'"
    )
    test: str | None = setting("FILE", text, "for prompts: test on the rows of this file", anchor=anchor_path)
    held_out: int | None = setting(
        "N", integer(1), "for prompts: hold out N for validation, and N more for the test unless --test is given"
    )
    reward: str | tuple[str, ...] | None = setting(
        "R",
        _rewards,
        "for prompts: exact, number, countdown or FILE.py:NAME; several are added up",
        repeated=True,
        anchor_each=anchor_reference,
    )
    reward_weight: tuple[float, ...] | None = setting(
        "W", _weights, "for prompts: one for each --reward, in their order", repeated=True
    )
    objective: str | None = setting("NAME", choice(OBJECTIVES), f"for prompts: {', '.join(OBJECTIVES)}")
    samples: int | None = setting(
        "N", integer(2, 2**16), "for prompts: learn from N sampled texts for each prompt, which all members share"
    )
    max_new_tokens: int | None = setting("N", integer(1), "for prompts: where generation stops")
    stop: tuple[str, ...] | None = setting(
        "TEXT", _stops, r"for prompts: generation also stops at this text, such as '\n'", repeated=True
    )
    temperature: float | None = setting("T", number(zero=True), "for prompts: 0 is greedy")
    chat: bool | None = setting("ON", switch, "for prompts: the chat template, on or off")
    chat_option: tuple[str, ...] | None = setting(
        "KEY=VALUE", _chat_options, "for prompts: a keyword for the chat template", repeated=True
    )
    reuse: bool | None = setting(
        "ON", switch, "for prompts: off computes again what members or prompts have in common", when_absent=False
    )

    @property
    def shares_passes(self) -> bool:
        """Whether all members score the same few tokens. The defaults are then those for learning quickly."""
        return self.objective == "choice" or self.samples is not None

    @property
    def is_vetted(self) -> bool:
        """Whether doubtful input is refused. A run that splits by position has taken its input, and must still open."""
        return self.splits_by_content

    @property
    def rewards(self) -> tuple[str, ...]:
        return self.reward if isinstance(self.reward, tuple) else (self.reward or "exact",)

    @property
    def stops(self) -> list[str]:
        return [with_newlines(stop) for stop in self.stop or ()]

    @property
    def chat_options(self) -> dict[str, Any]:
        return chat_keywords(self.chat_option or ())


def run_in(folder: Path) -> PromptSettings | None:
    """The settings of the run that has written a model's folder, if one has."""
    config = folder / "config.toml"
    if not os.path.isfile(config) or "format" not in tables.read_table(config):  # noqa: PTH113 - it takes any name
        return None
    return tables.from_file(config, PromptSettings, strict=False)
