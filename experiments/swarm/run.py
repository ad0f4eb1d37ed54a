"""Volunteers on loopback: their speed over a slow link, a crowd that comes and goes, and how soon a liar is found."""

from __future__ import annotations

import argparse
import contextlib
import json
import logging
import multiprocessing
import random
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import es
from es.distributed.mpi.environment import is_launched
from es.distributed.mpi.transport import join
from es.distributed.swarm.messages import Found
from experiments import harness, workloads
from experiments.scaling import workload
from experiments.swarm.relay import relay

RESULTS = Path(__file__).with_name("results.json")
ROUND_TRIP, BITS_PER_SECOND = 0.1, 1e7
MEMBERS, CHUNK, ROUNDS, BLOCK = 60, 2, 5, 5
CROWD, CROWD_STEPS, LIARS = 200, 100, 41
PROCESSES = multiprocessing.get_context("forkserver")


@contextlib.contextmanager
def processes() -> Iterator[Callable[..., BaseProcess]]:
    """Yields a function that starts one. All are ended afterwards."""
    with contextlib.ExitStack() as stack:

        def start(function: Callable[..., object], *arguments: object) -> BaseProcess:
            process = PROCESSES.Process(target=function, args=arguments, daemon=True)
            process.start()
            stack.callback(process.kill)
            return process

        yield start


def timed(trainer: es.Trainer, batch: Any, steps: int) -> list[float]:
    return harness.side_by_side({"": lambda: trainer.step(batch)}, steps, warm_up=False)[""]


def heavy_volunteer(invitation: Path) -> None:
    torch.set_num_threads(1)
    strategy, loss, batch, _ = workload.transformer(MEMBERS)
    es.volunteer(invitation, strategy, loss, lambda _: batch)


def speed(folder: Path) -> dict[str, Any]:
    """Blocks of steps take turns with those of a job of two MPI workers, whose first steps are left out."""
    strategy, loss, batch, _ = workload.transformer(MEMBERS)
    near = socket.create_server(("127.0.0.1", 0))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    swarm = es.Swarm(f"127.0.0.1:{port}", folder / "invitation", advertise=f"127.0.0.1:{near.getsockname()[1]}")
    with processes() as start, swarm:
        start(relay, near, port, ROUND_TRIP, BITS_PER_SECOND)
        start(heavy_volunteer, folder / "invitation")
        trainer = es.Trainer(strategy, loss, comm=swarm, chunk_size=CHUNK)
        seconds: dict[str, list[float]] = {"joining": timed(trainer, batch, BLOCK), "swarm": [], "MPI": []}
        for _ in range(ROUNDS):
            seconds["swarm"] += timed(trainer, batch, BLOCK)
            seconds["MPI"] += harness.last_json_line(2, "-m", __spec__.name)
    share = statistics.fmean(seconds["MPI"]) / statistics.fmean(seconds["swarm"])
    return {"seconds": seconds, "share_of_mpi": share, "volunteers": swarm.volunteers}


def light(members: int, pause: float) -> tuple[es.OpenES, Any, Callable[[int], Any]]:
    """A chunk is mostly a pause, so that two cores can play a crowd."""
    torch.set_num_threads(1)
    torch.manual_seed(0)

    def loss(model: Any, batch: Any) -> torch.Tensor:
        time.sleep(pause)
        return workloads.loss(model, batch)

    def batches(generation: int) -> Any:
        x = torch.randn(8, 6, generator=torch.Generator().manual_seed(generation))
        return x, x[:, :3].argmax(1)

    return es.OpenES(workloads.mlp(6, 16, 3), population=members), loss, batches


