"""The most from ten minutes on a GPU: the benchmarks in order of importance, and then the tests. See docs/mpi.md."""

from __future__ import annotations

import argparse
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from experiments.speed import table
from experiments.speed.measure import Setting
from experiments.speed.rows import gpu_rows
from experiments.speed.runner import ROOT, Row, execute, missing, run_row

# Other tests import packages that a GPU's host may lack.
_TESTS = ("tests/gpu", "tests/*/test_compile*.py", "tests/activity/test_activity_local.py", "tests/rl/test_simul*.py")
_SLOW = "traced or compile"  # These wait for the compiler, so they come last.
_TESTS_SHARE = 0.2  # of the time, which the benchmarks leave to the tests


def run_all(rows: list[Row], tests: dict[str, list[str]], device: str, seconds: float, out: Path) -> bool:
    """Whether nothing failed. Each part runs whatever became of those before it, for as long as there is time.

    `tests` has commands, by the name of the file for their output.
    """
    end = time.monotonic() + seconds
    for name in ("speed.json", "profile.txt", *tests):
        (out / name).unlink(missing_ok=True)
    results, passed = table.Table(rows, out / "speed.json", out / "speed.md"), True
    for row in rows:
        results.add(row, [{"skipped": "the run was stopped before this row had finished"}])

    for row in rows:
        left = end - _TESTS_SHARE * seconds - time.monotonic()
        setting = Setting(device, profile=str(out / "profile.txt") if row is rows[0] else None)
        if left < row.timeout / 3:
            result = {"skipped": "too little time was left"}
        else:
            result = run_row(replace(row, timeout=min(row.timeout, left)), setting, cold=row is rows[0])
        results.add(row, [result])
        passed &= "failed" not in result
        print(table.line(row, [result]), f"took {result.get('cost', 0):.0f} s", flush=True)

    print(f"\n{results}\n\nThe files are in {out}.", flush=True)
    for name, command in tests.items():
        fault = missing(("pytest", "hypothesis")) or execute(command, max(1, end - time.monotonic()), out / name)
        passed &= fault is None
        print(f"{name}: {fault or 'passed'}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.speed.gpu", description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default all: {' '.join(row.name for row in gpu_rows())}")
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu")
    parser.add_argument("--seconds", type=float, default=570, help="for everything (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at tiny sizes")
    options = parser.parse_args()
    rows = {row.name: row for row in gpu_rows(tiny=options.rehearse)}
    if unknown := [name for name in options.rows if name not in rows]:
        parser.error(f"no row is called {unknown[0]}: --help lists them")
    start = time.monotonic()
    if not options.rehearse:
        import torch

        if not torch.cuda.is_available():
            parser.error("torch sees no CUDA device: give PYTHON a CUDA build of torch, or use --rehearse")
    files = [str(path) for pattern in _TESTS for path in sorted(ROOT.glob(pattern))]
    pytest = [sys.executable, "-m", "pytest", "--verbose", *files, "-m", "gpu", "-k"]
    tests = {"tests.txt": [*pytest, f"not ({_SLOW})"], "compiled-tests.txt": [*pytest, _SLOW]}
    chosen = [rows[name] for name in options.rows or rows]
    seconds = options.seconds - (time.monotonic() - start)
    return not run_all(chosen, tests, "cpu" if options.rehearse else "cuda", seconds, options.out.resolve())


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part ends too
    sys.exit(main())
