"""`FILE.jsonl`: prompts, on which a language model is fine-tuned."""

from __future__ import annotations

from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

from es.core.errors import InputError
from es.core.settings.common import RunSettings
from es.data.kinds.kind import FileKind
from es.data.settings import BY_CONTENT
from es.lm.settings import PromptSettings, run_in

if TYPE_CHECKING:
    from es.data.task import Built


class Prompts(FileKind[PromptSettings]):
    form = "FILE.jsonl"
    settings = PromptSettings
    main_metrics = MappingProxyType({"accuracy": True, "log_likelihood": True, "reward": True})
    recorded = BY_CONTENT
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
        if given.is_vetted and given.objective == "choice" and given.reward is not None:
            raise InputError("--objective choice scores the choices themselves, and has no use for --reward: drop one")
        if given.is_vetted and given.objective == "likelihood" and (given.target or 0) > 0:
            raise InputError(
                f"under --objective likelihood, --target is a log_likelihood, which never reaches {given.target}: "
                "give a negative number"
            )

    def defaults(self, given: PromptSettings) -> list[RunSettings]:
        general = PromptSettings(batch_size=8, steps=200, validate_every=20, checkpoint_seconds=600.0, reuse=True)
        if given.is_vetted and (earlier := run_in(Path(str(given.model)))) is not None:
            general |= PromptSettings(quantize=earlier.quantize)  # Its adapter is for the rounded base.
        if not given.shares_passes:
            return [general]
        last = given.last if given.trains_a_part or given.freeze else "mlp"
        if last != "mlp":
            return [general]
        return [general, PromptSettings(last=last, batch_size=64, steps=400, validate_every=50)]

    def load(self, settings: PromptSettings) -> Built:
        from es.lm.task.task import make_task

        return make_task(settings)

    def input_files(self, settings: PromptSettings) -> list[Path]:
        from es.data import user

        data = [Path(file) for file in (settings.task, settings.test) if file]
        return [*user.source_files(settings.rewards), *data]
