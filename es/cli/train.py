"""`es train`, as every worker runs it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn

import es
from es.cli.journalling import JournallingTrainer
from es.cli.settings import STRATEGY
from es.errors import InputError
from es.methods import MODULE_METHODS, check_options
from es.observations import ObservationNorm
from es.run.command_line import Request
from es.run.job import Job
from es.run.learner import Learner
from es.settings.config import Config
from es.store import journal
from es.strategies.base import Strategy
from es.tasks.task import LoadedTask


class _Learner(Learner):
    def __init__(self, trainer: JournallingTrainer, task: LoadedTask, config: Config) -> None:
        self._trainer, self._task, self._config = trainer, task, config

    def prepare(self, batch: Any) -> str:
        config, chunk_size = self._config, self._trainer.prepare(batch)
        trials = f"{config['population']} members in chunks of {chunk_size}" if chunk_size else "probes"
        return f"{config['method']} on {self._trainer.strategy.space.size:,} parameters: {trials}"

    def step(self, batch: Any, lr_factor: float) -> dict[str, Any]:
        strategy: Any = self._trainer.strategy
        if "lr" in self._config:
            strategy.lr = self._config["lr"] * lr_factor
        report = self._trainer.step(batch)
        return {
            "loss": report.loss,
            **_rates(strategy),
            "evaluations": report.evaluations,
            "nonfinite": report.nonfinite,
            "bytes_sent": report.bytes_sent,
            "phase_seconds": report.seconds,
        }

    def state(self, folder: Path) -> dict[str, Any]:
        return self._trainer.live_state()

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        self._trainer.load_state_dict(state)

    def model(self) -> nn.Module:
        return self._task.task.model

    def facts(self) -> dict[str, Any]:
        return {"chunk_size": self._trainer.chunk_size}

    def journal_header(self) -> dict[str, Any]:
        model, strategy = self.model(), self._trainer.strategy
        names: dict[tuple[Any, ...], list[str]] = {}
        for name, tensor in model.state_dict().items():
            if isinstance(tensor, torch.Tensor):
                names.setdefault(_place(tensor), []).append(name)
        searched = [
            [name, *(tie for tie in names.get(_place(tensor), []) if tie != name)]
            for name, tensor in strategy.space.named().items()
        ]
        counting = [name for name, part in model.named_modules() if isinstance(part, ObservationNorm) and part.training]
        header = {
            "searched": searched,
            "norms": [name and f"{name}." for name in counting],
            "maximize": strategy.maximize,
            "revision": strategy.space.revision,
            "views": list(strategy.space.ties.items()),
            "padding_rows": list(strategy.space.padding_rows.items()),
        }
        base = self._task.pretrained
        return header | ({} if base is None else {"base": {"name": base.name, "sha256": journal.weights_hash(model)}})

    def entry(self) -> dict[str, Any]:
        return self._trainer.entry()

    def redo(self, entry: dict[str, Any], batch: Any) -> None:
        self._trainer.redo(entry, batch)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The same for two names of one tensor."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def train(request: Request) -> int:
    job = Job(request)
    config, task = job.config, job.task.task
    strategy = make_strategy(config, task.model, task.maximize)
    options: Config = {name: config[name] for name in ("chunk_size", "precision", "audit") if name in config}
    trainer = JournallingTrainer(strategy, task.loss, comm=job.group, centre=config.get("centre") == "on", **options)
    if config.get("audit") and job.group.size == 1:
        job.group.notify("one worker has no other to audit it")
    return job.run(_Learner(trainer, job.task, config))


def make_strategy(config: Config, model: nn.Module, maximize: bool) -> Strategy[Any]:
    """Build the strategy, and record in `config` the defaults that it chose."""
    kind = getattr(es, MODULE_METHODS[config["method"]])
    options = [setting.name for setting in STRATEGY] + ["lr", "weight_decay"]
    given = {name: config[name] for name in options if name in config}
    check_options(kind, given, lambda name: f"--{name.replace('_', '-')}", f"--method {config['method']}")
    strategy: Strategy[Any] = kind(model, seed=config["seed"], maximize=maximize, **given)
    chosen = strategy.settings() | _rates(strategy)
    config.update({name: chosen[name] for name in options if chosen.get(name) is not None and name not in config})
    if "lr" in config:
        config.setdefault("lr_schedule", "linear")
    elif config.setdefault("lr_schedule", "constant") != "constant":
        raise InputError(f"--lr-schedule does not apply to --method {config['method']}, which sets its own step size")
    return strategy


def _rates(strategy: Strategy[Any]) -> dict[str, float]:
    return {name: getattr(strategy, name) for name in ("lr", "sigma") if hasattr(strategy, name)}
