"""Does memory grow with the population? Each size runs three generations in a new process."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import torch

import es
from es.core.hardware import peak_memory
from experiments import harness
from experiments.workloads import loss, workload


def measure(members: int) -> dict[str, int | None]:
    torch.set_num_threads(1)
    model, batch = workload("MLP 784-256-256-10", 16)
    trainer = es.Trainer(es.OpenES(model, population=members), loss)
    before = peak_memory(harness.CPU)
    for _ in range(3):
        trainer.step(batch)
    return {"members": members, "chunk_size": trainer.chunk_size, "before": before, "peak": peak_memory(harness.CPU)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, help="measure this size only, in this process")
    if members := parser.parse_args().members:
        print(json.dumps(measure(members)))
        return
    results = [harness.last_json_line(1, "-m", __spec__.name, f"--members={n}") for n in (1024, 10_240, 102_400)]
    for result in results:
        print(
            f"{result['members']:,} members: {result['peak'] / 1e6:.0f} MB, {result['peak'] / results[0]['peak']:.2f}x"
        )
    harness.save(Path(__file__).with_name("results.json"), results)


if __name__ == "__main__":
    main()
