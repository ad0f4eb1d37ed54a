"""What do workers send, and do they reach the same bits?"""

from __future__ import annotations

import argparse
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

import torch

import es
from es.distributed.mpi.transport import join
from experiments import harness
from experiments.workloads import loss, workload

MLP, MEMBERS = "MLP 784-256-256-10", 1024


def replicas(name: str) -> dict[str, Any]:
    """Each rank's weights after 20 generations, which is before a replica that had drifted would be repaired."""
    model, batch = workload(name, 4)
    batch = ((torch.arange(batch[0].numel()) % 7 - 3.0).view_as(batch[0]), batch[1])  # the same on any CPU
    trainer = es.Trainer(es.OpenES(model, population=MEMBERS), loss)
    sent = [trainer.step(batch).bytes_sent for _ in range(20)]
    mine = hashlib.sha256(trainer.strategy.mean.numpy().tobytes()).hexdigest()[:16]
    everyone = join().gather(f"{mine} {torch.backends.cpu.get_cpu_capability():15}".encode()).decode().split()
    return {"model": name, "weights": everyone[0::2], "instructions": everyone[1::2], "bytes_sent": max(sent)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", help="train this model, as one rank of a job")
    torch.set_num_threads(1)
    if part := parser.parse_args().part:
        result = replicas(part)
        if join().rank == 0:
            print(json.dumps(result))
        return

    program = ["-m", __spec__.name, "--part"]
    results = [harness.last_json_line(workers, *program, MLP) for workers in (1, 2, 3)]
    results.append(harness.last_json_line(2, *program, "MLP 4 x 1024"))
    scalar_rank = [":", "-n", "1", "env", "ATEN_CPU_CAPABILITY=default", sys.executable, *program, MLP]
    results.append(harness.last_json_line(2, *program, MLP, *scalar_rank))
    print(*results, sep="\n")
    harness.save(Path(__file__).with_name("results.json"), results)


if __name__ == "__main__":
    main()
