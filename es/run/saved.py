"""`es.load_policy`: the controller of a run folder."""

from __future__ import annotations

import logging
import os
from pathlib import Path

import torch

from es.core.errors import InputError
from es.rl.controller import Controller
from es.rl.episodes import Episodes
from es.run import best, provenance
from es.run import changes as inputs
from es.run import config as saved_settings
from es.run.folder import load_weights
from es.run.kinds import kind_of, with_task_settings
from es.run.load import load_task
from es.run.settings import EsSettings


def load_policy(folder: str | os.PathLike[str]) -> Controller:
    """The best policy of a run of `es train gym:...`, with its fallback. This runs the Python files of that run."""
    path = Path(folder)
    settings = saved_settings.read_unedited(path, with_task_settings(EsSettings))
    if not kind_of(settings.task).plays_episodes:
        raise InputError(f"{path} is a run on {settings.task}, and not in an environment")
    loaded = load_task(settings, torch.device("cpu"))
    task = loaded.task
    load_weights(path, task.model, the_best=best.read(path) is not None)
    for doubt in inputs.doubts(provenance.read(path), inputs.survey(settings, loaded, None)):
        logging.getLogger("seedwise").warning("seedwise: %s", doubt)
    assert isinstance(task.loss, Episodes)
    return task.loss.controller(task.model)
