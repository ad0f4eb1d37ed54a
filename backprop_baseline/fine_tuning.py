"""The trainer as the command uses it on a pretrained model."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from backprop_baseline import modules as anatomy
from backprop_baseline.settings import BaselineSettings
from backprop_baseline.trainer import Report, Trainer
from es.core import journal
from es.core.errors import InputError
from es.core.protocols import Transport
from es.core.settings import Table
from es.data.task import Task


class FineTuner(Trainer):
    """Its checkpoints hold only the weights that it trains. The others come from the base model, `name`.

    A language task writes its samples with the module that it loaded, on rank 0 alone. So a scheme that leaves no
    worker the whole model gets a twin, and the task's module has weights only from `whole_model` to the next step.
    """

    def __init__(self, task: Task, name: str, config: Table, group: Transport) -> None:
        _check_precision(task.model)
        self._name = name
        self._seed = config["seed"]
        self._base_hash = journal.weights_hash(task.model)
        self._tasks_model = task.model
        is_split = config["parallel"] in ("zero2", "zero3") or "local_steps" in config
        self._has_twin = is_split and group.size > 1
        model = anatomy.twin(task.model) if self._has_twin else task.model
        self._empty_tasks_model()
        super().__init__(model, task.loss, comm=group, maximize=task.maximize, **BaselineSettings.keywords(config))

    def _empty_tasks_model(self) -> None:
        if self._has_twin:
            for parameter in self._tasks_model.parameters():
                parameter.data = parameter.new_empty(0)

    def step(self, batch: Any) -> Report:
        self._empty_tasks_model()
        return super().step(batch)

    def whole_model(self) -> nn.Module | None:
        self._empty_tasks_model()
        whole = super().whole_model()
        if whole is None or not self._has_twin:
            return whole
        for own, gathered in zip(self._tasks_model.parameters(), whole.parameters(), strict=True):
            own.data = gathered.data
        return self._tasks_model

    def write_shards(self, folder: Path) -> dict[str, Any]:
        return super().write_shards(folder) | {"base_sha256": self._base_hash}

    def read_shards(self, state: dict[str, Any], folder: Path) -> None:
        has_frozen = not all(parameter.requires_grad for parameter in self._tasks_model.parameters())
        if has_frozen and state.get("base_sha256", self._base_hash) != self._base_hash:
            raise InputError(
                f"cannot resume {folder.parent}: {self._name} does not have the weights that the run began from"
            )
        super().read_shards(state, folder)

    def _flat_state(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return super()._flat_state({name: tensors[name] for name in self._stepper.parameters})


def _check_precision(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dtype == torch.bfloat16:
            raise InputError(
                f"the baseline would train {name} in bfloat16, and most of its steps would be rounded away: "
                "use --precision bfloat16 in place of --dtype, or add --lora, whose weights are float32"
            )
