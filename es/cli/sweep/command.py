"""`es sweep`: its flags."""

from __future__ import annotations

import argparse
from pathlib import Path

from es.core.errors import InputError
from es.core.readers import integer
from es.core.settings import Table
from es.distributed.mpi.environment import launcher_size
from es.run.config import ES
from es.run.settings import SHARING

HELP = "run both trainers over a grid, and report"
_OF_ES = [ES.settings[name] for name in SHARING]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("plan", metavar="PLAN", help="a TOML file, or a preset: quick or full")
    parser.add_argument(
        "--out", metavar="DIR", type=Path, required=True, help="runs that are finished there are skipped"
    )
    parser.add_argument("--workers", metavar="N,N", help="in place of those at the plan's top")
    parser.add_argument("--data", metavar="DIR", type=Path, help="the folder of IDX files for mnist or fashion-mnist")
    for setting in _OF_ES:
        parser.add_argument(setting.flag, metavar=setting.metavar, help=f"for the runs of ES. {setting.help}")
    parser.add_argument("--launcher", metavar="COMMAND", help="starts each run, as in 'srun --ntasks {workers}'")
    parser.add_argument("--dry-run", action="store_true", help="only print the commands")


def run(flags: argparse.Namespace) -> int:
    from es.cli.sweep.plan import plan
    from es.cli.sweep.runner import Sweep, read_launcher

    if launcher_size() is not None:
        raise InputError("a sweep starts its own jobs: run it once, and name mpirun or srun in --launcher")
    overrides: Table = {}
    if flags.data:
        overrides["data"] = str(flags.data.resolve())
    if flags.workers is not None:
        overrides["workers"] = [integer(1, 4096)("--workers", count) for count in flags.workers.split(",")]
    for setting in _OF_ES:
        if (value := getattr(flags, setting.name)) is not None:
            overrides[setting.name] = setting.read(setting.flag, value)
    runs = plan(flags.plan, overrides)
    launcher = [] if flags.launcher is None else read_launcher(flags.launcher)

    sweep = Sweep(runs, flags.out, launcher)
    sweep.describe()
    if flags.dry_run:
        sweep.list_commands()
    else:
        sweep.run()
    return 0
