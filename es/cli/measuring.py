"""`--sigma auto` and `--lr auto`."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from es import auto, stages
from es.cli.learner import make_strategy
from es.errors import InputError
from es.objectives.function import as_objective
from es.protocols import Transport
from es.settings.evolution import AUTO, TRAINER_KEYWORDS, EsSettings
from es.tasks.task import Task
from es.trainer import Trainer

_NAMES = ("sigma", "lr")


def measured(settings: EsSettings, task: Task, batch: Any, group: Transport) -> EsSettings:
    """Numbers for the settings that are auto. Every worker must call, and gets those of the first."""
    wanted = [name for name in _NAMES if getattr(settings, name) == AUTO]
    if not wanted:
        return EsSettings()
    stages.announce(f"auto: measuring {' and '.join(wanted)}")
    sigma = None if "sigma" in wanted else settings.sigma
    if settings.method == "activity":
        if "lr" in wanted and settings.optimizer == "sgd":
            raise InputError(
                "--lr auto needs --optimizer adam or muon under --method activity: drop sgd, or give a rate"
            )
        chosen = auto.for_probes(task.model, as_objective(task.loss), batch, settings.seed, sigma)
    else:
        chosen = _for_openes(settings, task, batch, group, sigma)
    chosen = auto.Chosen(*json.loads(group.from_first(lambda: json.dumps(chosen).encode())))
    values = {name: getattr(chosen, name) for name in wanted}
    in_words = " and ".join(f"{name} {value:g}" for name, value in values.items())
    stages.announce(f"auto chose {in_words}: {chosen.reason}")
    return EsSettings(**values)


def _for_openes(settings: EsSettings, task: Task, batch: Any, group: Transport, sigma: float | None) -> auto.Chosen:
    alike = settings.without(*_NAMES, "baseline", "centre", "audit", "share_update") | EsSettings(
        compile=False, optimizer="sgd"
    )

    def losses_at(sigma: float, members: int) -> np.ndarray:
        stages.announce(f"auto: trying {members} members" + (f" at sigma {sigma:g}" if members > 2 else ""))
        strategy, _ = make_strategy(alike | EsSettings(sigma=sigma, population=members), task.model, task.maximize)
        trainer = Trainer(strategy, task.loss, comm=group, **alike.keywords(TRAINER_KEYWORDS))
        return trainer.evaluate(strategy.ask(), batch).numpy()

    return auto.for_weight_noise(
        task.model,
        losses_at,
        sigma,
        population=settings.population or 2,
        shaping=str(settings.shaping),
        optimizer=str(settings.optimizer),
    )
