"""From the settings of a run to a strategy and a trainer, and that trainer as the run loop uses it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from es.core import journal
from es.core.errors import InputError
from es.core.muon import roles_of
from es.core.observations import ObservationNorm
from es.core.protocols import Transport
from es.core.settings.base import flag_of
from es.data.task import LoadedTask
from es.distributed.swarm.transport import credit_list
from es.run.journalling import JournallingTrainer
from es.run.learner import Learner
from es.run.settings import OFF, STRATEGY_KEYWORDS, TRAINER_KEYWORDS, EsSettings
from es.strategies.base import Strategy
from es.strategies.methods import check_options, strategy_class


class EsLearner(Learner):
    keeps_journal = True

    def __init__(self, trainer: JournallingTrainer, task: LoadedTask, settings: EsSettings) -> None:
        self._trainer = trainer
        self._task = task
        self._settings = settings
        self._credits: dict[str, Any] = {}

    def prepare(self, batch: Any) -> str:
        chunk_size = self._trainer.prepare(batch)
        trials = f"{self._settings.population} members in chunks of {chunk_size}" if chunk_size else "probes"
        return f"{self._settings.method} on {self._trainer.strategy.space.size:,} parameters: {trials}"

    def step(self, batch: Any, lr_factor: float) -> dict[str, Any]:
        strategy: Any = self._trainer.strategy
        if self._settings.lr is not None:
            strategy.lr = self._settings.lr * lr_factor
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
        return self._trainer.checkpoint_state(with_frozen=self._task.pretrained is None) | self._of_volunteers(dict)

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        self._trainer.load_state_dict(state)
        self._credits = state.get("volunteers", {})

    def credits(self) -> dict[str, Any]:
        """Those of the run's volunteers. They are kept through a resume that has none."""
        return self._credits

    def _of_volunteers(self, form: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
        credits = self.credits()
        return {"volunteers": form(credits)} if credits or self._settings.listen not in (None, OFF) else {}

    def model(self) -> nn.Module:
        return self._task.task.model

    def facts(self) -> dict[str, Any]:
        return {"chunk_size": self._trainer.chunk_size} | self._of_volunteers(credit_list)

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
        header: dict[str, Any] = {
            "searched": searched,
            "norms": [name and f"{name}." for name in counting],
            "maximize": strategy.maximize,
            **strategy.space.rules(),
        }
        if scales := getattr(strategy, "scales", None):
            header["scales"] = scales
        if self._settings.optimizer == "muon":
            header["roles"] = [role.value for role in roles_of(model, strategy.space.tensors)]
        if (base := self._task.pretrained) is not None:
            name = Path(base.name).name if Path(base.name).is_absolute() else base.name
            header["base"] = {"name": name, "sha256": journal.weights_hash(model)}
            if base.labels is not None:
                header["base"]["labels"] = base.labels
        return header

    def entry(self) -> dict[str, Any]:
        return self._trainer.entry()

    def redo(self, entry: dict[str, Any], batch: Any) -> None:
        self._trainer.redo(entry, batch)


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The same for two names of one tensor."""
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def make_strategy(settings: EsSettings, model: nn.Module, maximize: bool) -> tuple[Strategy[Any], EsSettings]:
    """The strategy, and as a layer of defaults the values that it has chosen."""
    kind = strategy_class(settings.method)
    keywords = settings.keywords(STRATEGY_KEYWORDS)
    check_options(kind, keywords, flag_of, f"--method {settings.method}")
    strategy: Strategy[Any] = kind(model, seed=settings.seed, maximize=maximize, **keywords)

    own: dict[str, Any] = strategy.settings() | _rates(strategy)
    chosen = EsSettings(**{name: own[name] for name in STRATEGY_KEYWORDS if name in own})
    if settings.over(chosen).lr is not None:  # Starts can be compared only at one rate.
        return strategy, chosen | EsSettings(lr_schedule="constant" if "starts" in own else "linear")
    if settings.lr_schedule not in (None, "constant"):
        raise InputError(f"--lr-schedule does not apply to --method {settings.method}, which sets its own step size")
    return strategy, chosen | EsSettings(lr_schedule="constant")


def make_trainer(settings: EsSettings, strategy: Strategy[Any], loss: Any, group: Transport) -> JournallingTrainer:
    trainer = JournallingTrainer(strategy, loss, comm=group, **settings.keywords(TRAINER_KEYWORDS))
    if settings.audit and not group.has_peers:
        group.notify("one worker has no other to audit it")
    needed = settings.starts * settings.start_steps if settings.starts and settings.start_steps else 0
    if needed > (settings.steps or 0):
        group.notify(
            f"the {settings.starts} starts take {needed:,} steps. If the run ends sooner, its last model is of an "
            "unfinished start: resume it, or use its best model"
        )
    return trainer


def _rates(strategy: Strategy[Any]) -> dict[str, float]:
    return {name: getattr(strategy, name) for name in ("lr", "sigma") if hasattr(strategy, name)}
