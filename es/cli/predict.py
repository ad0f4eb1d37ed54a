"""`es predict`: a run's model, on new data."""

from __future__ import annotations

import argparse
from pathlib import Path

from es.core import stages
from es.core.errors import InputError
from es.core.files import check_out
from es.data.builtin import Supervised
from es.data.settings import NotationSettings
from es.run import command_line, provenance
from es.run import config as saved_settings
from es.run.kinds import kind_of, with_task_settings
from es.run.settings import EsSettings

HELP = "write a run's predictions for new rows, images or arrays"
_NOTATION = [setting for setting in NotationSettings.declared() if setting.name not in EsSettings.names()]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("input", metavar="INPUT", type=Path, help="a table, an image or a folder of them, or arrays")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="a .csv or .jsonl file")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    parser.add_argument("--device", metavar="D", default="auto", help="auto, cpu, cuda or cuda:N")
    for setting in _NOTATION:
        parser.add_argument(setting.flag, metavar=setting.metavar, help=setting.help)


def run(flags: argparse.Namespace) -> int:
    settings_class = with_task_settings(EsSettings)
    saved = saved_settings.read_either(flags.folder, settings_class)
    if change := provenance.settings_change(flags.folder, saved):
        raise InputError(f"{change}: put that back")
    if not isinstance(kind_of(saved.task), Supervised):
        raise InputError(
            f"es predict is for runs on tables, images and arrays, and {flags.folder} is of {saved.task}: "
            "load its weights into your model"
        )
    given = {one.name: one.read(one.flag, value) for one in _NOTATION if (value := getattr(flags, one.name))}
    if not flags.input.exists():
        raise InputError(f"there is no file or folder {flags.input}")
    check_out(flags.out, (".csv", ".jsonl"), flags.overwrite, flags.input)

    command_line.import_torch()
    from es.cli import predictions
    from es.cli.predictor import Predictor

    with stages.shown_alone():
        predictor = Predictor(flags.folder, saved, flags.device)
        count = predictions.write(flags.out, predictor.blocks(flags.input, NotationSettings(**given)))
    print(f"{count:,} predictions of {predictor.about} are in {flags.out}")
    return 0
