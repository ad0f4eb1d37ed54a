"""`es report`: its flags."""

from __future__ import annotations

import argparse
from pathlib import Path

from es.core.readers import any_number

HELP = "turn run folders into one HTML page"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="a run, or a folder with runs under it")
    parser.add_argument("--out", metavar="FILE.html", type=Path, required=True)
    parser.add_argument("--target", metavar="V", help="also give the time to this main validation metric")


def run(flags: argparse.Namespace) -> int:
    from es.cli.report.page import write_report

    target = None if flags.target is None else any_number("--target", flags.target)
    write_report(flags.folders, flags.out, target)
    print(f"the report is in {flags.out}")
    return 0