def light_volunteer(invitation: Path, members: int, name: str, lying: float = 0.0, counts: Any = None) -> None:
    """A liar adds a hundredth to the losses of that share of its chunks. It tells `counts` how many it evaluated."""
    honest, chance, chunks = Found.of, random.Random(name), []

    def found(share: Any) -> Found:
        chunks.append(share)
        return honest(share._replace(numbers=share.numbers * 1.01) if chance.random() < lying else share)

    try:
        with mock.patch.object(Found, "of", found):
            es.volunteer(invitation, *light(members, 0.02), name=name)
    except es.TrainingError:
        counts.put(len(chunks))


def is_calm(trainer: es.Trainer, members: int) -> bool:
    """Whether it has the bits of one worker alone."""
    strategy, loss, batches = light(members, 0)
    alone = es.Trainer(strategy, loss, chunk_size=CHUNK)
    for generation in range(trainer.strategy.generation):
        alone.step(batches(generation))
    return torch.equal(strategy.mean, trainer.strategy.mean)


def crowd(folder: Path) -> dict[str, Any]:
    members, chance = 4 * CROWD, random.Random(0)
    strategy, loss, batches = light(members, 0.02)
    with processes() as start, es.Swarm("127.0.0.1:0", folder / "invitation") as swarm:
        trainer = es.Trainer(strategy, loss, comm=swarm, chunk_size=CHUNK)
        present = [start(light_volunteer, folder / "invitation", members, f"0-{number}") for number in range(CROWD)]
        seconds, workers = [], []
        for step in range(CROWD_STEPS):
            for place in chance.sample(range(CROWD), CROWD // 10) if step and step % 10 == 0 else ():
                present[place].kill()
                present[place] = start(light_volunteer, folder / "invitation", members, f"{step}-{place}")
            seconds += timed(trainer, batches(step), 1)
            workers.append(swarm.contributors)
    return {
        "steps": strategy.generation,
        "same_bits": is_calm(trainer, members),
        "helped": sum(one["chunks"] > 0 for one in swarm.volunteers),
        "evicted": sum(one["evicted"] for one in swarm.volunteers),
        "seconds": seconds,
        "workers": workers,
    }


def liars(folder: Path, lying: float) -> dict[str, Any]:
    members, counts = 8 * LIARS, PROCESSES.SimpleQueue()
    strategy, loss, batches = light(members, 0.02)
    with processes() as start, es.Swarm("127.0.0.1:0", folder / "invitation") as swarm:
        trainer = es.Trainer(strategy, loss, comm=swarm, chunk_size=CHUNK)
        jobs = [start(light_volunteer, folder / "invitation", members, str(n), lying, counts) for n in range(LIARS)]
        while any(job.is_alive() for job in jobs):
            trainer.step(batches(strategy.generation))
    return {
        "chunks_until_evicted": sorted(counts.get() for _ in jobs),
        "chunks_accepted": sum(one["chunks"] for one in swarm.volunteers),
        "same_bits": is_calm(trainer, members),
    }


def main() -> None:
    parts = {
        "speed": speed,
        "crowd": crowd,
        "always": lambda folder: liars(folder, 1.0),
        "tenth": lambda folder: liars(folder, 0.1),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(parts)}")
    names = parser.parse_args().parts or parts
    torch.set_num_threads(1)
    if is_launched():
        strategy, loss, batch, _ = workload.transformer(MEMBERS)
        seconds = timed(es.Trainer(strategy, loss, chunk_size=CHUNK), batch, 1 + BLOCK)[1:]
        if join().rank == 0:
            print(json.dumps(seconds))
        return
    PROCESSES.set_forkserver_preload(
        [
            "experiments.harness",
            "experiments.scaling.workload",
            "es.run.volunteering",
            "es.distributed.swarm.network",
            "torch._dynamo",
        ]
    )
    logging.getLogger("seedwise").setLevel(logging.ERROR)
    results = harness.load(RESULTS) if RESULTS.exists() else {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = parts[name](Path(folder))
        print(name, json.dumps(results[name]), flush=True)
        harness.save(RESULTS, results)


if __name__ == "__main__":
    main()
