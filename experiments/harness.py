"""What all experiments share: side-by-side timing, and results on disk."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from es.core import hardware
from es.core.files import write_atomically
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


def save(path: Path, results: Any) -> None:
    text = json.dumps({"hardware": hardware.describe(CPU), "results": results}, indent=1)
    write_atomically(path, f"{text}\n".encode())


def load(path: Path) -> Any:
    return json.loads(path.read_text())["results"]
