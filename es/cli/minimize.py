"""`es minimize`: tune an outside program."""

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
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from es.core.errors import InputError, check_choice
from es.core.settings.readers import any_number, integer, number
from es.core.settings.tables import read_table
from es.core.space.variables import Choice, Float, Int, Variables
from es.run import command_line
from es.run.places import SUMMARY
from es.search.folder import Outcome, Outcomes

if TYPE_CHECKING:
    from es.search.plan import Callback, Result

_MOST_VARIABLES = 1000


def read_space(path: Path) -> dict[str, Float | Choice]:
    tables = read_table(path)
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


_KEPT_BYTES = 4096  # of each output's end
_LOOKS_LIKE_A_NAME = re.compile(r"(?<!\$)\{([A-Za-z_][\w.-]*)\}")


def _as_argument(value: Any) -> str:
    """A float has no exponent, since many programs take -1e-05 for a flag, and all the digits that it needs."""
    if isinstance(value, bool):
        return "true" if value else "false"
    return np.format_float_positional(value, trim="0") if isinstance(value, float) else str(value)


def _end_of(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _KEPT_BYTES))
    return file.read().decode("utf-8-sig", errors="replace").strip()


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With all that it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


class Program:
    """Runs up to `workers` copies at a time. Only `{name}`, for a variable's name, is replaced: other braces stay."""

    def __init__(self, command: list[str], variables: Variables, workers: int, timeout: float | None) -> None:
        self._command, self._variables, self._workers, self._timeout = command, variables, workers, timeout
        self._placeholder = re.compile("|".join(re.escape(f"{{{name}}}") for name in variables.by_name))
        self._check()
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._is_stopping = False

    def _check(self) -> None:
        names, text = self._variables.by_name, "\0".join(self._command)
        if unused := [name for name in names if f"{{{name}}}" not in text]:
            for name in _LOOKS_LIKE_A_NAME.findall(text):
                check_choice("variable in the command", name, names)
            raise InputError(f"the command does not use the variable {unused[0]}: put {{{unused[0]}}} in it")
        program = self._command[0]
        if not self._placeholder.search(program) and shutil.which(program) is None:
            hint = f": make it executable, and call it as {os.path.join('.', program)}" * os.path.isfile(program)  # noqa: PTH113, PTH118
            raise InputError(f"there is no program {program!r} that can be run{hint}")

    def __call__(self, rows: np.ndarray) -> Outcomes:
        self._is_stopping = False
        with ThreadPoolExecutor(self._workers) as pool:
            try:
                places = {pool.submit(self._outcome, row): place for place, row in enumerate(rows)}
                for future in as_completed(places):
                    yield places[future], future.result()
            finally:  # After an interruption, those that are cut short must not count as failures.
                with self._lock:
                    self._is_stopping = True
                    for process in self._running:
                        _kill(process)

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
            return Outcome(value, [], time.perf_counter() - began, error, error and _end_of(stderr))

    def _run(self, arguments: list[str], stdout: IO[bytes], stderr: IO[bytes]) -> str | None:
        """What went wrong, if anything did."""
        with self._lock:
            if self._is_stopping:
                return "was not started"
            try:
                words = [word.encode(errors="surrogateescape") for word in arguments]  # UTF-8, in any locale
                process = subprocess.Popen(
                    words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
                )
            except (OSError, ValueError) as error:
                return f"could not be started: {error}"
            self._running.add(process)
        try:
            status = process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            _kill(process)
            process.wait()
            return f"ran past the time-out of {self._timeout:g} s"
        finally:
            with self._lock:
                self._running.discard(process)
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}" if status else None


HELP = "tune the arguments of a program that prints a number"
_USAGE = "es minimize SPACE.toml --out DIR [options] -- PROGRAM --rate {rate} ..."
_MEMBERS_A_WORKER = 2  # so that one that comes free early finds another


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = _USAGE
    parser.add_argument("space", metavar="SPACE.toml", type=Path, help="a table for each variable")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="the same command resumes from it")
    parser.add_argument("--max-evaluations", metavar="N", default=500, help="by default 500")
    parser.add_argument("--workers", metavar="N", default=1, help="copies of the program that run at a time")
    parser.add_argument("--timeout", metavar="S", help="an evaluation that takes longer has failed")
    parser.add_argument("--method", choices=("cma", "lq"), default="cma", help="lq saves evaluations with a surrogate")
    parser.add_argument("--maximize", action="store_true", help="higher values are better")
    parser.add_argument("--noisy", action="store_true", help="the same arguments give different values")
    parser.add_argument("--target", metavar="V", help="stop at a value this good")
    parser.add_argument("--population", metavar="N", help="by default at least twice the workers")
    parser.add_argument("--seed", metavar="N", default=0)
    parser.add_argument("--warm-start", metavar="DIR", type=Path, help="begin where an earlier search ended")


def run(flags: argparse.Namespace) -> int:
    from es.cli.minimize import Program, read_space
    from es.core.space.variables import Variables

    if not flags.program:
        raise InputError(f"name the program after two dashes: {_USAGE}")
    budget, seed = integer(1)("--max-evaluations", flags.max_evaluations), integer(0)("--seed", flags.seed)
    workers = integer(1, 4096)("--workers", flags.workers)
    target = None if flags.target is None else any_number("--target", flags.target)
    timeout = None if flags.timeout is None else number()("--timeout", flags.timeout)
    options = {} if flags.population is None else {"population": integer(2)("--population", flags.population)}
    space = read_space(flags.space)
    program = Program(flags.program, Variables(space), workers, timeout)

    command_line.import_torch()
    from es.distributed.mpi.transport import join
    from es.search import minimizer as running
    from es.search.plan import Plan, warmed

    group = join()
    if group.size > 1 and workers > 1:
        raise InputError("under a launcher each rank is a worker: drop --workers")
    plan = Plan(space, flags.method, options, budget, target, "ipop", flags.maximize, seed, noisy=flags.noisy)
    plan = plan if flags.warm_start is None else warmed(plan, flags.warm_start)
    plan.workers, plan.members_a_worker = workers * group.size, _MEMBERS_A_WORKER
    for number_of_signal in (signal.SIGTERM, signal.SIGHUP):  # The programs must end too.
        if signal.getsignal(number_of_signal) == signal.SIG_DFL:
            signal.signal(number_of_signal, signal.default_int_handler)
            command_line.until_exit.callback(signal.signal, number_of_signal, signal.SIG_DFL)
    has_bar = sys.stderr.isatty()
    callback = None if has_bar or group.rank > 0 else _line_for_each_gain()
    running.run(plan, program, group, out=flags.out, progress=has_bar, callback=callback, command=flags.program)
    if group.rank == 0:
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
    from es.search import folder as records

    summary: Any = records.read_object(folder / SUMMARY)
    error = "" if summary["standard_error"] is None else f", with a standard error of {summary['standard_error']:.2g},"
    print(
        f"value {summary['value']:.10g}{error} after {summary['evaluations']:,} evaluations ({summary['stop_reason']})"
    )
    for name, value in summary["best"].items():
        print(f"    {name} = {json.dumps(value, ensure_ascii=False)}")
    if summary["failures"]:
        print(f"{summary['failures']:,} of the evaluations failed: {folder / records.EVALUATIONS} says why")
    print(f"the search is in {folder}")
