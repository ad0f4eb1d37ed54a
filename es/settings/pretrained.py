"""How a pretrained model is loaded, and which part of it is trained."""

from __future__ import annotations

from dataclasses import dataclass

from es.settings.base import setting
from es.settings.common import RunSettings
from es.settings.readers import choice, integer, word_or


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
