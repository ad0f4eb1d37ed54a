"""`FILE.jsonl`: prompts, on which a language model is fine-tuned."""

from __future__ import annotations

from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from es.errors import InputError
from es.settings.common import RunSettings
from es.settings.prompts import PromptSettings
from es.tasks.kinds.kind import FileKind

if TYPE_CHECKING:
    from es.tasks.task import Built


class Prompts(FileKind[PromptSettings]):
    form = "FILE.jsonl"
    settings = PromptSettings
    main_metrics = MappingProxyType({"accuracy": True, "reward": True})
    fine_tunes = True

    def check(self, given: PromptSettings) -> None:
        super().check(given)
        if given.model is None:
            raise InputError("prompts need a language model: add --model NAME_OR_FOLDER")
        if given.reward_weight is not None and len(given.reward_weight) != len(given.rewards):
            raise InputError(
                f"give one --reward-weight for each --reward, not {len(given.reward_weight)} for {len(given.rewards)}"
            )

    def defaults(self, given: PromptSettings) -> list[RunSettings]:
        return [RunSettings(batch_size=8, steps=200, validate_every=20, checkpoint_seconds=600.0)]

    def load(self, settings: PromptSettings) -> Built:
        from es.tasks.language.task import make_task

        return make_task(settings)

    def input_files(self, settings: PromptSettings) -> list[Path]:
        from es.tasks import user

        data = [Path(file) for file in (settings.task, settings.test) if file]
        return [*user.source_files(settings.rewards), *data]
