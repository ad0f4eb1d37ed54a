"""What do the journal, the checks and fault tolerance cost the default run: digits on two workers?"""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from es.distributed.mpi.environment import is_launched
from es.distributed.mpi.transport import join
from es.distributed.transport import Checks
from es.run.config import ES
from es.run.evolution import make_strategy
from es.run.kinds import load_task
from es.run.writer import RunWriter
from es.trainer import Trainer
from experiments import harness

PAIRS = 800


def measure() -> dict[str, Any]:
    """Steps with and without take turns in one job. The switches are private, since a user has no reason for them."""
    settings = ES.resolve({"task": "digits"})
    group = join()
    task = load_task(settings, harness.CPU)
    strategy, _ = make_strategy(settings, task.task.model, False)
    trainer = Trainer(strategy, task.task.loss)
    checks, channel, seconds = trainer._checks, group._channel, {True: [], False: []}
    assert channel._survives
    with tempfile.TemporaryDirectory() as out:
        folder = RunWriter(Path(out), group)
        for step in range(2 * PAIRS):
            safe = channel._survives = step % 4 in (0, 3)  # Every 32nd step, with its checksum of the weights, is safe.
            trainer._checks = checks if safe else lambda *_: Checks()
            start = time.perf_counter()
            trainer.step(task.batch(step, settings["batch_size"]))
            if safe:
                entry = trainer.entry()
                if group.rank == 0:
                    folder.append(None, entry)
            seconds[safe].append(time.perf_counter() - start)
    extra = [safe - bare for safe, bare in zip(seconds[True], seconds[False], strict=True)][1:]
    bare = statistics.fmean(seconds[False][1:])
    error = statistics.stdev(extra) / len(extra) ** 0.5
    return {"step_seconds": bare, "share": statistics.fmean(extra) / bare, "standard_error": error / bare}


def main() -> None:
    torch.set_num_threads(1)
    if is_launched():
        result = measure()
        if join().rank == 0:
            print(json.dumps(result))
        return
    result = harness.last_json_line(2, "-m", __spec__.name, survive=True)
    print(result, file=sys.stderr)
    harness.save(Path(__file__).with_name("cost.json"), result)


if __name__ == "__main__":
    main()
