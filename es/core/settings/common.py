"""The settings that both trainers have."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from es.core.readers import any_number, choice, integer, number, switch, text, texts
from es.core.settings.base import Settings, setting
from es.core.settings.paths import anchor_model, anchor_path
from es.core.settings.schedules import SCHEDULES

BUDGET = frozenset({"steps", "seconds"})


@dataclass(frozen=True, kw_only=True)
class RunSettings(Settings):
    task: str = setting("TASK", text, "what to train", default="")  # A command takes this field from the task kinds.
    model: str | None = setting(
        "M",
        text,
        "built in and sized, as in mlp:width=512,depth=3, or a language model's name or folder",
        anchor=anchor_model,
    )
    data: str | None = setting(
        "DIR",
        text,
        "the folder of IDX files for mnist or fashion-mnist",
        fixed=False,
        incidental=True,
        anchor=anchor_path,
    )
    freeze: tuple[str, ...] | None = setting(
        "PATTERN", texts, "do not train parameters that match, such as '*.bias'", repeated=True
    )
    seed: int = setting("N", integer(0, 2**63 - 1), "fixes the start weights, the batches and the noise", default=0)
    batch_size: int | None = setting("B", integer(1, 2**24), "examples a step, for all workers together")
    lr: float | None = setting("R", number(zero=True), "the learning rate, before the schedule")
    lr_schedule: str | None = setting("NAME", choice(SCHEDULES), f"{', '.join(SCHEDULES)}; it spans the budget")
    weight_decay: float | None = setting("R", number(zero=True), "decoupled weight decay")
    steps: int | None = setting("N", integer(1), "stop after N steps in all", fixed=False)
    seconds: float | None = setting("S", number(), "stop after S seconds of training in all", fixed=False)
    target: float | None = setting("V", any_number, "stop when the main validation metric is as good as V", fixed=False)
    patience: int | None = setting(
        "N", integer(1), "stop when N validations in a row have not beaten the best", fixed=False
    )
    validate_every: int = setting("N", integer(1), "steps between validations", default=50, fixed=False)
    checkpoint_seconds: float = setting(
        "S", number(zero=True), "training time between checkpoints", default=60.0, fixed=False, incidental=True
    )
    tensorboard: bool | None = setting(
        "ON", switch, "on: write live curves to the run's folder", fixed=False, incidental=True
    )
    workers: int | None = setting("N", integer(1, 4096), "start N workers on this host with mpirun", fixed=False)
    timeout: float | None = setting(
        "S", number(), "how long workers wait for one that has stalled", fixed=False, incidental=True
    )
    threads: int | None = setting("N", integer(1, 4096), "threads for each worker", fixed=False)
    device: str = setting("D", text, "auto, cpu, cuda or cuda:N", default="auto", fixed=False)
    precision: str | None = setting(
        "P", choice(("float32", "bfloat16")), "of the forward pass; on a GPU, bfloat16 for classes and text by default"
    )

    def over(self, *layers: Settings) -> Self:
        """A budget that is given replaces the default one whole."""
        if BUDGET & self.given:
            layers = tuple(layer.without(*BUDGET) for layer in layers)
        return super().over(*layers)

    @property
    def optimizer_file(self) -> str | None:
        """The file of the optimizer's own weights, for a trainer that reads one."""
        return None
