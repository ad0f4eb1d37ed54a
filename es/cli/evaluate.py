"""`es eval`: the metrics of a run's saved model."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from es.core import stages, stored
from es.core.errors import InputError
from es.core.readers import integer
from es.rl.settings import GymSettings
from es.run import command_line, provenance
from es.run import config as saved_settings
from es.run import manifest as ownership
from es.run.kinds import kind_of, with_task_settings
from es.run.places import ADAPTER, ADAPTER_CONFIG, CHECKPOINTS, SUMMARY
from es.run.presets import with_defaults
from es.run.settings import EsSettings

if TYPE_CHECKING:
    from es.data.task import LoadedTask

HELP = "print the metrics of a run's model as JSON"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--split", choices=("test", "validation"), default="test")
    parser.add_argument("--best", action="store_true", help="take the best model by validation, and not the last")
    parser.add_argument("--data", metavar="DIR", help="where the IDX files are now, if they have moved")
    parser.add_argument("--device", metavar="D", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--episodes", metavar="N", help="for gym: how many to play")
    parser.add_argument("--record", metavar="FILE", type=Path, help="for gym: write an episode as .gif or .mp4")


def run(flags: argparse.Namespace) -> int:
    settings = _settings(flags)
    command_line.import_torch()
    with stages.shown_alone():
        _evaluate(flags.folder, settings, flags.split, flags.record, flags.best)
    return 0


def run_settings(folder: Path, data: str | None, device: str | None) -> EsSettings:
    """Those with which the model of either trainer's run is loaded."""
    settings_class = with_task_settings(EsSettings)
    saved = saved_settings.read_either(folder, settings_class)
    if change := provenance.settings_change(folder, saved):
        print(f"seedwise: {change}", file=sys.stderr)
    settings = with_defaults(saved.seen_as(settings_class) | EsSettings(data=data or None))
    kind = kind_of(settings.task)
    if kind.fine_tunes:
        settings = _from_own_files(folder, settings)
    return settings | EsSettings(device=device or kind.eval_device)


def _settings(flags: argparse.Namespace) -> EsSettings:
    """The run's, with the changes that the flags ask for."""
    settings = run_settings(flags.folder, flags.data, flags.device)
    if (flags.episodes or flags.record) and not kind_of(settings.task).plays_episodes:
        raise InputError("--episodes and --record are for gym: tasks")
    if flags.episodes:
        settings |= GymSettings(eval_episodes=integer(1, 10**6)("--episodes", flags.episodes))
    return settings


def _from_own_files(folder: Path, settings: EsSettings) -> EsSettings:
    """The model that a fine-tune began from may be out of reach by now. An adapter still needs its base."""
    model_config = ADAPTER_CONFIG if ownership.weights_name(folder) == ADAPTER else "config.json"
    if not (folder / model_config).is_file():
        return settings
    return settings.without("lora") | EsSettings(model=str(folder.resolve()))


def _evaluate(folder: Path, settings: EsSettings, split: str, record: Path | None, best: bool) -> None:
    import torch

    from es.distributed.resources import pick_device
    from es.rl import recording
    from es.run.folder import load_weights, to_json
    from es.run.load import load_task

    if record is not None:
        recording.check_path(record)
    if settings.threads is not None:  # as in training, so that the figures are those of the summary
        torch.set_num_threads(settings.threads)
    task = load_task(settings, pick_device(settings.device, 0))
    notices = list(_notices(folder, settings, task, best))
    load_weights(folder, task.task.model, task.pretrained, best)
    if task.task.evaluate is None:
        raise InputError(f"{settings.task} has no evaluate function, so there is nothing to measure")
    for notice in notices:
        print(f"seedwise: {notice}", file=sys.stderr)
    print(to_json(task.metrics(split)), flush=True)
    if record is not None:
        kind_of(settings.task).record_episode(task, split, record)


def _notices(folder: Path, settings: EsSettings, task: LoadedTask, best: bool) -> Iterator[str]:
    """Why the figures may not be those of the run. Data that would be split anew are refused."""
    from es.run import changes as inputs
    from es.run.folder import logged_steps

    began = provenance.read(folder)
    first_batch = task.batch(0, settings.batch_size or 0) if began.samples else None
    now = inputs.survey(settings, task, first_batch)
    if began.data not in (None, now.data):
        raise InputError(
            f"the task's data have changed since {folder} began, so examples that it trained on could now be held "
            "out: restore them. For a model's answers on new data, use es predict"
        )
    if inputs.data_have_changed(began, now):
        yield "the task's data have changed since the run began, so these figures may be of examples that it trained on"
    yield from inputs.doubts(began, now)
    if not best and stored.checkpoints(folder / CHECKPOINTS) and not (folder / SUMMARY).exists():
        yield (
            f"the run has reached step {max(logged_steps(folder), default=0)} and has not stopped in good order, so "
            f"{ownership.weights_name(folder)} is from an earlier stop: "
            "for the latest weights, finish the run with --resume"
        )
