"""How busy eight workers are when run times are log-normal, and what that costs in evaluations.

`busy` runs real programs and real ranks, which sleep. `evaluations` needs many searches, so its clock is simulated.
"""

from __future__ import annotations

import heapq
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import es
from es.distributed.transport import Transport
from es.search.folder import Outcome, read_search
from es.search.minimizer import run_search
from es.search.plan import SearchPlan
from es.search.pools import Pool
from experiments import harness

WORKERS, BUDGET, MEDIAN_SECONDS = 8, 1000, 0.1
FUNCTIONS, DIMENSIONS, INSTANCES = (1, 2, 6, 8, 10, 12, 14), (5, 10), range(6, 13)  # of bbob. None was tuned on.
# It notes when it began and ended, so that its workers' time does not rest on what the search says.
PROGRAM = "b=$(date +%s.%N); sleep $(awk -v s=$$ '{}'); echo $b $(date +%s.%N) >> times; awk 'BEGIN {{ print {} }}'"
LOG_NORMAL = f"BEGIN {{ srand(s); print {MEDIAN_SECONDS} * exp(sqrt(-2 * log(1 - rand())) * cos(6.2831853 * rand())) }}"
NAMES = [f"x{at}" for at in range(10)]


def busy_share(spans: Any) -> float:
    """From the first start to the last end."""
    began, ended = np.array(spans, float).T
    return float((ended - began).sum() / WORKERS / (ended.max() - began.min()))


def of_the_command(*flags: str) -> float:
    script = PROGRAM.format(LOG_NORMAL, " + ".join(f"({{{name}}} - 1)^2" for name in NAMES))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "space.toml").write_text("".join(f"[{name}]\nlow = -5.0\nhigh = 5.0\n" for name in NAMES))
        command = [sys.executable, "-m", "es", "minimize", "space.toml", "--out=run", f"--workers={WORKERS}", *flags]
        command += [f"--max-evaluations={BUDGET}", "--", "sh", "-c", script]
        subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=600)
        assert len(read_search(Path(folder, "run")).ranked()) == BUDGET
        return busy_share(np.loadtxt(Path(folder, "times")))


def as_a_rank(asynchronous: bool | None) -> None:
    from mpi4py import MPI

    spans, random = [], np.random.default_rng(MPI.COMM_WORLD.rank)

    def f(x: np.ndarray) -> float:
        began = time.time()
        time.sleep(MEDIAN_SECONDS * random.lognormal())
        spans.append([began, time.time()])
        return float(x @ x)

    es.minimize(f, np.ones(10), max_evaluations=BUDGET, asynchronous=asynchronous)
    if everyones := MPI.COMM_WORLD.gather(spans):
        print(json.dumps(busy_share(np.concatenate(everyones))))


class Simulated(Pool):
    size = WORKERS

    def __init__(self, f: Any, seed: int) -> None:
        super().__init__(self)
        self._f, self._random, self._now, self._ends = f, np.random.default_rng(seed), 0.0, []

    def __call__(self, points: Any, places: range) -> Any:
        for place in places:
            yield place, Outcome(np.array([[self._f(points[place])]]), self._random.lognormal())

    def start(self, row: np.ndarray) -> None:
        heapq.heappush(self._ends, end := self._now + self._random.lognormal())
        self.running[end] = row

    def collect(self) -> tuple[np.ndarray, Outcome]:
        self._now = heapq.heappop(self._ends)
        return (row := self.running.pop(self._now)), self._outcome(row)


def evaluations(function: int, dimension: int, instance: int, **how: Any) -> int:
    """Until COCO's last target, 1e-8 above the optimum."""
    import cocoex

    f = cocoex.Suite("bbob", f"instances: {instance}", f"dimensions: {dimension} function_indices: {function}")[0]
    plan = SearchPlan({name: es.Float(-5, 5) for name in NAMES[:dimension]}, "cma", {}, 10**5, seed=instance, **how)
    return run_search(plan, Simulated(f, instance), Transport(), lambda _: f.final_target_hit, False).nfev


def main() -> None:
    logging.getLogger("seedwise").setLevel(logging.ERROR)
    busy = {"es minimize": of_the_command(), "es minimize, waiting": of_the_command("--asynchronous=off")}
    for name, flag in (("mpirun", "None"), ("mpirun, waiting", "False")):
        busy[name] = harness.last_json_line(WORKERS, "-c", f"import {__spec__.name} as this; this.as_a_rank({flag})")
    print(busy, flush=True)
    as_the_command = {"workers": WORKERS, "least_population": 2 * WORKERS}
    ways = {"not waiting": as_the_command, "waiting": as_the_command | {"asynchronous": False}, "one worker": {}}
    counts = {
        f"f{function} in {dimension}-D": {
            name: statistics.median(evaluations(function, dimension, instance, **how) for instance in INSTANCES)
            for name, how in ways.items()
        }
        for function in FUNCTIONS
        for dimension in DIMENSIONS
    }
    harness.save(Path(__file__).with_suffix(".json"), {"busy": busy, "evaluations": counts})
    for other in ("waiting", "one worker"):
        ratios = [one["not waiting"] / one[other] for one in counts.values()]
        print(f"over {other}: {statistics.geometric_mean(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
