"""`es compare`: the metrics along the straight line between two runs' weights."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from es.cli.evaluate import run_settings
from es.core import stages
from es.core.errors import InputError
from es.core.files import check_out
from es.core.readers import integer
from es.core.settings.common import RunSettings
from es.run import command_line
from es.run.kinds import kind_of, own_settings

HELP = "measure the barrier between two runs' weights"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", type=Path, nargs=2, help="runs of one task and model")
    parser.add_argument("--out", metavar="FILE", type=Path, help="a figure, as .png, .svg or .pdf")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    parser.add_argument("--points", metavar="N", default="11", help="along the line, both ends included")
    parser.add_argument("--split", choices=("test", "validation"), default="test")
    parser.add_argument("--best", action="store_true", help="take the best models by validation, and not the last")
    parser.add_argument("--data", metavar="DIR", help="where the IDX files are now, if they have moved")
    parser.add_argument("--device", metavar="D", help="auto, cpu, cuda or cuda:N")


def run(flags: argparse.Namespace) -> int:
    points = integer(3, 1001)("--points", flags.points)
    settings, other = (run_settings(folder, flags.data, flags.device) for folder in flags.folders)
    if Path(settings.task).name != Path(other.task).name:
        raise InputError(f"the runs are of different tasks: {settings.task} and {other.task}")
    if unlike := _unlike_flags(settings, other):
        print(f"seedwise: the runs differ in {', '.join(unlike)}. Both are measured with the first's", file=sys.stderr)
    if flags.out is not None:
        check_out(flags.out, (".png", ".svg", ".pdf"), flags.overwrite)

    command_line.import_torch()
    from es.cli import line
    from es.run.folder import to_json

    with stages.shown_alone():
        found = line.measure(flags.folders, settings, points, flags.split, flags.best)
    print(to_json(found))
    if flags.out is not None:
        line.draw(found, [folder.resolve().name for folder in flags.folders], flags.split, flags.out)
    return 0


def _unlike_flags(first: RunSettings, second: RunSettings) -> list[str]:
    """Of those that make the model and the task. Weights of the same shapes may mean something else under them."""
    making = {"model", *(one.name for one in own_settings(kind_of(first.task)))}
    deciding = [one for one in first.declared() if one.name in making and one.has_flag and one.fixed]
    return [one.flag for one in deciding if getattr(first, one.name) != getattr(second, one.name)]
