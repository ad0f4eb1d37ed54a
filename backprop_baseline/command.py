"""`backprop-baseline train`, as every worker runs it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn

from backprop_baseline.fine_tuning import FineTuner
from backprop_baseline.settings import BaselineSettings, fine_tuning_defaults
from backprop_baseline.trainer import Trainer
from es.core.errors import TrainingError
from es.run.command_line import Request
from es.run.job import Job
from es.run.learner import Learner


class _Learner(Learner):
    def __init__(self, trainer: Trainer, settings: BaselineSettings) -> None:
        self._trainer = trainer
        self._lr = trainer.lr
        self._seed = settings.seed
        self._about = f"{settings.optimizer} with {settings.parallel} on {trainer.size:,} parameters"

    def prepare(self, batch: Any) -> str:
        self._trainer.prepare(batch)
        return self._about

    def step(self, batch: Any, lr_factor: float) -> dict[str, Any]:
        trainer = self._trainer
        trainer.lr = None if self._lr is None else self._lr * lr_factor
        # So that a resumed run has the same dropout. Workers with the same rows must also have the same masks.
        trainer.seed_generators(hash((self._seed, trainer.steps, trainer.data_rank)) % 2**63)
        report = trainer.step(batch)
        kept = {"loss": report.loss, "lr": trainer.lr, "evaluations": 1, "bytes_sent": report.bytes_sent}
        return kept | {"phase_seconds": report.seconds}

    def state(self, folder: Path) -> dict[str, Any]:
        try:
            return self._trainer.write_shards(folder)
        except OSError as error:
            raise TrainingError(
                f"cannot write to {folder}: {error.strerror}. Mend that, and go on with --resume"
            ) from None

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        self._trainer.read_shards(state, folder)

    def model(self) -> nn.Module | None:
        return self._trainer.whole_model()

    def facts(self) -> dict[str, Any]:
        return self._trainer.measurements()


def train(request: Request[BaselineSettings]) -> int:
    job = Job(request)
    task = job.task.task
    trainer: Trainer
    if (pretrained := job.task.pretrained) is None:
        keywords = job.settings.trainer_keywords()
        trainer = Trainer(task.model, task.loss, comm=job.group, maximize=task.maximize, **keywords)
    else:
        job.record(fine_tuning_defaults(job.settings, has_adapter=pretrained.adapter is not None))
        trainer = FineTuner(task, pretrained.name, job.settings, job.group)
    status = job.run(_Learner(trainer, job.settings))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return status
