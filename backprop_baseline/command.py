"""`backprop-baseline train`, as every worker runs it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn

from backprop_baseline.fine_tuning import FineTuner
from backprop_baseline.settings import BaselineSettings
from backprop_baseline.trainer import Trainer
from es.core.errors import TrainingError
from es.core.settings import Table
from es.run import command_line, presets
from es.run.learner import Learner
from es.run.loop import Run


class _Learner(Learner):
    def __init__(self, trainer: Trainer, config: Table) -> None:
        self._trainer = trainer
        self._lr = trainer.lr
        self._seed = config["seed"]
        self._about = f"{config['optimizer']} with {config['parallel']} on {trainer.size:,} parameters"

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


def train(request: command_line.Request) -> int:
    run = Run(request)
    task = run.task.task
    trainer: Trainer
    if (pretrained := run.task.pretrained) is None:
        keywords = BaselineSettings.keywords(run.config)
        trainer = Trainer(task.model, task.loss, comm=run.transport, maximize=task.maximize, **keywords)
    else:
        run.record(lr=presets.fine_tuning_rate(run.config, has_adapter=pretrained.adapter is not None))
        trainer = FineTuner(task, pretrained.name, run.config, run.transport)
    status = command_line.train(run, _Learner(trainer, run.config))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return status
