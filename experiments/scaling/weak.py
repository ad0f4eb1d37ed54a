"""An emulation: how long does one worker's step take in a job of 1 to 1,024 workers, with as many members for each?"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from es.cli.forecast import EmulatedTrainer
from es.core import journal
from es.distributed.mpi.environment import is_launched
from es.distributed.mpi.transport import join
from experiments import harness
from experiments.scaling import workload
from experiments.study import links

HERE = Path(__file__).parent
WORKERS, PER_HOST, MEMBERS, HEADER_BYTES = (1, 8, 128, 1024), 8, 16, 21
ROUNDS = 16  # Each of a host's workers has two.
Step = Callable[[], dict[str, float]]  # gives its seconds by phase


def emulated(name: str, workers: int, members: int, is_shared: bool) -> Step:
    """Each call does the part of the host's next worker."""
    strategy, loss, batch, chunk = getattr(workload, name)(members)
    trainer = EmulatedTrainer(strategy, loss, workers, chunk_size=chunk)
    team = trainer.share_among(min(workers, PER_HOST)) if is_shared and workers > 1 else None

    def step() -> dict[str, float]:
        if team is not None:
            team.place = (strategy.generation - 1) % team.count
        seconds = trainer.step(batch).seconds
        start = time.perf_counter()
        entry = trainer.engine.entry()
        kept = time.perf_counter()
        journal.to_line(entry)
        return seconds | {"entry": kept - start, "line": time.perf_counter() - kept}

    return step


def in_turns(steps: dict[str, Step], rounds: int) -> dict[str, dict[str, list[float]]]:
    """Seconds by name and phase, after a round to warm up."""
    taken = [{name: step() for name, step in steps.items()} for _ in range(rounds + 1)][1:]
    return {name: {phase: [round(one[name][phase], 6) for one in taken] for phase in taken[0][name]} for name in steps}


def gathers() -> dict[int, float]:
    """In a job of two: the messages that one worker of many exchanges by recursive doubling, sent one after another."""
    group = join()

    def exchange(workers: int) -> None:
        for each in (HEADER_BYTES, 4 * MEMBERS):
            for size in each << np.arange(workers.bit_length() - 1):
                group.gather(bytes(int(size)), [size, size])

    return harness.medians(harness.side_by_side({count: partial(exchange, count) for count in WORKERS}, 100))


def step_seconds(phases: dict[str, list[float]], is_shared: bool) -> float:
    """With a shared update, a host waits for its slowest part."""
    updates = phases["update"]
    parts = [updates[place::PER_HOST] for place in range(PER_HOST)] if is_shared else [updates]
    rest = sum(statistics.median(seconds) for phase, seconds in phases.items() if phase != "update")
    return rest + max(map(statistics.median, parts))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    links.enter_namespace()
    torch.set_num_threads(1)
    if is_launched():
        found = gathers()
        if join().rank == 0:
            print(json.dumps(found))
        return
    results: dict[str, Any] = {"gather_seconds": harness.last_json_line(2, "-m", __spec__.name, survive=True)}

    def contenders(name: str, workers: int, each: int) -> dict[str, Step]:
        return {
            f"shared on {workers}": emulated(name, workers, each * workers, True),
            f"repeated on {workers}": emulated(name, workers, each * workers, False),
        }

    results["trifle"] = in_turns(contenders("trifle", 2, 64) | contenders("trifle", 1024, 64), 2 * ROUNDS)
    steps = {name: step for count in WORKERS for name, step in contenders("transformer", count, MEMBERS).items()}
    del steps["shared on 1"]
    results["transformer"] = in_turns(steps, ROUNDS)

    seconds = {}
    for name, phases in results["transformer"].items():
        kind, _, workers = name.split()
        seconds[name] = step_seconds(phases, kind == "shared") + results["gather_seconds"][workers]
    results["efficiency"] = {name: seconds["repeated on 1"] / step for name, step in seconds.items()}
    harness.save(HERE / "weak.json", results | {"step_seconds": seconds})
    for kind in ("trifle", "transformer"):
        for name, phases in results[kind].items():
            times = ", ".join(f"{phase} {1e3 * median:.2f} ms" for phase, median in harness.medians(phases).items())
            print(f"{kind}, {name}: {times}")
    for name, share in results["efficiency"].items():
        print(f"{name}: {1e3 * seconds[name]:.0f} ms, {share:.0%}")


if __name__ == "__main__":
    main()
