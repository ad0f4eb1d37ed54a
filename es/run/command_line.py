"""What the `train` commands of both trainers share before torch is imported: flags, defaults, launch and exit."""

from __future__ import annotations

import argparse
import gc
import importlib
import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import es
from es.cluster.mpi.environment import launcher_rank, launcher_size, leave_word
from es.cluster.mpi.failure import fail
from es.cluster.mpi.launch import launch
from es.errors import InputError, SeedwiseError, check_choice, first_line, is_out_of_memory
from es.settings import config as configs
from es.settings.config import Config, Setting
from es.store import curves, ownership, provenance
from es.store.places import CONFIG
from es.tasks.names import USER_MODULE, kind_of

BAD_INPUT, INTERRUPTED = 2, 130
GENERAL: Config = {"seed": 0, "validate_every": 50, "checkpoint_seconds": 60.0, "device": "auto"}
_MARKS = {"method", "parallel"}  # a saved configuration has the one of its trainer
_DEFAULT_STEPS = {"digits": 1000}


@dataclass
class Request:
    """A `train` command, read and checked."""

    config: Config
    out: Path | None
    resume: bool
    overwrite: bool
    progress: str

    @property
    def needs_launch(self) -> bool:
        return launcher_size() is None and self.config.get("workers", 1) > 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def make_parser(program: str, description: str | None) -> tuple[argparse.ArgumentParser, Any]:
    """The parser, and the place to add its commands."""
    parser = _Parser(prog=program, description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"seedwise {es.__version__}")
    return parser, parser.add_subparsers(dest="command", required=True)


def add_train(commands: Any, settings: Sequence[Setting]) -> None:
    train = commands.add_parser("train", help="train a model and write a run folder", allow_abbrev=False)
    configs.add_flags(train, settings)
    train.add_argument("--config", metavar="FILE", type=Path, help="a TOML file of settings; flags beat it")
    train.add_argument("--out", metavar="DIR", type=Path, help="the run folder; by default a new one under runs/")
    again = train.add_mutually_exclusive_group()
    again.add_argument("--resume", action="store_true", help="go on with the run in --out")
    again.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    train.add_argument("--progress", choices=("bar", "lines", "none"), help="by default a bar on a terminal")


def parse(parser: argparse.ArgumentParser, commands: Any, arguments: list[str]) -> argparse.Namespace:
    flags, unknown = parser.parse_known_args(arguments)
    if unknown:
        command = commands.choices[flags.command]
        if unknown[0].startswith("--"):
            check_choice("flag", unknown[0].partition("=")[0], command._option_string_actions)
        command.error(f"unexpected argument {unknown[0]!r}")
    return flags


def saved_config(folder: Path, settings: Sequence[Setting], others: bool = False) -> Config:
    """With `others` it may be the other trainer's, of which only the common settings are read."""
    if not (folder / CONFIG).is_file():
        raise InputError(f"{folder} is not a run folder: it has no {CONFIG}")
    own = {setting.name for setting in settings}
    if not own & (keys := configs.read_table(folder / CONFIG).keys()) & _MARKS and keys & _MARKS:
        if not others:
            raise InputError(f"{folder} was written by {'es' if 'method' in keys else 'backprop-baseline'}: use that")
        saved = configs.from_file(folder / CONFIG, [configs.TASK, *configs.COMMON], strict=False)
    else:
        saved = configs.from_file(folder / CONFIG, settings)
    if "task" in saved and kind_of(saved["task"]) == "npz":
        saved.setdefault("npz_rules", 1)
    return saved


def unedited_config(folder: Path, settings: Sequence[Setting]) -> Config:
    """For a command that takes the run's steps further, or takes them again."""
    saved = saved_config(folder, settings)
    if change := provenance.settings_change(folder, saved, settings):
        raise InputError(f"{change}: put that back, or start a new run")
    return saved


