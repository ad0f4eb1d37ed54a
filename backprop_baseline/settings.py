"""The settings of `backprop-baseline train`, and their defaults. This needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from backprop_baseline.options import NAMES, OPTIMIZERS, PIPELINE_SCHEDULES, SCHEMES
from es.core.errors import InputError
from es.core.readers import choice, integer, number, switch, text
from es.core.settings.base import setting
from es.core.settings.common import RunSettings
from es.core.settings.paths import anchor_path
from es.lm.settings import PromptSettings
from es.run.kinds import kind_of, task_defaults, tuning_key, with_task_settings


@dataclass(frozen=True, kw_only=True)
class BaselineSettings(RunSettings):
    optimizer: str = setting("NAME", choice(OPTIMIZERS), ", ".join(OPTIMIZERS), default="adamw")
    optimizer_weights: str | None = setting(
        "FILE", text, "for learned: your own weights, as safetensors", anchor=anchor_path
    )
    momentum: float | None = setting("R", number(zero=True), "for sgd")
    clip: float | None = setting("NORM", number(), "the longest gradient")
    microbatches: int | None = setting("N", integer(1), "cut each worker's rows into N and accumulate", fixed=False)
    recompute: bool | None = setting("ON", switch, "on: activation checkpointing", fixed=False)
    offload: bool | None = setting("ON", switch, "on: keep the optimizer's state on the host", fixed=False)
    parallel: str = setting("SCHEME", choice(SCHEMES), ", ".join(SCHEMES), default="ddp")
    powersgd: int | None = setting("RANK", integer(1), "for ddp: compress gradients to this rank")
    local_steps: int | None = setting("N", integer(1), "for ddp: local SGD, averaging the weights every N steps")
    pipeline_schedule: str | None = setting(
        "NAME", choice(PIPELINE_SCHEDULES), ", ".join(PIPELINE_SCHEDULES), fixed=False
    )
    stages: int | None = setting("N", integer(1), "for pipeline: stages on each worker", fixed=False)
    data_parallel: int | None = setting("N", integer(1), "for pipeline: N sharded copies of it", fixed=False)

    @property
    def optimizer_file(self) -> str | None:
        return self.optimizer_weights

    def trainer_keywords(self) -> dict[str, Any]:
        needs_budget = self.optimizer == "learned"
        return self.keywords(name for name in NAMES if name != "steps" or needs_budget)


_GENERAL = RunSettings(batch_size=128, lr_schedule="linear")
_BY_OPTIMIZER = {
    "adamw": RunSettings(lr=1e-3),
    "sgd": RunSettings(lr=0.03),
    "muon": RunSettings(lr=5e-3),
    "learned": RunSettings(lr_schedule="constant"),
}
_FOR_OTHER_MODELS = {
    "pipeline": "a chain of layers that pass on one tensor",
    "tensor": "the built-in transformer",
    "hybrid": "the built-in cnn",
    "expert": "the built-in moe",
}
# For a pretrained model, by optimizer and by what is trained.
_FINE_TUNING_RATES = {
    **{name: {"whole": 5e-5, "last": 3e-4, "adapter": 1e-3} for name in ("adamw", "muon")},
    "sgd": {"whole": 1e-3, "last": 3e-3, "adapter": 1e-2},
}
# For AdamW, by (data, model). Chosen on validation data by experiments/accuracy/tune.py.
TUNED = {
    ("digits", "cnn"): RunSettings(lr=0.0075, batch_size=64),
    ("digits", "linear"): RunSettings(lr=0.0075, batch_size=256),
    ("digits", "mlp"): RunSettings(lr=0.00048, batch_size=128),
    ("digits", "transformer"): RunSettings(lr=0.003, batch_size=16),
    ("fashion-mnist", "cnn"): RunSettings(lr=0.0075, batch_size=32),
    ("fashion-mnist", "linear"): RunSettings(lr=0.003, batch_size=32),
    ("fashion-mnist", "mlp"): RunSettings(lr=0.003, batch_size=256),
    ("fashion-mnist", "transformer"): RunSettings(lr=0.003, batch_size=16),
    ("txt", "transformer"): RunSettings(lr=0.0075, batch_size=8),
}


def settings_class() -> type[BaselineSettings]:
    """With the settings of the task kinds that the baseline can train."""
    return with_task_settings(BaselineSettings, needs_gradient=True)


def with_defaults(given: BaselineSettings) -> BaselineSettings:
    """Each layer beats those before it: general, the task's kind, the optimizer, tuned, and what the user gave."""
    if not kind_of(given.task).has_gradient:
        raise InputError("the baseline needs a loss that has a gradient, and rewards have none: use es train")
    by_optimizer = _BY_OPTIMIZER[given.optimizer]
    if kind_of(given.task).fine_tunes:
        _check_fine_tuning(given)
        by_optimizer = by_optimizer.without("lr")  # It comes from `fine_tuning_defaults`.
    layers = [_GENERAL, *task_defaults(given), by_optimizer]
    key = tuning_key(given)
    if given.optimizer == "adamw" and key in TUNED:
        layers.append(TUNED[key])
    settings = given.over(*layers)
    if settings.optimizer == "learned" and settings.lr_schedule != "constant":
        raise InputError("--lr-schedule does not apply to the learned optimizer, which has its own")
    return settings


def fine_tuning_defaults(settings: BaselineSettings, has_adapter: bool) -> RunSettings:
    """Those that wait until the model is loaded, since --model may name an adapter."""
    if has_adapter:
        trained = "adapter"
    elif settings.seen_as(PromptSettings).last in (None, "all"):
        trained = "whole"
    else:
        trained = "last"
    return RunSettings(lr=_FINE_TUNING_RATES.get(settings.optimizer, {}).get(trained))


def _check_fine_tuning(given: BaselineSettings) -> None:
    if given.parallel in _FOR_OTHER_MODELS:
        raise InputError(
            f"--parallel {given.parallel} splits only {_FOR_OTHER_MODELS[given.parallel]}, and no pretrained model: "
            "use ddp, zero1, zero2 or zero3"
        )
    if given.seen_as(PromptSettings).objective in (None, "reward"):
        raise InputError(
            "the baseline needs a loss that has a gradient, and rewards have none: "
            "add --objective likelihood or --objective choice, or use es train"
        )
