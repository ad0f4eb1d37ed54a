"""A job's strategy and trainer. What is chosen on the way is recorded in the job's settings."""

from __future__ import annotations

import math

from es.core.errors import AUTO
from es.core.settings.schedules import SCHEDULES
from es.run.compiling import compiles_by_default
from es.run.evolution import make_strategy, make_trainer
from es.run.job import Job
from es.run.journalling import JournallingTrainer
from es.run.settings import EsSettings
from es.strategies.auto.measure import Outlook


def set_up(job: Job[EsSettings]) -> JournallingTrainer:
    """Every worker must call."""
    task = job.task.task
    fine_tunes = job.task.pretrained is not None
    measured = tuple(name for name in ("sigma", "lr") if getattr(job.settings, name) == AUTO)
    if not job.resumes:  # The numbers in another run's config.toml are given ones.
        job.settings = job.settings.without("measured")
    job.record(EsSettings(measured=measured or None))
    job.record(EsSettings(min_chunks=job.group.size))
    if fine_tunes and measured:
        job.record(EsSettings(per_tensor=False))
    strategy, chosen = make_strategy(job.settings, task.model, task.maximize)
    job.record(chosen)
    job.record(EsSettings(compile=compiles_by_default(job.settings, strategy, task.loss, job.first_batch)))
    settings = job.settings
    trainer = make_trainer(settings, strategy, task.loss, job.group)
    if measured:
        seconds = (settings.seconds or math.inf) * job.group.size
        outlook = Outlook(settings.steps or math.inf, seconds, SCHEDULES[str(settings.lr_schedule)], fine_tunes)
        trainer.measure(job.first_batch, outlook)
        job.settings |= EsSettings(sigma=strategy.controls()["sigma"], lr=strategy.controls()["lr"])
    return trainer
