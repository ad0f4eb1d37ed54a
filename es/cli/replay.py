"""`es replay`: the model of any step, from the start weights and the journal."""

from __future__ import annotations

import argparse
from pathlib import Path

from es.core.errors import InputError
from es.core.readers import integer
from es.run import command_line
from es.run.config import ES
from es.run.kinds import PROMPTS, kind_of


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--step", metavar="N", help="by default the last")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True)
    parser.add_argument("--model", metavar="M", help="where the base language model is now, if it has moved")


def run(flags: argparse.Namespace) -> int:
    config = ES.read_unedited(flags.folder)
    step = None if flags.step is None else integer(0)("--step", flags.step)
    if flags.model:
        if kind_of(config) is not PROMPTS:
            raise InputError("--model is for runs that fine-tune a language model")
        folder = Path(flags.model)
        config["model"] = str(folder.resolve()) if folder.is_dir() else flags.model

    command_line.import_torch()
    from es.run.replay import replay

    replay(flags.folder, config, step, flags.out)
    return 0
