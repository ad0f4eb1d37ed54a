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
        if given.samples is not None and given.temperature == 0:
            raise InputError("at --temperature 0 all samples would be the same text: raise it")
        if given.reward_weight is not None and len(given.reward_weight) != len(given.rewards):
            raise InputError(
                f"give one --reward-weight for each --reward, not {len(given.reward_weight)} for {len(given.rewards)}"
            )

    def defaults(self, given: PromptSettings) -> list[RunSettings]:
        general = PromptSettings(batch_size=8, steps=200, validate_every=20, checkpoint_seconds=600.0, reuse=True)
        if not given.shares_passes:
            return [general]
        last = given.last if given.trains_a_part or given.freeze else "mlp"
        if last != "mlp":
            return [general]
        return [general, PromptSettings(last=last, batch_size=64, steps=400, validate_every=50)]

    def load(self, settings: PromptSettings) -> Built:
        from es.tasks.language.task import make_task

        return make_task(settings)

    def input_files(self, settings: PromptSettings) -> list[Path]:
        from es.tasks import user

        data = [Path(file) for file in (settings.task, settings.test) if file]
        return [*user.source_files(settings.rewards), *data]
