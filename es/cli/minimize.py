"""`es minimize`: tune an outside program. Its arguments hold the variables, and its last line is the value."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from es.core.errors import InputError, check_choice, check_integer, check_number
from es.core.files import read_as, read_text
from es.core.readers import any_number
from es.core.space.variables import Choice, Float, Int, Variables
from es.run import command_line
from es.search.folder import EVALUATIONS, Outcome, Outcomes, read_search

if TYPE_CHECKING:
    from es.search.plan import Callback, Result

_USAGE = "es minimize SPACE.toml --out DIR [options] -- PROGRAM --rate {rate} ..."
_MEMBERS_A_WORKER = 2  # so that one that comes free early finds another
_MOST_VARIABLES = 1000
_MAX_SPACE_BYTES = 2**20
_SIGNAL_SECONDS = 0.2
_KEPT_BYTES = 4096  # of each output's end
_LOOKS_LIKE_A_NAME = re.compile(r"(?<!\$)\{([A-Za-z_][\w.-]*)\}")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    add = parser.add_argument
    add("space", metavar="SPACE.toml", type=Path, help="a table for each variable")
    add("--out", metavar="DIR", type=Path, required=True, help="the same command resumes from it")
    add("--max-evaluations", metavar="N", type=float, default=500, help="by default 500")
    add("--workers", metavar="N", type=int, default=1, help="copies of the program that run at a time")
    add("--timeout", metavar="S", type=float, help="an evaluation that takes longer has failed")
    add("--method", choices=("cma", "lq"), default="cma", help="lq saves evaluations with a surrogate")
    add("--maximize", action="store_true", help="higher values are better")
    add("--noisy", action="store_true", help="the same arguments give different values")
    add("--target", metavar="V", help="stop at a value this good")
    add("--population", metavar="N", type=int, help="by default at least twice the workers")
    add("--seed", metavar="N", type=int, default=0, help="by default 0")
    add("--warm-start", metavar="DIR", type=Path, help="begin where an earlier search ended")


def run(flags: argparse.Namespace) -> int:
    if not flags.program:
        raise InputError(f"name the program after two dashes: {_USAGE}")
    workers = check_integer("--workers", flags.workers, 1, 4096)
    timeout = math.inf if flags.timeout is None else check_number("--timeout", flags.timeout)
    target = None if flags.target is None else any_number("--target", flags.target)
    space = _read_space(flags.space)
    program = _OutsideProgram(flags.program, Variables(space), workers, timeout)

    command_line.import_torch()
    from es.distributed.mpi.transport import join
    from es.search.minimizer import run_search
    from es.search.plan import SearchPlan, warm_started

    transport = join()
    if transport.size > 1 and workers > 1:
        raise InputError("under a launcher each rank is a worker: drop --workers")
    plan = SearchPlan(
        space,
        flags.method,
        options={} if flags.population is None else {"population": flags.population},
        budget=flags.max_evaluations,
        target=target,
        maximize=flags.maximize,
        seed=flags.seed,
        noisy=flags.noisy,
        out=flags.out,
        command=flags.program,
        workers=workers * transport.size,
        least_population=_MEMBERS_A_WORKER * workers * transport.size,
    )
    if flags.warm_start is not None:
        plan = warm_started(plan, flags.warm_start)
    for number in (signal.SIGTERM, signal.SIGHUP):  # The programs must end too.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
            command_line.until_exit.callback(signal.signal, number, signal.SIG_DFL)
    has_bar = sys.stderr.isatty()
    run_search(plan, program, transport, None if has_bar or transport.rank > 0 else _line_for_each_gain(), has_bar)
    if transport.rank == 0:
        _show(flags.out)
    return 0


def _line_for_each_gain() -> Callback:
    last = ""

    def show(result: Result) -> None:
        nonlocal last
        if (value := f"{result.fun:.6g}") != last:
            print(f"{result.nfev:,} evaluations: {value}", file=sys.stderr, flush=True)
        last = value

    return show


def _show(folder: Path) -> None:
    summary: Any = read_search(folder).summary
    error = "" if summary["standard_error"] is None else f", with a standard error of {summary['standard_error']:.2g},"
    print(
        f"value {summary['value']:.10g}{error} after {summary['evaluations']:,} evaluations ({summary['stop_reason']})"
    )
    for name, value in summary["best"].items():
        print(f"    {name} = {json.dumps(value, ensure_ascii=False)}")
    if summary["failures"]:
        print(f"{summary['failures']:,} of the evaluations failed: {folder / EVALUATIONS} says why")
    print(f"the search is in {folder}")


def _read_space(path: Path) -> dict[str, Float | Choice]:
    """From a TOML file with a table for each variable."""
    with read_as(path, "TOML", (tomllib.TOMLDecodeError, RecursionError)):
        tables = tomllib.loads(read_text(path, _MAX_SPACE_BYTES))
    if not 0 < len(tables) <= _MOST_VARIABLES:
        raise InputError(f"{path} has {len(tables):,} variables, and must have from 1 to {_MOST_VARIABLES:,}")
    space = {}
    for name, table in tables.items():
        try:
            space[name] = _variable(table)
        except InputError as error:
            raise InputError(f"{path}, variable {name}: {error}") from None
    return space


def _variable(table: Any) -> Float | Choice:
    if not isinstance(table, dict):
        raise InputError(f"it must be a table with low and high, or with choices, not {table!r}")
    for key, value in table.items():
        if isinstance(value, dict):
            raise InputError(f'it holds the table {key}: write a name that has a dot in quotes, as in ["a.b"]')
        check_choice("key", key, ("low", "high", "log", "start", "choices"))
    if "choices" in table:
        if others := [key for key in table if key not in ("choices", "start")]:
            raise InputError(f"it has choices, so it cannot have {others[0]}")
        choice = Choice(table["choices"], start=table.get("start", ...))
        if not all(isinstance(option, str | int | float) for option in choice.options):
            raise InputError("each choice must be text, a number, true or false")
        return choice
    if missing := [key for key in ("low", "high") if key not in table]:
        raise InputError(f"it needs low and high, or choices, and has no {missing[0]}")
    if not (isinstance(table["low"], int) and isinstance(table["high"], int)):
        return Float(**table)
    if isinstance(table.get("start"), float) and not table["start"].is_integer():
        raise InputError(
            f"low and high are integers, but start is not: for a real number, write low = {table['low']}.0"
        )
    return Int(**table)


class _OutsideProgram:
    """Runs up to `workers` copies at a time. Only `{name}`, for a variable's name, is replaced: other braces stay."""

    def __init__(self, command: list[str], variables: Variables, workers: int, timeout: float) -> None:
        self._command, self._variables, self._workers, self._timeout = command, variables, workers, timeout
        self._placeholder = re.compile("|".join(re.escape(f"{{{name}}}") for name in variables.by_name))
        self._stopping = threading.Event()
        names, text = variables.by_name, "\0".join(command)
        if unused := [name for name in names if f"{{{name}}}" not in text]:
            for name in _LOOKS_LIKE_A_NAME.findall(text):
                check_choice("variable in the command", name, names)
            raise InputError(f"the command does not use the variable {unused[0]}: put {{{unused[0]}}} in it")
        program = command[0]
        if not self._placeholder.search(program) and shutil.which(program) is None:
            hint = f": make it executable, and call it as {os.path.join('.', program)}" * os.path.isfile(program)  # noqa: PTH113, PTH118
            raise InputError(f"there is no program {program!r} that can be run{hint}")

    def __call__(self, rows: np.ndarray, span: range) -> Outcomes:
        self._stopping.clear()
        with ThreadPoolExecutor(self._workers) as pool:
            try:
                places = {pool.submit(self._outcome, rows[place]): place for place in span}
                while places:  # A signal that lands in another thread would not end a wait with no time-out.
                    for future in wait(places, _SIGNAL_SECONDS, FIRST_COMPLETED).done:
                        yield places.pop(future), future.result()
            finally:  # After an interruption, those that are cut short must not count as failures.
                self._stopping.set()
                pool.shutdown(cancel_futures=True)

    def _outcome(self, row: np.ndarray) -> Outcome:
        values = self._variables.to_labels(row)
        arguments = [
            self._placeholder.sub(lambda at: _as_argument(values[at[0][1:-1]]), word) for word in self._command
        ]
        began = time.perf_counter()
        # Pipes would be held open by whatever the program leaves running.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            error = self._run(arguments, stdout, stderr)
            value = math.nan
            if error is None:
                last = "".join(_end_of(stdout).splitlines()[-1:])
                with contextlib.suppress(ValueError):
                    value = float(last)
                if not math.isfinite(value):
                    error = f"ended its output with {last!r}, which is no finite number" if last else "printed nothing"
            return Outcome(np.array([[value]]), time.perf_counter() - began, error, error and _end_of(stderr))

    def _run(self, arguments: list[str], stdout: IO[bytes], stderr: IO[bytes]) -> str | None:
        """What went wrong, if anything did."""
        try:
            words = [word.encode(errors="surrogateescape") for word in arguments]  # UTF-8, in any locale
            job = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
            )
        except (OSError, ValueError) as error:
            return f"could not be started: {error}"
        began = time.perf_counter()
        while (status := job.poll()) is None:
            seconds = time.perf_counter() - began
            if self._stopping.wait(min(2e-4 + seconds / 100, 0.1)) or seconds > self._timeout:  # a delay of about 1%
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(job.pid, signal.SIGKILL)  # with all that it has started
                job.wait()
                return f"ran past the time-out of {self._timeout:g} s"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}" if status else None


def _as_argument(value: Any) -> str:
    """A float has no exponent, since many programs take -1e-05 for a flag, and all the digits that it needs."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return np.format_float_positional(value, trim="0") if isinstance(value, float) else str(value)


def _end_of(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _KEPT_BYTES))
    return file.read().decode("utf-8-sig", errors="replace").strip()
