"""The `es` command. It imports torch only once the arguments are known to be good."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import es
from es.cli.prompts import write_prompts
from es.cli.settings import SETTINGS, with_defaults
from es.cluster.mpi.environment import launcher_size
from es.errors import InputError
from es.run import command_line
from es.settings import config as configs
from es.store import provenance
from es.tasks.names import kind_of


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser, commands = command_line.make_parser("es", es.__doc__)
    command_line.add_train(commands, SETTINGS)

    evaluate = commands.add_parser("eval", help="print the metrics of a run's model as JSON", allow_abbrev=False)
    evaluate.add_argument("folder", metavar="DIR", type=Path)
    evaluate.add_argument("--split", choices=("test", "validation"), default="test")
    evaluate.add_argument("--data", metavar="DIR", help="where the IDX files are now, if they have moved")
    evaluate.add_argument("--device", metavar="D", help="auto, cpu, cuda or cuda:N")
    evaluate.add_argument("--episodes", metavar="N", help="for gym: how many to play")
    evaluate.add_argument("--record", metavar="FILE", type=Path, help="for gym: write an episode as .gif or .mp4")

    prompts = commands.add_parser("prompts", help="write arithmetic prompts to fine-tune on", allow_abbrev=False)
    prompts.add_argument("kind", choices=("sums", "countdown"))
    prompts.add_argument("--out", metavar="FILE.jsonl", type=Path, required=True)
    prompts.add_argument("--count", metavar="N", default=2000, help="the most to write")
    prompts.add_argument("--seed", metavar="N", default=0)

    replay = commands.add_parser("replay", help="rebuild a step's model from a run's journal", allow_abbrev=False)
    replay.add_argument("folder", metavar="DIR", type=Path)
    replay.add_argument("--step", metavar="N", help="by default the last")
    replay.add_argument("--out", metavar="DIR", type=Path, required=True)
    replay.add_argument("--model", metavar="M", help="where the base language model is now, if it has moved")

    sweep = commands.add_parser("sweep", help="run both trainers over a grid, and report", allow_abbrev=False)
    sweep.add_argument("plan", metavar="PLAN", help="a TOML file, or a preset: quick or full")
    sweep.add_argument(
        "--out", metavar="DIR", type=Path, required=True, help="runs that are finished there are skipped"
    )
    sweep.add_argument("--workers", metavar="N,N", help="in place of those at the plan's top")
    sweep.add_argument("--data", metavar="DIR", type=Path, help="the folder of IDX files for mnist or fashion-mnist")
    sweep.add_argument("--launcher", metavar="COMMAND", help="starts each run, as in 'srun --ntasks {workers}'")
    sweep.add_argument("--dry-run", action="store_true", help="only print the commands")

    report = commands.add_parser("report", help="turn run folders into one HTML page", allow_abbrev=False)
    report.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="a run, or a folder with runs under it")
    report.add_argument("--out", metavar="FILE.html", type=Path, required=True)
    report.add_argument("--target", metavar="V", help="also give the time to this main validation metric")

    commands.add_parser("doctor", help="check MPI, devices and threads")
    return command_line.parse(parser, commands, arguments)


def _train(flags: argparse.Namespace, arguments: list[str]) -> int:
    request = command_line.train_request(flags, SETTINGS, with_defaults)
    if request.needs_launch:
        return command_line.launch_train("es", request, arguments, survive=True)

    command_line.import_torch()
    from es.cli.train import train

    return train(request)


def _evaluate(flags: argparse.Namespace) -> int:
    saved = command_line.saved_config(flags.folder, SETTINGS, others=True)
    known = SETTINGS if "method" in saved else [configs.TASK, *configs.COMMON]
    if change := provenance.settings_change(flags.folder, saved, known):
        print(f"seedwise: {change}", file=sys.stderr)
    config = with_defaults(saved | ({"data": flags.data} if flags.data else {}))
    is_gym = kind_of(config["task"]) == "gym"
    if kind_of(config["task"]) == "jsonl" and (flags.folder / "config.json").is_file():
        config["model"] = str(flags.folder.resolve())  # The base model may be out of reach by now.
    if (flags.episodes or flags.record) and not is_gym:
        raise InputError("--episodes and --record are for gym: tasks")
    if flags.episodes:
        config["eval_episodes"] = configs.integer(1, 10**6)("--episodes", flags.episodes)

    command_line.import_torch()
    from es.cli.evaluate import evaluate

    return evaluate(flags.folder, config, flags.split, flags.device or ("cpu" if is_gym else "auto"), flags.record)


def _prompts(flags: argparse.Namespace) -> int:
    count, seed = configs.integer(1, 10**6)("--count", flags.count), configs.integer(0)("--seed", flags.seed)
    return write_prompts(flags.kind, flags.out, count, seed)


def _replay(flags: argparse.Namespace) -> int:
    config = with_defaults(command_line.unedited_config(flags.folder, SETTINGS))
    step = None if flags.step is None else configs.integer(0)("--step", flags.step)
    if flags.model:
        if kind_of(config["task"]) != "jsonl":
            raise InputError("--model is for runs that fine-tune a language model")
        config["model"] = str(Path(flags.model).resolve()) if Path(flags.model).is_dir() else flags.model

    command_line.import_torch()
    from es.cli.replay import replay

    return replay(flags.folder, config, step, flags.out)


def _sweep(flags: argparse.Namespace) -> int:
    from es.cli.sweep.plan import plan
    from es.cli.sweep.runner import Sweep, read_launcher

    if launcher_size() is not None:
        raise InputError("a sweep starts its own jobs: run it once, and name mpirun or srun in --launcher")
    overrides: dict[str, object] = {"data": str(flags.data.resolve())} if flags.data else {}
    if flags.workers is not None:
        overrides["workers"] = [configs.integer(1, 4096)("--workers", count) for count in flags.workers.split(",")]
    sweep = Sweep(
        plan(flags.plan, overrides), flags.out, [] if flags.launcher is None else read_launcher(flags.launcher)
    )
    sweep.describe()
    (sweep.list_commands if flags.dry_run else sweep.run)()
    return 0


def _report(flags: argparse.Namespace) -> int:
    from es.cli.report.page import write_report

    write_report(
        flags.folders, flags.out, None if flags.target is None else configs.any_number("--target", flags.target)
    )
    return 0


def _doctor(_: argparse.Namespace) -> int:
    from es.cli.doctor import doctor

    return doctor()


def _main(arguments: list[str]) -> int:
    flags = _parse(arguments)
    if flags.command == "train":
        return _train(flags, arguments)
    others = {"eval": _evaluate, "replay": _replay, "prompts": _prompts, "sweep": _sweep, "report": _report}
    return others.get(flags.command, _doctor)(flags)


def main(argv: Sequence[str] | None = None) -> int:
    return command_line.guarded("es", _main, argv)
