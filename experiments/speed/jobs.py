"""Cases that start processes of their own: commands, MPI jobs, measurements of memory, and another commit."""

from __future__ import annotations

import atexit
import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

import es
from experiments.speed import measure, networks
from experiments.speed.measure import Case, Contender, Reading, Setting
from experiments.workloads import loss

_ROOT = Path(__file__).parents[2]


def _train(package: str, task: str, steps: int, flags: dict[str, Any]) -> Reading:
    """The time from the first step's line of progress to the last one's. It includes logging and validation."""
    with tempfile.TemporaryDirectory() as out:
        flags = flags | {"steps": steps + 1, "threads": 1, "device": "cpu", "progress": "lines", "out": out}
        command = [sys.executable, "-m", package, "train", task]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        begun, times = time.perf_counter(), []
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr or ():
                print(line, end="", file=sys.stderr)
                if line.startswith("step "):
                    times.append(time.perf_counter())
    if process.returncode:
        raise RuntimeError(f"{package} train ended with status {process.returncode}")
    return Reading((times[-1] - times[0]) / steps, times[0] - begun)


def command(setting: Setting, package: str, task: str, steps: int, workers: int, flags: dict[str, Any]) -> Case:
    """One worker stands beside a bare loop on one batch, and two workers beside one."""
    yield Contender("Seedwise", partial(_train, package, task, steps, flags | {"workers": workers}))
    if workers > 1:
        yield Contender("half of one worker's time", partial(_train, package, task, steps, flags), 2)
        return
    from es.run.kinds import load_task

    loaded = load_task({"task": task, "model": flags["model"]}, torch.device("cpu"))
    module, batch = loaded.task.model, loaded.batch(0, flags["batch_size"])
    if package == "es":
        name, step = "`Trainer.step`", es.Trainer(networks.openes(module, flags["population"]), loaded.task.loss).step
    else:
        name, step = "a plain torch loop", networks.plain_loop(module, loaded.task.loss)
    step(batch)
    yield Contender(name, lambda: Reading(timeit.Timer(partial(step, batch), gc.enable).timeit(steps)), steps)


def _in_new_processes(workers: int, function: str, setting: Setting, *arguments: Any) -> Any:
    from experiments import harness

    return harness.last_json_line(workers, "-m", __name__, json.dumps([function, asdict(setting), arguments]))


def _one_and_two(setting: Setting, model: str, members: int, rows: int, dtype: str, turns: int) -> Any:
    """One rank's part. Rank 0 alone and both ranks take turns."""
    from es.distributed.mpi.transport import join
    from experiments import harness

    def step(comm: str | None) -> Any:
        module, batch = networks.workload(setting, model, rows, dtype)
        return partial(es.Trainer(networks.openes(module, members), loss, comm=comm).step, batch)

    both = networks.after_first_step(step(None)).turn
    stepped = time.time()
    seconds = harness.one_against_two({"two": both, "one": step("local")}, turns)
    return harness.medians(seconds) | {"stepped": stepped} if join().rank == 0 else None


def two_workers(setting: Setting, model: str, members: int, rows: int, turns: int, dtype: str = "float32") -> Case:
    """Two workers have two cores, but share one card. So on a card they can at best match one worker."""
    found = {}

    def job() -> Reading:
        begun = time.time()
        found.update(_in_new_processes(2, "_one_and_two", setting, model, members, rows, dtype, turns))
        return Reading(found["two"], found["stepped"] - begun)

    yield Contender("Seedwise", job)
    name, steps = ("one worker", 1) if setting.device == "cuda" else ("half of one worker's time", 2)
    yield Contender(name, lambda: Reading(found["one"]), steps)


def _peak(setting: Setting, model: str, members: int | None, rows: int) -> list[float]:
    """After two steps of ES, or without `members` of the baseline. Also when the first one ended."""
    from es.core.hardware import peak_memory

    if members is None:
        step = networks.baseline_step(setting, model, rows, "bfloat16")
    else:
        module, batch = networks.workload(setting, model, rows, "bfloat16")
        step = partial(es.Trainer(networks.openes(module, members, "sgd"), loss).step, batch)
    step()
    stepped = time.time()
    step()
    return [peak_memory(torch.device(setting.device)), stepped]


def memory(setting: Setting, model: str, members: int, rows: int) -> Case:
    """Backprop gets the batch of one member."""

    def peak(members: int | None) -> Reading:
        begun = time.time()
        size, stepped = _in_new_processes(1, "_peak", setting, model, members, rows)
        return Reading(size, stepped - begun)

    yield Contender("Seedwise", partial(peak, members))
    yield Contender("the baseline with AdamW", partial(peak, None))


def against(setting: Setting, commit: str, case: str, arguments: dict[str, Any]) -> Case:
    """Seedwise's side of today's case, in the working tree and on the packages of a commit."""

    def serve(tree: Path) -> Callable[[], Reading]:
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        program = measure.command(case, arguments, setting, None)
        server = subprocess.Popen(program, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)}, **pipes)

        def answer() -> Any:
            if not (line := server.stdout.readline()):
                raise RuntimeError(f"the case has failed in {'the working tree' if tree == _ROOT else commit}")
            return json.loads(line)

        def turn() -> Reading:
            print(file=server.stdin, flush=True)
            return Reading(*answer())

        answer()  # that it has taken its first step
        return turn

    yield Contender("Seedwise", serve(_ROOT))
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    archive = subprocess.check_output(["git", "archive", commit, "es", "backprop_baseline"], cwd=_ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    (folder / "experiments").symlink_to(_ROOT / "experiments")
    yield Contender(commit, serve(folder))


if __name__ == "__main__":
    function, fields, arguments = json.loads(sys.argv[1])
    if (result := globals()[function](Setting(**fields), *arguments)) is not None:
        print(json.dumps(result))
