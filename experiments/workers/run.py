"""What does a second worker gain, what do workers send, and do they reach the same bits?"""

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

MLP, MEMBERS, BATCH = "MLP 784-256-256-10", 1024, 64
ROUNDS = 80


def speed() -> dict[str, Any]:
    """Rank 0 alone, while rank 1 sleeps, and both together, in turns within one job.

    The control is plain inference, whole on one core and halved on two: what this machine's second core is worth.
    """
    group, trainers = join(), []
    for comm in ("local", None):
        model, batch = workload(MLP, BATCH)
        trainers.append(es.Trainer(es.OpenES(model, population=MEMBERS), loss, comm=comm))
    plain, (x, _) = workload(MLP, MEMBERS * BATCH // 32)

    def inference(parts: int) -> None:
        with torch.no_grad():
            for _ in range(parts):
                plain(x)

    turns = {
        "one": lambda: trainers[0].step(batch),
        "two": lambda: trainers[1].step(batch),
        "control, one": lambda: inference(16),
        "control, two": lambda: (inference(8), group.gather(b".")),
    }
    return {"seconds": harness.one_against_two(turns, ROUNDS), "phases": turns["two"]().seconds}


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
    parser.add_argument("--part", help="run one measurement, as one rank of a job")
    torch.set_num_threads(1)
    if part := parser.parse_args().part:
        result = speed() if part == "speed" else replicas(part)
        if join().rank == 0:
            print(json.dumps(result))
        return

    program = ["-m", __spec__.name, "--part"]
    results = {"speed": harness.last_json_line(2, *program, "speed")}
    results["replicas"] = [harness.last_json_line(workers, *program, MLP) for workers in (1, 2, 3)]
    results["replicas"].append(harness.last_json_line(2, *program, "MLP 4 x 1024"))
    scalar_rank = [":", "-n", "1", "env", "ATEN_CPU_CAPABILITY=default", sys.executable, *program, MLP]
    results["replicas"].append(harness.last_json_line(2, *program, MLP, *scalar_rank))
    one, two, control_one, control_two = harness.medians(results["speed"]["seconds"]).values()
    print(f"one worker {one * 1e3:.0f} ms, two {two * 1e3:.0f} ms: {one / two:.2f}x")
    print(f"control: {control_one / control_two:.2f}x", *results["replicas"], sep="\n")
    harness.save(Path(__file__).with_name("results.json"), results)


if __name__ == "__main__":
    main()
