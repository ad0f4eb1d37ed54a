"""What the `train` commands of both trainers share before torch is imported: flags, checks, launch and exit."""

from __future__ import annotations

import argparse
import gc
import importlib.util
import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import es
from es.core.errors import InputError, SeedwiseError, check_choice, first_line, is_out_of_memory
from es.core.settings import Table, from_flags, read_table, with_paths
from es.data.settings import USER_MODULE
from es.distributed.mpi.environment import fail, launcher_rank, launcher_size, tell_launcher
from es.distributed.mpi.launch import launch
from es.run import manifest
from es.run.config import Program
from es.run.progress import print_result

if TYPE_CHECKING:
    from es.run.learner import Learner
    from es.run.loop import Run

BAD_INPUT, INTERRUPTED = 2, 130
TRAIN_HELP = "train a model and write a run folder"
until_exit = ExitStack()  # for contexts that last as long as the command


@dataclass
class Request:
    """A `train` command, read and checked."""

    program: Program
    config: Table
    out: Path | None = None
    resume: bool = False
    overwrite: bool = False
    progress: str = "none"
    is_scratch: bool = False  # The folder goes with the run, so it needs nothing for a resume or a replay.

    def __post_init__(self) -> None:
        if self.config.get("tensorboard") and importlib.util.find_spec("tensorboard") is None:
            raise InputError("--tensorboard needs that package: install the extra seedwise[tensorboard]")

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


def add_train_flags(train: argparse.ArgumentParser, program: Program, examples: str) -> None:
    """Its help begins with the `examples`, and has the flags by topic."""
    train.usage = "%(prog)s TASK [flags]"
    train.description = examples
    train.formatter_class = argparse.RawDescriptionHelpFormatter
    files = train.add_argument_group("files and output")
    files.add_argument("--out", metavar="DIR", type=Path, help="the run folder (default: a new one under runs/)")
    again = files.add_mutually_exclusive_group()
    again.add_argument("--resume", action="store_true", help="go on with the run in --out")
    again.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    files.add_argument("--config", metavar="FILE", type=Path, help="a TOML file of settings; flags beat it")
    files.add_argument(
        "--progress", choices=("bar", "lines", "none"), help="how it is shown (default: bar on a terminal, else lines)"
    )
    program.add_flags(train)


def parse(parser: argparse.ArgumentParser, commands: Any, arguments: list[str]) -> argparse.Namespace:
    """The flags, and as their `arguments` the words that they were read from."""
    flags, unknown = parser.parse_known_args(arguments, argparse.Namespace(arguments=arguments))
    if unknown:
        command = commands.choices[flags.command]
        if unknown[0].startswith("--"):
            check_choice("flag", unknown[0].partition("=")[0], command._option_string_actions)
        command.error(f"unexpected argument {unknown[0]!r}")
    return flags


def train_request(flags: argparse.Namespace, program: Program) -> Request:
    given = flagged = from_flags(flags, program.settings.values())
    if flags.config:
        given = program.read_file(flags.config, read_table(flags.config)) | flagged
    if flags.resume and flags.out is None:
        raise InputError("--resume needs the run folder: add --out DIR")
    config = program.resumed(flags.out, given) if flags.resume else program.resolve(given)

    if (launched := launcher_size()) is not None and flagged.get("workers", launched) != launched:
        raise InputError(f"--workers is {flagged['workers']} but the launcher started {launched}: drop the flag")
    if flags.out is not None and not flags.resume and launcher_rank() == 0:
        manifest.check_free(flags.out, flags.overwrite)
        with_paths(config, program.settings, lambda source: manifest.check_input(flags.out, source))
    progress = flags.progress or ("bar" if sys.stderr.isatty() else "lines")
    return Request(program, config, flags.out, flags.resume, flags.overwrite, progress)


def launch_train(request: Request, arguments: list[str], survive: bool) -> int:
    # -P: as for the installed command, files in the current folder must not shadow modules.
    command = ["-P", "-m", request.program.package, "train", "--progress", request.progress, *arguments[1:]]
    return launch(request.config["workers"], command, survive)


def train(run: Run, learner: Learner) -> int:
    """Train, and tell the user the result. Returns the exit status."""
    summary = run.train(learner)
    if run.kind.breach(summary.get("best", summary)["test"]):
        run.transport.notify("the cost limit is broken in some of the test's episodes")
    if run.transport.rank == 0:
        print_result(summary, run.writer.path)
    return INTERRUPTED if summary["stop_reason"] == "signal" else 0


def import_torch(part: str = "torch") -> None:
    """Sooner than a plain import: torch's objects live to the end, so the garbage collector need not walk them."""
    if "torch" not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(part)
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
        tell_launcher("status", status)
        return status
    fail(lambda: print(message, file=sys.stderr), status)
    return status
