"""Loading the model that a run has saved: for `es.load_policy`, `es.load_pretrained` and the commands."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from es.core.errors import InputError
from es.core.settings import without
from es.lm.settings import PromptSettings
from es.run import changes, provenance
from es.run.config import ES
from es.run.kinds import GYM, PROMPTS, kind_of, load_task
from es.run.manifest import CONFIG
from es.run.weights import load_weights, read_best

if TYPE_CHECKING:
    from es.rl.safety import Controller


def load_policy(folder: str | os.PathLike[str]) -> Controller:
    """The best policy of a run of `es train gym:...`, with its fallback. This runs the Python files of that run.

    Args:
        folder: the run's `--out`.

    Returns:
        A controller. Call it with an observation to get an action, and call its `reset()` before each episode.
    """
    path = Path(folder)
    config = ES.read_unedited(path)
    if kind_of(config) is not GYM:
        raise InputError(f"{path} is a run on {config['task']}, and not in an environment")
    loaded = load_task(config, torch.device("cpu"))
    load_weights(path, loaded.task.model, best=read_best(path) is not None)
    for doubt in provenance.read(path).doubts(changes.survey(config, loaded, None)):
        logging.getLogger("seedwise").warning("seedwise: %s", doubt)
    episodes: Any = loaded.task.loss
    return episodes.controller(loaded.task.model)


def load_pretrained(folder: str | os.PathLike[str], *, best: bool = False) -> tuple[Any, Any]:
    """The model of a run of `es train FILE.jsonl`, as it was tested.

    The base is rounded as `--quantize` rounded it, and `generate` decodes and stops as the run's test did.

    Args:
        folder: the run's `--out`.
        best: take the best model by validation, and not the last.

    Returns:
        The model and its tokenizer. An adapter gives a PEFT model.
    """
    from es.lm.task.base import load_fine_tuned

    path = Path(folder).resolve()
    config = ES.read_stored(path, of_either=True) if (path / CONFIG).is_file() else None
    if config is None or kind_of(config) is not PROMPTS:
        raise InputError(f"{folder} is not the folder of a fine-tune: give the --out of es train FILE.jsonl")
    settings = PromptSettings.of(without(config, "lora", "last") | {"model": str(path)})
    return load_fine_tuned(settings, lambda model, base: load_weights(path, model, base, best=True) if best else None)
