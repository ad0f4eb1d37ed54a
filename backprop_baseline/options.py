"""How the baseline trains. This needs no torch, so that a wrong option is refused at once."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields

from es.core.errors import InputError, check_choice, check_integer, check_number

SCHEMES = ("ddp", "zero1", "zero2", "zero3", "pipeline", "tensor", "hybrid", "expert")
PIPELINE_SCHEDULES = ("gpipe", "1f1b", "interleaved", "breadth-first", "zero-bubble")
OPTIMIZERS = ("adamw", "sgd", "muon", "learned")
SCHEME_OPTIONS = {
    "powersgd": "ddp",
    "local_steps": "ddp",
    "pipeline_schedule": "pipeline",
    "stages": "pipeline",
    "data_parallel": "pipeline",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `Trainer`. docs/baseline.md explains each."""

    optimizer: str = "adamw"
    lr: float | None = None
    weight_decay: float = 0.0
    momentum: float | None = None
    steps: int | None = None
    optimizer_weights: str | os.PathLike[str] | None = None
    clip: float | None = None
    precision: str = "float32"
    microbatches: int | None = None
    recompute: bool = False
    offload: bool = False
    parallel: str = "ddp"
    powersgd: int | None = None
    local_steps: int | None = None
    pipeline_schedule: str | None = None
    stages: int | None = None
    data_parallel: int | None = None

    def __post_init__(self) -> None:
        check_choice("optimizer", self.optimizer, OPTIMIZERS)
        check_choice("precision", self.precision, ("float32", "bfloat16"))
        check_choice("parallel", self.parallel, SCHEMES)
        check_choice("pipeline schedule", self.pipeline_schedule or "1f1b", PIPELINE_SCHEDULES)
        for name in ("lr", "weight_decay", "momentum", "clip"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), zero=name != "clip")
        for name in ("microbatches", "powersgd", "local_steps", "stages", "data_parallel"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)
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


NAMES = [field.name for field in fields(Options)]
