"""Real jobs: what does a shared update save two workers, and is the emulation true to jobs of 2 and of 32?"""

from __future__ import annotations

import argparse
import hashlib
import json
import socket
import statistics
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import es
from es.cli.forecast import EmulatedTrainer
from es.distributed.mpi.transport import join
from experiments import harness, workloads
from experiments.scaling import weak, workload

MANY, STEPS = 32, 2


def update() -> dict[str, list[float]]:
    """The seconds of the slower worker's update, which the three kinds take in turn."""
    group, batch = join(), (torch.randn(1, 784, generator=torch.Generator().manual_seed(0)), torch.tensor([0]))

    def stepper(share_update: bool, in_bytes: bool = True) -> weak.Step:
        torch.manual_seed(0)
        strategy = es.OpenES(workloads.mlp(784, 1024, 1024, 1024, 10), population=2048, lr=1e-5)
        trainer = es.Trainer(strategy, workloads.loss, share_update=share_update)

        def step() -> dict[str, float]:
            with torch.backends.mkldnn.flags(enabled=in_bytes):
                mine = np.float64(trainer.step(batch).seconds["update"])
            return {"update": float(np.frombuffer(group.gather(mine.tobytes())).max())}

        return step

    steps = {"shared": stepper(True), "repeated": stepper(False), "repeated in float32": stepper(False, False)}
    return {name: phases["update"] for name, phases in weak.in_turns(steps, 41).items()}


def two() -> dict[str, list[float]]:
    """The seconds of a real step, and of an emulated one while the other core rests."""
    strategy, loss, batch, chunk = workload.transformer(2 * weak.MEMBERS)
    real = es.Trainer(strategy, loss, chunk_size=chunk, share_update=True)
    emulated = weak.emulated("transformer", 2, 2 * weak.MEMBERS, True)
    return harness.one_against_two({"two": lambda: real.step(batch), "emulated": emulated}, 21)


def many() -> dict[str, Any]:
    """At the defaults, on four hosts of eight that differ only in their names, or else on one worker."""
    group = join()
    strategy, loss, batch, _ = workload.transformer(MANY * weak.MEMBERS)
    with mock.patch.object(socket, "gethostname", return_value=f"host-{group.rank // weak.PER_HOST}"):
        trainer = es.Trainer(strategy, loss, share_update=True)
    sent = np.array([trainer.step(batch).bytes_sent for _ in range(STEPS)])
    digest = hashlib.sha256(strategy.mean.numpy().tobytes()).hexdigest()[:15].encode() + b" "
    return {
        "chunk_size": trainer.chunk_size,
        "bytes_sent": np.frombuffer(group.gather(sent.tobytes()), sent.dtype).reshape(-1, STEPS).T.tolist(),
        "weights": sorted(set(group.gather(digest).decode().split())),
    }


def main() -> None:
    parts = {"update": (2, update), "two": (2, two), "many": (MANY, many), "alone": (1, many)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, help="run this one, as one rank of a job")
    part = parser.parse_args().part
    torch.set_num_threads(1)
    if part:
        found = parts[part][1]()
        if join().rank == 0:
            print(json.dumps(found))
        return
    results = {
        name: harness.last_json_line(workers, "-m", __spec__.name, "--part", name, survive=True)
        for name, (workers, _) in parts.items()
    }
    strategy, loss, batch, _ = workload.transformer(MANY * weak.MEMBERS)
    results["emulated_bytes_sent"] = EmulatedTrainer(strategy, loss, MANY).step(batch).bytes_sent
    harness.save(Path(__file__).with_name("real.json"), results)
    for name in ("update", "two"):
        print(name, {kind: round(1e3 * statistics.median(seconds), 1) for kind, seconds in results[name].items()})
    print(results["many"], results["alone"], results["emulated_bytes_sent"], sep="\n")


if __name__ == "__main__":
    main()