def checked_kind(given: Config) -> str:
    """The kind of task, once the settings that it would ignore have been refused."""
    if "task" not in given:
        raise InputError("no task was given: try `train digits`")
    kind = kind_of(given["task"])
    if "data" in given and kind not in ("mnist", "fashion-mnist"):
        raise InputError("--data is the folder of IDX files for mnist or fashion-mnist, and this task reads none")
    if "model" in given and kind == "py":
        raise InputError("--model does not apply to a task from a Python file, which brings its own")
    return kind


def with_task_defaults(given: Config, kind: str) -> Config:
    """For a task with data: the budget and the model, which are the same for both trainers."""
    config = GENERAL | given
    if "steps" not in config and "seconds" not in config:
        config["steps"] = _DEFAULT_STEPS.get(kind, 2000)
    if kind != "py":
        config.setdefault("model", "transformer" if kind == "txt" else "mlp")
    return config


def tuning_key(config: Config) -> tuple[str, str]:
    """The data and model whose tuned settings apply. MNIST and .npz files take those of Fashion-MNIST."""
    kind, model = kind_of(config["task"]), config.get("model", "").partition(":")[0]
    return kind if kind in ("digits", "txt") else "fashion-mnist", "transformer" if model == "moe" else model


def train_request(
    flags: argparse.Namespace, settings: Sequence[Setting], with_defaults: Callable[[Config], Config]
) -> Request:
    from_flags = configs.from_flags(flags, settings)
    given = (configs.from_file(flags.config, settings) if flags.config else {}) | from_flags
    if flags.resume:
        if flags.out is None:
            raise InputError("--resume needs the run folder: add --out DIR")
        if (flags.out / CONFIG).is_file():
            ownership.check_resumable(flags.out)
        given = configs.resumed(unedited_config(flags.out, settings), given, settings)
    config, launched = with_defaults(given), launcher_size()
    if config.get("tensorboard") == "on":
        curves.check_installed()
    if launched is not None and from_flags.get("workers", launched) != launched:
        raise InputError(f"--workers is {from_flags['workers']} but the launcher started {launched}: drop the flag")
    if flags.out is not None and not flags.resume and launcher_rank() == 0:
        ownership.check_new(flags.out, flags.overwrite)
        if flags.overwrite:
            ownership.check_inputs(flags.out, config)
    progress = flags.progress or ("bar" if sys.stderr.isatty() else "lines")
    return Request(config, flags.out, flags.resume, flags.overwrite, progress)


def launch_train(package: str, request: Request, arguments: list[str], survive: bool) -> int:
    # -P: as for the installed command, files in the current folder must not shadow modules.
    command = ["-P", "-m", package, "train", "--progress", request.progress, *arguments[1:]]
    return launch(request.config["workers"], command, survive)


def import_torch() -> None:
    """Sooner than a plain import: torch's objects live to the end, so the garbage collector need not walk them."""
    if "torch" not in sys.modules:
        gc.disable()
        try:
            importlib.import_module("torch")
            gc.freeze()
        finally:
            gc.enable()


def _lack_in_words(error: Exception) -> str | None:
    """One line for a fault of the machine, such as a lack of memory or of disk space. None for any other error."""
    if is_out_of_memory(error):
        return f"out of memory ({first_line(error)}): use a smaller model, batch or chunk, or fewer workers on a host"
    if not isinstance(error, OSError):
        return None
    words = first_line(error)
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    for frame, line in frames:
        if frame.f_globals.get("__name__", "").startswith(USER_MODULE):
            return f"{frame.f_code.co_filename}, line {line}: {words}"
    return words


def guarded(program: str, main: Callable[[list[str]], int], argv: Sequence[str] | None) -> int:
    """Run `main`, and turn our own errors and the machine's into one line and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text and paths must print in any locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = main(list(sys.argv[1:] if argv is None else argv))
    except SeedwiseError as error:
        message, status = f"{program}: error: {error}", BAD_INPUT if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        message, status = f"{program}: interrupted", INTERRUPTED
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python would flush to it again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        message, status = f"{program}: its output was closed", 1
    except Exception as error:
        if (words := _lack_in_words(error)) is None:
            raise
        message, status = f"{program}: error: {words}", 1
    else:
        leave_word("status", status)
        return status
    fail(lambda: print(message, file=sys.stderr), status)
    return status
