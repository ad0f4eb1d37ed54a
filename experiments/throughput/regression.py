"""Has a change made any kind of training slower? The working tree and a commit take turns, each in its own process."""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

from experiments import harness
from experiments.throughput import steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(steps.STEPS)}")
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    program = "-c", Path(steps.__file__).read_text()
    for name in options.cases or steps.STEPS:
        with (
            harness.serving_commit(options.commit, *program) as before,
            harness.serving(harness.ROOT, *program) as now,
        ):
            turns = [(float(before(name)), float(now(name))) for _ in range(options.rounds + 2)][2:]
        old, new = map(statistics.median, zip(*turns, strict=True))
        speed = statistics.median(first / second for first, second in turns)
        print(
            f"{name}: {old * 1e3:,.1f} ms at {options.commit}, {new * 1e3:,.1f} ms here, speed {speed:.2f}", flush=True
        )


if __name__ == "__main__":
    main()
