"""`es eval`: the metrics of a run's saved model."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from es.cluster.resources import pick_device
from es.errors import InputError
from es.objectives.gym import recording
from es.objectives.gym.episodes import Episodes
from es.run import inputs
from es.settings.config import Config
from es.store import provenance, stored
from es.store.folder import load_weights, logged_steps, to_json
from es.store.places import CHECKPOINTS, MODEL, SUMMARY
from es.tasks.gym import split_seed
from es.tasks.load import load_task
from es.tasks.task import LoadedTask


def evaluate(folder: Path, config: Config, split: str, device: str, record: Path | None) -> int:
    if record is not None:
        recording.check_path(record)
    if "threads" in config:  # as in training, so that the figures are those of the summary
        torch.set_num_threads(config["threads"])
    task = load_task(config, pick_device(device, 0))
    notices = list(_notices(folder, config, task))
    load_weights(folder, task.task.model)
    if task.task.evaluate is None:
        raise InputError(f"{config['task']} has no evaluate function, so there is nothing to measure")
    for notice in notices:
        print(f"seedwise: {notice}", file=sys.stderr)
    print(to_json(task.metrics(split)), flush=True)
    if record is not None and isinstance(task.task.loss, Episodes):
        recording.write(record, *task.task.loss.frames(task.task.model, seed=split_seed(task.seed, split)))
    return 0


def _notices(folder: Path, config: Config, task: LoadedTask) -> Iterator[str]:
    """Why the figures may not be those of the run."""
    began = provenance.read(folder)
    first_batch = task.batch(0, config.get("batch_size", 0)) if began.samples else None
    now = inputs.survey(config, task, first_batch)
    if inputs.data_have_changed(began, now):
        yield "the task's data have changed since the run began, so these figures may be of examples that it trained on"
    yield from inputs.doubts(began, now)
    if stored.checkpoints(folder / CHECKPOINTS) and not (folder / SUMMARY).exists():
        yield (
            f"the run has reached step {max(logged_steps(folder), default=0)} and has not stopped in good order, so "
            f"{MODEL} is from an earlier stop: for the latest weights, finish the run with --resume"
        )
