"""What the `train` commands of both trainers share before torch is imported: flags, checks, launch and exit."""

from __future__ import annotations

import argparse
import gc
import importlib
import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeVar

import es
from es.core.errors import InputError, SeedwiseError, check_choice, first_line, is_out_of_memory
from es.core.settings import tables
from es.core.settings.common import RunSettings
from es.core.settings.paths import USER_MODULE
from es.distributed.mpi.environment import launcher_rank, launcher_size, leave_word
from es.distributed.mpi.failure import fail
from es.distributed.mpi.launch import launch
from es.run import config as saved_settings
from es.run import manifest as ownership
from es.run import progress as curves

BAD_INPUT, INTERRUPTED = 2, 130
TRAIN_HELP = "train a model and write a run folder"
S = TypeVar("S", bound=RunSettings)
until_exit = ExitStack()  # for contexts that last as long as the command


@dataclass
class Request(Generic[S]):
    """A `train` command, read and checked."""

    settings: S
    out: Path | None
    resume: bool
    overwrite: bool
    progress: str
    given: frozenset[str] = frozenset()  # the settings that are no defaults

    @property
    def needs_launch(self) -> bool:
        return launcher_size() is None and (self.settings.workers or 1) > 1


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def make_parser(program: str, description: str | None) -> tuple[argparse.ArgumentParser, Any]:
    """The parser, and the place to add its commands."""
    parser = _Parser(prog=program, description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"seedwise {es.__version__}")
    return parser, parser.add_subparsers(dest="command", required=True)


def add_train_flags(train: argparse.ArgumentParser, settings_class: type[RunSettings]) -> None:
    tables.add_flags(train, settings_class)
    train.add_argument("--config", metavar="FILE", type=Path, help="a TOML file of settings; flags beat it")
    train.add_argument("--out", metavar="DIR", type=Path, help="the run folder; by default a new one under runs/")
    again = train.add_mutually_exclusive_group()
    again.add_argument("--resume", action="store_true", help="go on with the run in --out")
    again.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    train.add_argument("--progress", choices=("bar", "lines", "none"), help="by default a bar on a terminal")


def parse(parser: argparse.ArgumentParser, commands: Any, arguments: list[str]) -> argparse.Namespace:
    """The flags, and as their `arguments` the words that they were read from."""
    flags, unknown = parser.parse_known_args(arguments, argparse.Namespace(arguments=arguments))
    if unknown:
        command = commands.choices[flags.command]
        if unknown[0].startswith("--"):
            check_choice("flag", unknown[0].partition("=")[0], command._option_string_actions)
        command.error(f"unexpected argument {unknown[0]!r}")
    return flags


def train_request(flags: argparse.Namespace, settings_class: type[S], with_defaults: Callable[[S], S]) -> Request[S]:
    from_flags = tables.from_flags(flags, settings_class)
    given = from_flags
    if flags.config:
        given = tables.from_file(flags.config, settings_class) | from_flags
    if flags.resume:
        if flags.out is None:
            raise InputError("--resume needs the run folder: add --out DIR")
        given = saved_settings.resumed(flags.out, given)
    settings = with_defaults(given)

    if settings.tensorboard:
        curves.check_installed()
    launched = launcher_size()
    if launched is not None and from_flags.workers not in (None, launched):
        raise InputError(f"--workers is {from_flags.workers} but the launcher started {launched}: drop the flag")
    if flags.out is not None and not flags.resume and launcher_rank() == 0:
        ownership.check_new(flags.out, flags.overwrite)
        if flags.overwrite:
            ownership.check_inputs(flags.out, settings)
    progress = flags.progress or ("bar" if sys.stderr.isatty() else "lines")
    return Request(settings, flags.out, flags.resume, flags.overwrite, progress, given.given)


def launch_train(package: str, request: Request[S], arguments: list[str], survive: bool) -> int:
    # -P: as for the installed command, files in the current folder must not shadow modules.
    command = ["-P", "-m", package, "train", "--progress", request.progress, *arguments[1:]]
    return launch(request.settings.workers or 1, command, survive)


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
        with until_exit:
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
