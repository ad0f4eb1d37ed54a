"""What does one worker compute in a step of a job of 1 to 1,024? The network is left to `network.py`."""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from es.cli.forecast import EmulatedTrainer
from experiments import harness
from experiments.study import links
from experiments.study.contenders import CONTENDERS, ES, Entrant
from experiments.study.growth import MODEL, SIZES, Size, label

RESULTS = Path(__file__).with_name("many.json")
WORKERS, PER_HOST = (1, 2, 8, 32, 128, 1024), 8
ROWS = [2**power for power in range(15)]  # on one of backprop's workers
_STEPS, _ENOUGH_SECONDS = 16, 3.0


def _median_step(entrant: Entrant) -> float:
    """The batch's loading included, as in a run."""
    seconds: list[float] = []
    while len(seconds) < 3 or (len(seconds) < _STEPS and sum(seconds) < _ENOUGH_SECONDS):
        start = time.perf_counter()
        entrant.step(0.01)
        seconds.append(time.perf_counter() - start)
    return round(statistics.median(seconds[1:]), 6)


def es_worker(data: str, name: str, size: Size, workers: int) -> dict[str, float]:
    """A shared update is as slow as the slowest of three workers' parts."""
    entrant = Entrant(data, MODEL, name, **size)
    trainer = entrant.trainer = EmulatedTrainer(entrant.trainer.strategy, entrant.task.loss, workers)
    seconds = _median_step(entrant)
    if workers > 1 and (team := trainer.share_among(min(workers, PER_HOST))) is not None:
        parts = []
        for place in {0, team.count // 2, team.count - 1}:
            team.place = place
            parts.append(_median_step(entrant))
        seconds = min(seconds, max(parts))
    return {"seconds": seconds, "gathered_bytes": trainer.transport.gathered_bytes, "jobs": trainer.transport.jobs}


def backprop_worker(data: str) -> dict[str, Any]:
    """A plain step by its rows, and the least that adding up a gradient and compressing one can add to it."""
    entrants = {rows: Entrant(data, MODEL, "DDP", batch_size=rows) for rows in ROWS}
    seconds = {rows: _median_step(entrant) for rows, entrant in entrants.items()}

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    plain, compressed = (DistributedDataParallel(entrants[rows].model) for rows in ROWS[:2])
    state = powerSGD_hook.PowerSGDState(None, CONTENDERS["PowerSGD"]["powersgd"], start_powerSGD_iter=2)
    compressed.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    batch, loss = entrants[1].batch(), entrants[1].task.loss
    first, second = torch.zeros(2, entrants[1].parameters)
    passes = {
        "plain": lambda: loss(plain, batch).mean().backward(),
        "compressed": lambda: loss(compressed, batch).mean().backward(),
        "adding": lambda: second.copy_(first.add_(second)),
    }
    times = harness.medians(harness.side_by_side(passes, 101))
    before, after = state.compression_stats()[1:]
    return {
        "seconds": seconds,
        "adding_seconds": round(times["adding"], 6),
        "compressing_seconds": round(times["compressed"] - times["plain"], 6),
        "gradient_bytes": first.nbytes,
        "compressed_bytes": round(first.nbytes * after / before),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder of Fashion-MNIST's IDX files")
    data = parser.parse_args().data
    links.enter_namespace()
    torch.set_num_threads(1)
    results = {"backprop": backprop_worker(data)}
    for name in ES:
        results[name] = {
            label(size): {workers: es_worker(data, name, size, workers) for workers in WORKERS} for size in SIZES[name]
        }
    harness.save(RESULTS, results)
    dist.destroy_process_group()  # only now: right after a pass, a thread of gloo's may still hold the group


if __name__ == "__main__":
    main()
