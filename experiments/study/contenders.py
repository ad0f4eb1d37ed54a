"""The study's models and trainers. Each starts from the tuned defaults of its own command."""

from __future__ import annotations

import copy
import math
from functools import cache
from typing import Any

import torch

import backprop_baseline
import es
from backprop_baseline import settings as baseline
from backprop_baseline.settings import PIPELINE_SCHEDULES
from es.data import datasets
from es.data.examples import Examples
from es.data.models import for_arrays
from es.run import config
from es.run.evolution import make_strategy
from es.run.kinds import load_task
from es.run.settings import TrainerSettings
from es.strategies.methods import work_of
from experiments import harness

# Small, middle and large. Each has four parts, for the pipelines with two stages a worker.
MODELS = {
    "mlp": [f"mlp:width={width},depth=3" for width in (32, 256, 1024)],
    "transformer": [f"transformer:width={width}" for width in (12, 40, 136)],
}
ALL_MODELS = [model for sizes in MODELS.values() for model in sizes]
LEVELS = {"mlp": (0.75, 0.85), "transformer": (0.5, 0.75)}  # of accuracy on Fashion-MNIST
ES = {"OpenES": {"method": "openes"}, "ActivityES": {"method": "activity"}}
DATA_PARALLEL = {
    "DDP": {},
    "PowerSGD": {"powersgd": 2},
    "local SGD": {"local_steps": 8},
    **{f"ZeRO-{stage}": {"parallel": f"zero{stage}"} for stage in (1, 2, 3)},
}
PIPELINES = {name: {"parallel": "pipeline", "pipeline_schedule": name} for name in PIPELINE_SCHEDULES}
CONTENDERS = ES | DATA_PARALLEL | PIPELINES
LARGE = 8  # On a slow link backprop may also take batches this many times as large, to need fewer steps.
# The full estimator sends far less on an MLP. On a transformer, the batch and optimizer are backprop's.
_ACTIVITY = {
    "mlp": {"estimator": "full"},
    "transformer": {
        "estimator": "local",
        "optimizer": "adam",
        "probes": 16,
        "batch_size": 16,
        "lr": 3e-3,
        "damping": 0,
    },
}


def levels(model: str) -> tuple[float, float]:
    return LEVELS[model.partition(":")[0]]


def settings_of(name: str, model: str) -> dict[str, Any]:
    return CONTENDERS[name] | (_ACTIVITY[model.partition(":")[0]] if name == "ActivityES" else {})


def learns_as(name: str) -> str:
    """The contender with the same updates. ZeRO and the pipelines have those of DDP, and of one worker."""
    return name if name in (*ES, "PowerSGD", "local SGD") else "DDP"


@cache
def _task(data: str, kind: str) -> Any:
    return load_task({"task": "fashion-mnist", "data": data, "model": kind}, harness.CPU).task


@cache
def _examples(data: str) -> Examples:
    return datasets.as_examples(datasets.read_idx(data))


def _scaled(settings: dict[str, Any], work: str, scale: int) -> dict[str, Any]:
    return settings | {work: settings[work] * scale}


class Entrant:
    """One trainer on a new model. `scale` multiplies a step's work: OpenES's population, or else the batch."""

    def __init__(
        self, data: str, model: str, name: str, seed: int = 0, scale: int = 1, comm: Any = None, **settings: Any
    ) -> None:
        self.task, self.steps, self._data = _task(data, model.partition(":")[0]), 0, data
        self.model: Any = copy.deepcopy(self.task.model)
        torch.manual_seed(seed)
        self.model.network = for_arrays(model, (1, 28, 28), 10).eval()
        self.parameters, self._first = sum(p.numel() for p in self.model.parameters()), 10_007 * seed
        given = {"task": "fashion-mnist", "model": model, "seed": seed} | settings_of(name, model) | settings
        self.settings: Any
        self.trainer: Any
        if name in ES:
            self.settings = _scaled(config.ES.resolve(given), work_of(given["method"]), scale)
            strategy, chosen = make_strategy(self.settings, self.model, False)
            self.settings = chosen | self.settings
            options = TrainerSettings.keywords(self.settings) | {"precision": self.settings.get("precision", "float32")}
            # Each worker stands for a host, so they share no memory.
            self.trainer = es.Trainer(strategy, self.task.loss, comm=comm, share_update=False, **options)
        else:
            self.settings = _scaled(baseline.BASELINE.resolve(given), "batch_size", scale)
            options = baseline.BaselineSettings.keywords(self.settings)
            self.trainer = backprop_baseline.Trainer(self.model, self.task.loss, comm=comm, **options)

    def batch(self) -> Any:
        return self.task.batch(self._first + self.steps, self.settings["batch_size"])

    def held_out(self, split: str, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """At most `count` examples of a split, evenly spaced."""
        examples = _examples(self._data)
        rows = examples.splits[split][:: math.ceil(len(examples.splits[split]) / count)]
        return torch.from_numpy(examples.inputs(rows)).float(), torch.from_numpy(examples.y[rows])

    def step(self, lr_factor: float = 1.0) -> Any:
        getattr(self.trainer, "strategy", self.trainer).lr = self.settings["lr"] * lr_factor
        report = self.trainer.step(self.batch())
        self.steps += 1
        return report
