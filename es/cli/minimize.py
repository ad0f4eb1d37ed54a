"""`es minimize`: tune an outside program."""

from __future__ import annotations

import argparse
import json
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from es.core.errors import InputError
from es.core.settings.readers import any_number, integer, number
from es.run import command_line
from es.run.places import SUMMARY

if TYPE_CHECKING:
    from es.search.plan import Callback, Result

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
    from es.core.space.variables import Variables
    from es.search.program import Program
    from es.search.space_file import read_space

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
    from es.search import running
    from es.search.plan import Plan
    from es.search.warm import warmed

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
    from es.search import records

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
