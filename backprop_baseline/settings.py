"""How the baseline trains. This needs no torch, so that a wrong option is refused at once."""

from __future__ import annotations

import os
from dataclasses import dataclass

from es.core.errors import InputError, check_choice
from es.core.readers import choice, integer, number, switch, text
from es.core.settings import Settings, Table, anchor_path, setting, without
from es.run import presets
from es.run.config import Program
from es.run.kinds import GYM, KINDS, PROMPTS, kind_of

SCHEMES = {  # with their classes in `backprop_baseline.schemes`
    "ddp": "ddp:DDP",
    "zero1": "ddp:Zero1",
    "zero2": "fsdp:FSDP",
    "zero3": "fsdp:FSDP",
    "pipeline": "pipeline:Pipeline",
    "tensor": "tensor:TensorParallel",
    "hybrid": "hybrid:Hybrid",
    "expert": "expert:ExpertParallel",
}
PIPELINE_SCHEDULES = ("gpipe", "1f1b", "interleaved", "breadth-first", "zero-bubble")
OPTIMIZERS = ("adamw", "sgd", "muon", "learned")
SCHEME_OPTIONS = {
    "powersgd": "ddp",
    "local_steps": "ddp",
    "pipeline_schedule": "pipeline",
    "stages": "pipeline",
    "data_parallel": "pipeline",
}
_FOR_OTHER_MODELS = {
    "pipeline": "a chain of layers that pass on one tensor",
    "tensor": "the built-in transformer",
    "hybrid": "the built-in cnn",
    "expert": "the built-in moe",
}


@dataclass(frozen=True, kw_only=True)
class BaselineSettings(Settings):
    """The keywords of `Trainer`, and the flags that `backprop-baseline train` adds. docs/baseline.md explains each."""

    title = "the optimizer and the parallel scheme. The built-in tasks have tuned defaults of their own"

    optimizer: str = setting("NAME", choice(OPTIMIZERS), ", ".join(OPTIMIZERS), "adamw")
    lr: float | None = setting("R", number(zero=True), "the learning rate, before the schedule", usually="0.001")
    weight_decay: float = setting("R", number(zero=True), "decoupled weight decay", 0.0)
    momentum: float | None = setting("R", number(zero=True), "for sgd", usually="0.9")
    optimizer_weights: str | os.PathLike[str] | None = setting(
        "FILE", text, "for learned: your own weights, as safetensors", anchor=anchor_path
    )
    clip: float | None = setting("NORM", number(), "the longest gradient")
    microbatches: int | None = setting("N", integer(1), "cut each worker's rows into N and accumulate", fixed=False)
    recompute: bool = setting("ON", switch, "activation checkpointing", False, fixed=False)
    offload: bool = setting("ON", switch, "keep the optimizer's state on the host", False, fixed=False)
    parallel: str = setting("SCHEME", choice(SCHEMES), ", ".join(SCHEMES), "ddp")
    powersgd: int | None = setting("RANK", integer(1), "for ddp: compress gradients to this rank")
    local_steps: int | None = setting("N", integer(1), "for ddp: local SGD, averaging the weights every N steps")
    pipeline_schedule: str | None = setting(
        "NAME", choice(PIPELINE_SCHEDULES), ", ".join(PIPELINE_SCHEDULES), usually="1f1b", fixed=False
    )
    stages: int | None = setting("N", integer(1), "for pipeline: stages on each worker", fixed=False)
    data_parallel: int | None = setting("N", integer(1), "for pipeline: N sharded copies of it", fixed=False)
    steps: int | None = None  # the length of the run, for the learned optimizer
    precision: str = "float32"

    @classmethod
    def keywords(cls, config: Table) -> Table:
        keywords = super().keywords(config)
        return keywords if config.get("optimizer") == "learned" else without(keywords, "steps")

    @property
    def leaves_no_whole_model(self) -> bool:
        """Whether several workers would each have only a part of the model, or weights of their own."""
        return self.parallel not in ("ddp", "zero1") or self.local_steps is not None

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, ("float32", "bfloat16"))
        for name, declared in without(self.declared(), "optimizer_weights").items():  # A keyword is read as its flag.
            value = getattr(self, name)
            object.__setattr__(self, name, declared.default if value is None else declared.read(name, value))
        for name, scheme in SCHEME_OPTIONS.items():
            if getattr(self, name) is not None and self.parallel != scheme:
                raise InputError(f"{name} is for parallel={scheme}, not {self.parallel}")
        if self.momentum is not None and self.optimizer != "sgd":
            raise InputError(f"momentum is for sgd, not {self.optimizer}")
        if self.powersgd and self.local_steps:
            raise InputError("local SGD sends no gradients for PowerSGD to compress: choose one")
        if self.optimizer == "muon":
            self._check_muon()
        if self.optimizer == "learned":
            self._check_learned()
        elif self.steps is not None or self.optimizer_weights is not None:
            raise InputError(f"steps and optimizer_weights are for the learned optimizer, not {self.optimizer}")

    def _check_muon(self) -> None:
        if self.parallel not in ("ddp", "zero1", "pipeline") or (self.data_parallel or 1) > 1:
            how = "data_parallel" if self.parallel == "pipeline" else self.parallel
            raise InputError(f"muon steps whole matrices, and {how} splits them: use ddp, zero1 or a plain pipeline")
        if self.offload:
            raise InputError("offload does not apply to muon, whose products of matrices belong on the device")

    def _check_learned(self) -> None:
        if self.parallel != "ddp":
            raise InputError(f"the learned optimizer reads all tensors whole, and {self.parallel} splits them: use ddp")
        if self.steps is None:
            raise InputError("the learned optimizer must know the length of the run: give it in steps")
        for name in ("lr", "weight_decay", "offload"):
            if getattr(self, name) or (name == "lr" and self.lr is not None):
                raise InputError(f"{name} does not apply to the learned optimizer")


def _presets(given: Table) -> Table:
    """This first refuses the tasks that backprop cannot train."""
    no_gradient = "the baseline needs a loss that has a gradient, and rewards have none"
    if kind_of(given) is GYM:
        raise InputError(f"{no_gradient}: use es train")
    if kind_of(given) is PROMPTS and (scheme := given.get("parallel")) in _FOR_OTHER_MODELS:
        raise InputError(
            f"--parallel {scheme} splits only {_FOR_OTHER_MODELS[scheme]}, and no pretrained model: "
            "use ddp, zero1, zero2 or zero3"
        )
    if kind_of(given) is PROMPTS and given.get("objective", "reward") == "reward":
        raise InputError(f"{no_gradient}: add --objective likelihood or --objective choice, or use es train")
    if given.get("optimizer") == "learned" and given.get("lr_schedule", "constant") != "constant":
        raise InputError("--lr-schedule does not apply to the learned optimizer, which has its own")
    return presets.for_backprop(given)


BASELINE = Program("backprop_baseline", [kind for kind in KINDS if kind is not GYM], (BaselineSettings,), _presets)
