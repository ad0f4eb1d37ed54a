"""How a pretrained model is loaded, and which part of it is trained."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from es.core.settings.base import setting
from es.core.settings.common import RunSettings
from es.core.settings.readers import choice, integer, word_or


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
