"""The model that a fine-tuning run starts from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from es.settings.prompts import PromptSettings
from es.tasks.language import pretrained
from es.tasks.task import Pretrained


@dataclass(frozen=True)
class Base:
    name: str
    model: Any  # Only what is to be trained has `requires_grad`.
    tokenizer: Any

    def as_pretrained(self, samples: Callable[[], list[dict[str, Any]]]) -> Pretrained:
        return Pretrained(self.name, partial(pretrained.write_companions, self.model, self.tokenizer), samples)


def load_base(settings: PromptSettings, labels: list[str] | None = None) -> Base:
    """`labels` are the file's choices, if all its rows have the same: an encoder gets an output for each."""
    model, tokenizer = pretrained.load(str(settings.model), settings.dtype or "float32")
    return Base(str(settings.model), model, tokenizer)
