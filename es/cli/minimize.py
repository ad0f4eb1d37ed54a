"""`es minimize`: tune an outside program. Its arguments hold the variables, and its last line has the values."""

from __future__ import annotations

import argparse
import json
import math
import signal
import sys
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from es.cli.program import OutsideProgram
from es.core.errors import InputError, check_choice, check_integer, check_number
from es.core.files import read_as, read_text
from es.core.front import MOST_OBJECTIVES
from es.core.readers import any_number
from es.core.space.variables import Choice, Float, Int, Variables
from es.run import command_line
from es.search.folder import EVALUATIONS, SUMMARY, read_search

if TYPE_CHECKING:
    from es.search.plan import Callback, Result

_USAGE = "es minimize SPACE.toml --out DIR [options] -- PROGRAM --rate {rate} ..."
_MEMBERS_A_WORKER = 2  # so that one that comes free early finds another
_MOST_VARIABLES, _MOST_CONSTRAINTS = 1000, 100
_MAX_SPACE_BYTES = 2**20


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
    add("--objectives", metavar="N", default="1", help="values in the last line: a count, or their senses as max,min")
    add("--constraints", metavar="N", type=int, default=0, help="numbers after the values, at most 0 if feasible")
    add("--asynchronous", choices=("on", "off"), help="workers never wait. By default on, once run times vary")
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
    maximize = _senses(flags.objectives, flags.maximize)
    constraints = check_integer("--constraints", flags.constraints, 0, _MOST_CONSTRAINTS)
    program = OutsideProgram(flags.program, Variables(space), workers, timeout, len(maximize) + constraints)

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
        maximize=maximize,
        objectives=len(maximize),
        is_constrained=constraints > 0,
        asynchronous=flags.asynchronous and flags.asynchronous == "on",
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


def _senses(objectives: str, maximize: bool) -> list[bool]:
    """Whether each objective is maximised."""
    if objectives.isdecimal():
        return [maximize] * check_integer("--objectives", int(objectives), 1, MOST_OBJECTIVES)
    if maximize:
        raise InputError("--objectives already says which values are maximised: drop --maximize")
    return [
        check_choice("sense in --objectives", word.strip(), ("min", "max")) == "max" for word in objectives.split(",")
    ]


def _line_for_each_gain() -> Callback:
    last = ""

    def show(result: Result) -> None:
        nonlocal last
        value = f"{len(result.front):,} on the front" if result.front else f"{result.fun:.6g}"
        if (value := value + ", infeasible" * (not result.feasible)) != last:
            print(f"{result.nfev:,} evaluations: {value}", file=sys.stderr, flush=True)
        last = value

    return show


def _show(folder: Path) -> None:
    summary: Any = read_search(folder).summary
    error = "" if summary["standard_error"] is None else f", with a standard error of {summary['standard_error']:.2g},"
    spent = f"after {summary['evaluations']:,} evaluations ({summary['stop_reason']})"
    if "front" in summary:
        print(f"{len(summary['front']):,} on the front {spent}: {folder / SUMMARY} lists them")
        print(f"the most balanced has the values {', '.join(f'{value:.10g}' for value in summary['value'])}")
    else:
        print(f"value {summary['value']:.10g}{error} {spent}")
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
