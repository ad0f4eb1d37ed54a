"""How fast is each feature through each interface, beside its limit or its best peer? See docs/results/speed.md."""

from __future__ import annotations

import argparse
import fnmatch
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from experiments.speed import table
from experiments.speed.measure import Setting
from experiments.speed.rows import ROWS
from experiments.speed.runner import LIMIT, ROOT, Row, only_avx2, run_row


def against(commit: str, row: Row) -> Row:
    arguments = {"commit": commit, "case": row.case, "arguments": row.arguments}
    return replace(row, case="experiments.speed.jobs:against", arguments=arguments, goal=LIMIT, timeout=2 * row.timeout)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.speed", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"names or patterns, by default all: {' '.join(r.name for r in ROWS)}")
    parser.add_argument("--against", metavar="COMMIT", help="stand beside that commit, in place of limits and peers")
    parser.add_argument("--out", type=Path, help="a folder for the results, in place of the manual")
    parser.add_argument("--prompts", type=Path, help="rows with a question and an answer, as in GSM8K")
    parser.add_argument("--rounds", type=int, help="in place of each row's own number")
    parser.add_argument("--instructions", choices=("both", "native", "avx2"), default="both")
    parser.add_argument("--cached", action="store_true", help="let the compiler use its cache, which shortens start-up")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; commands keep the wall clock")
    options = parser.parse_args()
    if options.prompts and not options.prompts.is_file():
        parser.error(f"there is no file {options.prompts}")
    rows = [against(options.against, row) for row in ROWS] if options.against else ROWS
    if unknown := [name for name in options.rows if not fnmatch.filter((row.name for row in rows), name)]:
        parser.error(f"no row is called {unknown[0]}: --help lists them")
    chosen = [row for row in rows if any(fnmatch.fnmatch(row.name, name) for name in options.rows or ["*"])]

    if out := options.out or (options.against and ROOT / "runs" / "against"):
        results = table.Table(rows, out / "speed.json", out / "speed.md")
    else:
        results = table.Table(rows, Path(__file__).with_name("speed.json"), ROOT / "docs" / "results" / "speed.md")
    setting = Setting(
        clock="process_time" if options.cpu_time else "perf_counter",
        prompts=options.prompts and str(options.prompts.resolve()),
    )
    start, has_failed = time.monotonic(), False
    for row in (replace(row, rounds=options.rounds or row.rounds) for row in chosen):
        runs = [run_row(row, setting, not options.cached, only_avx2() if options.instructions == "avx2" else {})]
        if options.instructions == "both" and runs[0].get("hardware", {}).get("instructions") == "AVX512":
            runs.append(run_row(row, setting, False, only_avx2()))
        results.add(row, runs)
        has_failed |= any("failed" in run for run in runs)
        print(table.line(row, runs), "took", " + ".join(f"{run.get('cost', 0):.0f}" for run in runs), "s", flush=True)
    print(f"{len(chosen)} rows took {time.monotonic() - start:.0f} s")
    return has_failed


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running row ends too
    sys.exit(main())
