"""`es predict`: a run's model, on new data."""

from __future__ import annotations

import argparse
from pathlib import Path

from es.core import stages
from es.core.errors import InputError
from es.core.files import check_out
from es.core.settings import from_flags
from es.data.settings import DataSettings
from es.run import command_line
from es.run.config import ES
from es.run.kinds import kind_of

HELP = "write a run's predictions for new rows, images or arrays"
_NOTATION = [ES.settings[name] for name in ("encoding", "decimal", "dates")]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("input", metavar="INPUT", type=Path, help="a table, an image or a folder of them, or arrays")
    parser.add_argument("--out", metavar="FILE", type=Path, required=True, help="a .csv or .jsonl file")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    parser.add_argument("--device", metavar="D", default="auto", help="auto, cpu, cuda or cuda:N")
    for setting in _NOTATION:
        setting.add_flag(parser)


def run(flags: argparse.Namespace) -> int:
    config = ES.read_stored(flags.folder, of_either=True)
    if edit := ES.edit_of(flags.folder):
        raise InputError(f"{edit}: put that back")
    if kind_of(config).settings is not DataSettings:
        raise InputError(
            f"es predict is for runs on tables, images and arrays, and {flags.folder} is of {config['task']}: "
            "load its weights into your model"
        )
    notation = from_flags(flags, _NOTATION)
    if not flags.input.exists():
        raise InputError(f"there is no file or folder {flags.input}")
    check_out(flags.out, (".csv", ".jsonl"), flags.overwrite, flags.input)

    command_line.import_torch()
    from es.data import predict as predictions
    from es.data.predict import Predictor

    with stages.shown_alone():
        predictor = Predictor(flags.folder, config, flags.device)
        count = predictions.write(flags.out, predictor.blocks(flags.input, notation))
    print(f"{count:,} predictions of {predictor.about} are in {flags.out}")
    return 0
