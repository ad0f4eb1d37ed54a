"""What all experiments share: side-by-side timing, a queue of long jobs, and results on disk."""

from __future__ import annotations

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from es.core import hardware
from es.core.files import write_atomically
from es.core.settings import flag_of
from es.distributed.mpi.launch import find_mpirun, mpirun_command
from es.distributed.mpi.transport import join

CPU = torch.device("cpu")


def side_by_side(
    contenders: Mapping[str, Callable[[], object]], rounds: int, warm_up: bool = True
) -> dict[str, list[float]]:
    """Seconds for each call. Contenders take turns, after one warm-up each, so that all meet the same noise."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, call in contenders.items():
            start = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start)
    return {name: values[warm_up:] for name, values in seconds.items()}


def one_against_two(turns: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """The same within a job of two ranks. Both take the turns whose names end in "two"; else rank 1 sleeps."""
    group = join()
    seconds: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds + 1):
        for name, turn in turns.items():
            group.gather(b".")
            start = time.perf_counter()
            if name.endswith("two") or group.rank == 0:
                turn()
            else:
                time.sleep(min(seconds["two"], default=0))
            seconds[name].append(round(time.perf_counter() - start, 5))
    return {name: values[1:] for name, values in seconds.items()}


def medians(seconds: Mapping[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in seconds.items()}


def last_json_line(workers: int, *arguments: str, timeout: float = 1800, survive: bool = False) -> Any:
    """Run `python *arguments` in new processes, under mpirun if there are several, and parse what it printed last."""
    prefix, environment = mpirun_command(find_mpirun(), workers, survive) if workers > 1 else ([], None)
    command = [*prefix, sys.executable, *arguments]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=timeout)
    return json.loads(output.stdout.splitlines()[-1])


def train(
    task: str, *flags: object, package: str = "es", timeout: float = 3600, out: str | None = None
) -> tuple[Any, list[Any]]:
    """Run a `train` command in new processes: its summary with `wall_seconds` added, and its rows of metrics."""
    with tempfile.TemporaryDirectory() as scratch:
        out = out or scratch
        command = [sys.executable, "-m", package, "train", task, *map(str, flags), "--progress=none", f"--out={out}"]
        start = time.perf_counter()
        subprocess.run(command, check=True, timeout=timeout, stdout=subprocess.DEVNULL)
        summary = json.loads(Path(out, "summary.json").read_text()) | {"wall_seconds": time.perf_counter() - start}
        return summary, [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def flags(settings: Mapping[str, object]) -> list[str]:
    """The settings of a `train` command, as its command line takes them."""
    return [
        f"{flag_of(name)}={('on' if value else 'off') if isinstance(value, bool) else value}"
        for name, value in settings.items()
    ]


class Job(NamedTuple):
    """One measurement. Its result joins the list in `path`, as the keys of `key` and those that `measure` returns."""

    path: Path
    key: dict[str, Any]
    measure: Callable[[], dict[str, Any]]  # does its work in new processes
    most_seconds: float

    def is_stored(self) -> bool:
        return any(self.key.items() <= result.items() for result in stored(self.path))


def work_through(jobs: Iterable[Job], deadline: float = math.inf, cores_each: int = 1) -> list[Job]:
    """Do the jobs that are not stored, in order and on all cores, and store each as it ends. Returns those not done.

    A job is pinned to its cores. It starts only if its `most_seconds` end before `deadline`, by `time.monotonic`.
    """
    jobs, cores, lock = list(jobs), sorted(os.sched_getaffinity(0)), threading.Lock()
    waiting = [job for job in jobs if not job.is_stored()]

    def take() -> Job | None:
        with lock:
            fitting = [place for place, job in enumerate(waiting) if time.monotonic() + job.most_seconds <= deadline]
            return waiting.pop(fitting[0]) if fitting else None

    def serve(own: list[int]) -> None:
        os.sched_setaffinity(0, own)  # for this thread, and the processes that it starts
        while job := take():
            try:
                result = job.key | job.measure()
            except subprocess.SubprocessError:
                traceback.print_exc()
                continue
            with lock:
                save(job.path, [*stored(job.path), result])
            print("stored:", job.key, file=sys.stderr)

    shares = [cores[first : first + cores_each] for first in range(0, len(cores), cores_each)]
    threads = [threading.Thread(target=serve, args=[own], daemon=True) for own in shares]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [job for job in jobs if not job.is_stored()]


def save(path: Path, results: Any) -> None:
    text = json.dumps({"hardware": hardware.describe(CPU), "results": results}, indent=1)
    write_atomically(path, f"{text}\n".encode())


def load(path: Path) -> Any:
    return json.loads(path.read_text())["results"]


def stored(path: Path) -> list[Any]:
    return load(path) if path.exists() else []
